"""A small data-parallel job that meets the faults of `plan.json`: a bad node, an outage, a flipped bit, a straggler."""

import json
import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

import hf_runtime
import hf_spawn

plan, host = json.loads(Path("plan.json").read_text()), socket.gethostname()
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def is_at(fault: str, step: int) -> bool:
    return fault in plan and plan[fault]["step"] == step and plan[fault]["rank"] == rank


def once(name: str, text: str = "") -> bool:
    if is_new := not Path(name).exists():
        Path(f"{name}.part").write_text(text)
        Path(f"{name}.part").rename(name)
    return is_new


def check_storage() -> None:
    if Path("outage").exists() and time.time() < float(Path("outage").read_text()):
        raise OSError(116, "Stale file handle")


check_storage()
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
state, checkpointer = {"model": model, "optimizer": optimizer}, hf_runtime.Checkpointer("checkpoints")
for step in range((checkpointer.restore(state) or 0) + 1, plan["steps"] + 1):
    if is_at("outage", step):
        once("outage", str(time.time() + plan["outage"]["seconds"]))
    check_storage()
    if is_at("bad node", step):
        once("bad", host)
    if Path("bad").exists() and Path("bad").read_text() == host:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if is_at("bug", step):
        raise IndexError(f"index {step} is out of range")
    slow = plan.get("straggler")
    time.sleep(0.15 if slow and slow["rank"] == rank and 0 <= step - slow["step"] < slow["steps"] else 0.05)
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * size + rank))
    if is_at("flipped bit", step) and once("flipped"):
        batch.view(torch.int32)[0, 0] |= 0x7F800000
    loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
    optimizer.step()
    checkpointer.snapshot(step, state)
    hf_spawn.progress(step, loss=loss)
    if rank == 0 and step == plan["steps"]:
        Path("loss").write_text(loss.item().hex())
dist.barrier()
