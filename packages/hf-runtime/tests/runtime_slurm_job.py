"""Trains in the folder that the argument names. The first attempt is slow, so that Slurm interrupts it."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hf_runtime

folder = Path(sys.argv[1])
if "NO_SCONTROL" in os.environ:  # as in a container
    os.environ["PATH"] = "/nowhere"
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer}
checkpointer = hf_runtime.Checkpointer(folder / "checkpoints")
first = checkpointer.restore(state) or 0
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1, generator=torch.Generator()))

for step in range(first + 1, 401):
    next(batches)
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if hf_runtime.should_suspend():
        (folder / "saving").touch()
        time.sleep(float(os.environ.get("SAVE_S", 0)))
        checkpointer.save(step, state)
        hf_runtime.set_whole_life_state(step)
        hf_runtime.go_suspend()
    if "SLURM_JOB_ID" in os.environ and first == 0:
        if step == 1 and dist.get_rank() == 0:
            facts = {
                "left_s": hf_runtime.time_left(),
                "lowered": hf_runtime.set_priority(hf_runtime.EXP_PRIORITY.LOW),
            }
            (folder / "started").write_text(json.dumps(facts))
        time.sleep(0.5)

if dist.get_rank() == 0:
    result = {
        "loss": loss.item(),
        "ranks": dist.get_world_size(),
        "resumed_at": first,
        "life_state": hf_runtime.get_whole_life_state(),
    }
    (folder / "result").write_text(json.dumps(result))
dist.destroy_process_group()
