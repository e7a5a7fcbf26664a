"""The training script of ../blame.py. Each attempt meets the next incident of incidents.json."""

import ctypes
import datetime
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # DDP imports it; here, the fork server does so once
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import simdev
from simdev import collectives

WATCHDOG = "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: "
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE)"
DEVICE_FAULT = "CUDA error: an illegal memory access was encountered"
NETWORK = "NCCL error: ncclRemoteError: A call failed possibly due to a network error"

incident = json.loads(Path("incidents.json").read_text())[int(os.environ["TORCHELASTIC_RESTART_COUNT"])]
kind, how, workload = incident["kind"], incident["how"], incident["workload"]
rank, world, node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "GROUP_RANK"))
timeout_s = float(sys.argv[1])


def is_due(step: int) -> bool:
    return bool(step == incident["step"] and rank == incident["rank"])


class Shards(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 1000

    def __getitem__(self, step: int) -> torch.Tensor:
        if kind == "hang in a loader" and is_due(step):
            time.sleep(1e6)
        return torch.ones(8)


def abort_later(delay_s: float, words: str) -> None:
    ctypes.CDLL("../watchdog.so").abort_later(int(delay_s * 1000), (WATCHDOG + words).encode())


def compute(step: int) -> None:
    if step == incident["step"] and kind == "watchdog abort" and not is_due(step):
        abort_later(timeout_s + 0.05 * rank, TIMEOUT)
    if step == incident["step"] and kind == "lost node" and node == incident["rank"] // incident["layout"][1]:
        if how == "network error":
            raise dist.DistBackendError(NETWORK)
        if is_due(step):
            os.kill(int(Path(f"node{node}.pid").read_text()), signal.SIGKILL)
            time.sleep(1e6)
    if not is_due(step):
        return
    if how.startswith("exception"):
        raise ValueError("the shard is unreadable")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        sys.exit(3)
    if how in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, how))
    if how == "kernel":
        torch.ops.simdev.sleep(4000)
    if how == "device fault":
        abort_later(0.1, DEVICE_FAULT)
    while how == "holding the GIL":
        ctypes.PyDLL(None).pause()
    if how in ("sleep", "SIGSTOP", "timeout", "device fault"):
        time.sleep(1e6)


def pass_along(step: int, x: torch.Tensor) -> None:
    peers = {"recv": rank - 1, "send": rank + 1}
    if kind == "wrong peer" and is_due(step):
        peers[how] = incident["peer"]
    for operation, peer in peers.items():
        if 0 <= peer < world and workload == "pipeline":
            getattr(dist, operation)(x, peer)
        elif 0 <= peer < world:
            request = getattr(dist, f"i{operation}")(x, peer)
            request.wait()


def reduce_loss(step: int) -> None:
    mistake = how if kind == "mismatched collective" and is_due(step) else None
    if mistake == "barrier":
        dist.barrier()
    elif mistake == "broadcast":
        dist.broadcast(torch.ones(64), 0)
    else:
        dist.all_reduce(torch.ones({"larger": 256, "smaller": 16}.get(mistake or "", 64)))


def train_on_device(groups: list[dist.ProcessGroup]) -> None:
    """The hosts run some steps ahead. The watchdog, where there is one, logs its timeout and aborts later."""
    loss = torch.ones(8).to(simdev.load())
    if (incident["library"], kind) == ("hccl", "stuck device"):  # without it, HCCL records no start
        os.environ["TORCH_HCCL_DESYNC_DEBUG"] = "1"
    dist.barrier()
    collectives.install(incident["library"], timeout_s if incident["gloo_times_out"] else None, timeout_s)
    before, after = ([peer] * (0 <= peer < world) for peer in (rank - 1, rank + 1))
    # Megatron's order: an input, then the output together with its gradient, then the input's gradient.
    batches = [
        [("recv", peer) for peer in before],
        [(each, peer) for peer in after for each in ("send", "recv")],
    ]
    batches.append([("send", peer) for peer in before])
    for step in range(1000):
        for place, transfers in enumerate(batches):
            if place == step % len(batches):
                compute(step)
            if transfers and workload == "batched pipeline":
                collectives.batch(transfers)
        for group in [*groups, None]:
            dist.all_reduce(loss, group=group)
        if step % 4 == 3:
            print("step", step, loss[0].item())


def train() -> None:
    dist.init_process_group("gloo")
    print("joined")
    model: torch.nn.Module = torch.nn.Linear(8, 8)
    groups = []
    if workload == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif workload == "collectives":  # as tensor and data parallelism have them
        ranks = list(range(world))
        for members in [ranks[start : start + 2] for start in ranks[::2]] + [ranks[::2], ranks[1::2]]:
            group = dist.new_group(members)
            groups += [group] * (rank in members)
    if incident["library"]:
        train_on_device(groups)
    batches = iter(DataLoader(Shards(), num_workers=int(how == "worker")))
    for step in range(len(Shards())):
        # No sooner, or a busy machine's slow start would be an incident that was not drawn.
        if step == incident["step"] and incident["gloo_times_out"]:
            for group in [*groups, None]:
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=timeout_s), group)
        batch = next(batches)
        compute(step)
        output = model(batch)
        if how == "in the backward pass" and is_due(step):
            output.register_hook(lambda gradient: time.sleep(1e6))
        if "pipeline" in workload:
            pass_along(step, torch.ones(8))
        for group in groups:
            dist.all_reduce(torch.ones(8), group=group)
        output.sum().backward()
        reduce_loss(step)
        print("step", step)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        train()
    finally:
        if "finally" in how:
            dist.barrier()
