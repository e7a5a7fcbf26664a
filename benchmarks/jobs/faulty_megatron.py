"""The job of `benchmarks/goodput.py --job megatron`: the tests' Megatron script, whose steps also sleep."""

import json
import os
import sys
import time
from pathlib import Path

import pretrain_gpt

# isort: split
import torch.distributed as dist
from faulty import compute
from megatron.training import get_args, training


def main() -> None:
    plan = json.loads(((folder := Path(sys.argv.pop(1))) / "plan.json").read_text())
    train_step, save, times = training.train_step, training.save_checkpoint_and_time, []

    def step(*args, **kwargs):
        began = time.monotonic()
        compute(folder, plan["faults"], plan["step_s"])
        result = train_step(*args, **kwargs)
        times.append([time.monotonic() - began, 0, 0])
        with (folder / f"steps-{dist.get_rank()}").open("a") as log:
            print(time.time(), get_args().curr_iteration + 1, os.getpid(), file=log)
        return result

    def timed_save(*args, **kwargs):
        began = time.monotonic()
        save(*args, **kwargs)
        times[-1][1] = time.monotonic() - began

    training.train_step, training.save_checkpoint_and_time = step, timed_save
    pretrain_gpt.main(pretrain_gpt.forward_step)
    if dist.get_rank() == 0:
        (folder / "times.json").write_text(json.dumps(times[2:]))


if __name__ == "__main__":
    main()
