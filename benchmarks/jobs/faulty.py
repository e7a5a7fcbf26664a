"""The job of benchmarks/goodput.py. A step is a sleep, as for a device, then a sum over the ranks and an update."""

import argparse
import json
import os
import shutil
import signal
import time
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

WIDTH, LAYER_MIB = 1024, 4


class Snapshots:
    def __init__(self, folder: Path, model: torch.nn.Module) -> None:
        import hf_runtime

        self._checkpointer, self._state = hf_runtime.Checkpointer(folder), {"model": model}

    def restore(self) -> int:
        return self._checkpointer.restore(self._state) or 0

    def save(self, step: int) -> None:
        self._checkpointer.snapshot(step, self._state)


class AsyncSaves:
    def __init__(self, folder: Path, model: torch.nn.Module) -> None:
        self._folder, self._model, self._group, self._pending = folder, model, dist.new_group(), None

    def _whole(self) -> list[int]:
        return sorted(int(path.parent.name) for path in self._folder.glob("*/.metadata"))

    def restore(self) -> int:
        if step := max(self._whole(), default=0):
            dcp.load(self._model.state_dict(), checkpoint_id=self._folder / str(step))
        return step

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def save(self, step: int) -> None:
        self.wait()
        self._pending = dcp.async_save(
            self._model.state_dict(), checkpoint_id=self._folder / str(step), process_group=self._group
        )
        if dist.get_rank() == 0:
            self._pending.add_done_callback(self._prune)

    def _prune(self, _: object) -> None:
        for old in self._whole()[:-2]:
            shutil.rmtree(self._folder / str(old), ignore_errors=True)


def compute(folder: Path, faults: list[dict], step_s: float) -> None:
    """Meets this rank's next fault, if that is due."""
    end = time.time() + step_s
    for number, fault in enumerate(faults):
        met = folder / f"fault-{number}"
        if fault["rank"] == dist.get_rank() and fault["at"] < end and not met.exists():
            time.sleep(max(0, fault["at"] - time.time()))
            met.touch()
            if fault["kind"] == "kill":
                signal.raise_signal(signal.SIGKILL)
            time.sleep(3600)
    time.sleep(max(0, end - time.time()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    plan = json.loads((folder / "plan.json").read_text())
    warnings.simplefilter("ignore")
    monitor = None
    if plan["stack"] == "ft_launcher":
        from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

        (monitor := RankMonitorClient()).init_workload_monitoring()
    # torchrun's store outlives an attempt, and gloo would dial the last one's addresses.
    store, rank, ranks = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    # torchrun sees a hang only when a collective times out.
    group = dist.new_group(timeout=timedelta(seconds=plan["limit_s"] if plan["stack"] == "torchrun" else 600))

    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH) for _ in range(plan["state_mib"] // LAYER_MIB))
    ).requires_grad_(False)
    counter = model[0].bias.zero_()
    saver = (Snapshots if plan["stack"] == "hf-spawn" else AsyncSaves)(folder / "checkpoints", model)

    def train() -> None:
        compute(folder, plan["faults"], plan["step_s"])
        dist.all_reduce(torch.ones(1), group=group)
        for layer in model:
            layer.bias += 1

    if plan["stack"] == "calibration":
        times = []
        for step in range(1, 24):
            dist.barrier()
            before = time.monotonic()
            train()
            began = time.monotonic()
            saver.save(step)
            blocked = time.monotonic()
            saver.wait()
            times.append((began - before, blocked - began, time.monotonic() - blocked))
        if rank == 0:
            (folder / "times.json").write_text(json.dumps(times[2:]))
        return dist.destroy_process_group()
    step = saver.restore()
    assert counter[0] == step, "the state is not that of the restored step"
    dist.barrier()
    if plan["stack"] == "hf-spawn":
        import hf_spawn
    with (folder / f"steps-{rank}").open("a", buffering=1) as log:
        while True:
            train()
            step += 1
            print(time.time(), step, os.getpid(), file=log)
            if monitor:
                monitor.send_heartbeat()
            if plan["stack"] == "hf-spawn":
                hf_spawn.progress(step)
            if step % plan["interval"] == 0:
                saver.save(step)


if __name__ == "__main__":
    main()
