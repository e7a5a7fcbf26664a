"""The ranks of test_one_gpu.py: `one_gpu_ranks.py FOLDER DEVICE BACKEND`. Each writes down what it saw."""

# ruff: noqa: E402
import sys

WAS_FORKED = "torch" in sys.modules

import functools
import hashlib
import json
import logging
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hf_numa
import hf_runtime
import hf_spawn
import runtime_fp8
from hf_spawn._rank import recording

BUSY_CYCLES = 6 * 10**9  # Three seconds at 2 GHz.
WARNINGS = []


class Training:
    """With dropout, so that a resumed run is the same only if the device's random state is."""

    def __init__(self, seed, optimizer=torch.optim.AdamW):
        torch.manual_seed(seed + dist.get_rank())
        layers = nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.5), nn.Linear(64, 1)).to(DEVICE)
        self.model = nn.parallel.DistributedDataParallel(layers)
        self.optimizer = optimizer(self.model.parameters(), lr=0.01)
        self.own = torch.randn(8, 4, device=DEVICE).bfloat16().T  # Not contiguous, and each rank's differs.
        self.large = torch.arange(2**20 + 7, device=DEVICE).int() + seed  # Two chunks, which ranks share.
        self.state = {"model": self.model, "optimizer": self.optimizer, "own": self.own, "large": self.large}

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.randn(16, 32, device=DEVICE)).square().mean().backward()
            self.optimizer.step()
            self.own += 1
            self.large += 1
        return self

    def digest(self):
        tensors = [*self.model.parameters(), self.own, self.large]
        assert {each.device for each in tensors} == {DEVICE}
        return hashlib.sha256(repr([each.tolist() for each in tensors]).encode()).hexdigest()


class HostReads(TorchDispatchMode):
    """Counts values that are read out of tensors, which on a device means waiting for it."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator is torch.ops.aten._local_scalar_dense.default
        return operator(*args, **kwargs or {})


def waits_for_the_device(action):
    """A GPU is kept busy meanwhile, which shows any kind of synchronisation."""
    if DEVICE.type == "cpu":
        with HostReads() as reads:
            action()
        return reads.count > 0
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    action()
    has_waited = busy.query()
    busy.synchronize()
    return has_waited


def start():
    ones = torch.ones(64, 64, device=DEVICE)
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return {
        "was_forked": WAS_FORKED,
        "product": (ones @ ones).sum().item(),
        "torch": [
            f"{each.pci_domain_id:04x}:{each.pci_bus_id:02x}:{each.pci_device_id:02x}.0" for each in cards
        ],
        "hf_numa": [gpu.pci for gpu in hf_numa.read_topology().gpus],
    }


def collectives():
    total, first = (torch.full((2,), dist.get_rank() + 1.0, device=DEVICE) for _ in range(2))
    dist.all_reduce(total)
    dist.broadcast(first, 0)
    return {"backend": dist.get_backend(), "total": total.tolist(), "first": first.tolist()}


def progress():
    # Adam reads its step counts, on the host. DDP times its first ten steps, and waits for the device to do so.
    training, page = Training(0, torch.optim.SGD).train(12), recording.recorder.page

    def announced():
        training.train(1)
        hf_spawn.progress()
        hf_runtime.should_suspend()

    before = page.steps
    seen = {"optimizer": waits_for_the_device(lambda: training.train(3))}
    seen["counted"] = page.steps - before
    announced()
    seen["announced"] = waits_for_the_device(announced)
    seen["item"] = waits_for_the_device(lambda: training.own[0, 0].item())
    return seen


def timing():
    """A save that only waits for the step before it, and then a step in a CUDA graph."""
    page, ones = recording.recorder.page, torch.ones(2, device=DEVICE)
    is_cuda, before_s = DEVICE.type == "cuda", page.overlaps_s[0]

    def step():
        dist.all_reduce(ones) if not (is_cuda and torch.cuda.is_current_stream_capturing()) else ones.add_(1)
        hf_spawn.progress()

    for _ in range(4):
        if is_cuda:
            torch.cuda._sleep(BUSY_CYCLES // 10)
        step()
        with hf_spawn.phase("saving"):
            ones.sum().item()
    if is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
    step()
    return {
        "waits": page.has_timed_device,
        "compute_in_saves": page.overlaps_s[0] > before_s,
        "sum": ones.tolist(),
    }


def resume(name, keep):
    """Training goes on at once, so a copy that is still under way would take later values."""
    folder = FOLDER / name
    training, saver = Training(1), hf_runtime.Checkpointer(folder)
    for step in (1, 2, 3):  # The third reuses a buffer.
        keep(saver, step, training.train(1).state)
    wanted = training.train(2).digest()
    saver.wait()
    resumed = Training(100)
    step = hf_runtime.Checkpointer(folder).restore(resumed.state)
    on_disk = any(folder.glob("step-*"))
    return {"step": step, "on_disk": on_disk, "wanted": wanted, "got": resumed.train(2).digest()}


def checkpoint():
    return resume("saved", hf_runtime.Checkpointer.save)


def background_checkpoint():
    return resume("background", functools.partial(hf_runtime.Checkpointer.save, background=True))


def snapshot():
    return resume("snapshots", hf_runtime.Checkpointer.snapshot)


def background_snapshot():
    return resume("overlapped", functools.partial(hf_runtime.Checkpointer.snapshot, background=True))


def beside_the_step():
    """Whether a snapshot waits for the device, once its memory is pinned."""
    training, saver = Training(0, torch.optim.SGD).train(12), hf_runtime.Checkpointer(FOLDER / "beside")
    for step in range(3):
        saver.snapshot(step, training.train(1).state, background=True)
    saver.wait()
    has_waited = waits_for_the_device(
        lambda: (saver.snapshot(3, training.state, background=True), training.train(1))
    )
    saver.wait()
    return {"has_waited": has_waited, "warnings": WARNINGS.copy()}


def early_write():
    """The copy may come before or after the write. Either way, a step is restored as it was at its call."""
    weight, saver = nn.Parameter(torch.zeros(2**24, device=DEVICE)), hf_runtime.Checkpointer(FOLDER / "early")
    state = {"weight": weight, "optimizer": torch.optim.SGD([weight], lr=1)}
    for step in (0, 1):
        saver.snapshot(step, state, background=step > 0)
        weight.data.add_(1)
    return {"step": saver.restore(state), "values": weight.detach().unique().tolist()}


def fp8():
    saved, resumed = (runtime_fp8.linear(runtime_fp8.Cached, seed, device=DEVICE) for seed in range(2))
    saver, before = hf_runtime.Checkpointer(FOLDER / "fp8"), resumed.weight.plain()
    state = {"model": saved, "optimizer": torch.optim.SGD(saved.parameters(), lr=1)}
    saver.snapshot(1, state, background=True)
    saver.restore({"model": resumed}, partial=True)
    return [torch.equal(each, saved.weight.plain()) for each in (before, resumed.weight.plain())]


def record(check):
    try:
        seen = check()
    except Exception:  # noqa: BLE001 - Its own test shows it, and the other checks still run.
        seen = {"error": traceback.format_exc()}
    (FOLDER / f"{check.__name__}-{dist.get_rank()}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    FOLDER, DEVICE, backend = Path(sys.argv[1]), torch.device(sys.argv[2]), sys.argv[3]
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    torch.set_num_threads(1)  # On a busy machine, threads spin for each other.
    dist.init_process_group(
        backend, timeout=timedelta(seconds=60), device_id=DEVICE if backend == "nccl" else None
    )
    hf_runtime.start()
    logging.getLogger("hf_runtime").addFilter(
        lambda said: said.levelno < logging.WARNING or not WARNINGS.append(said.getMessage())
    )
    record(start)
    record(collectives)
    if dist.get_world_size() == 1:  # gloo takes device tensors through the host, so it waits by itself.
        record(progress)
        record(timing)
        record(beside_the_step)
        record(early_write)
        record(fp8)
    record(checkpoint)
    record(background_checkpoint)
    record(snapshot)
    record(background_snapshot)
    dist.destroy_process_group()
