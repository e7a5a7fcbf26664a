"""A save and a restore of 1 GiB on an S3 server, beside `torch.distributed.checkpoint` on the same server.

The server is SeaweedFS on loopback (`weed` on PATH), unless a URL is given. Memory is how far a rank's resident
size rises above what it was at the call.
"""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

import hf_runtime

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "packages/hf-runtime/tests"))
import runtime_s3

LAYERS, WIDTH = 64, 2048
ROUNDS = 3
CASES = {"one rank": (1, False), "two ranks, sharded": (2, True), "two ranks, replicas": (2, False)}


def status_mib(key: str) -> float:
    return int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def timed(call: Callable[[], object]) -> tuple[float, float]:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before_mib = status_mib("VmRSS")
    dist.barrier()
    began = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - began, status_mib("VmHWM") - before_mib


def measure(rank: int, case: str, folder: str, url: str) -> None:
    ranks, is_sharded = CASES[case]
    warnings.simplefilter("ignore")
    logging.getLogger("hf_runtime").setLevel(logging.WARNING)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    if is_sharded:
        fully_shard(model)
    weights = [getattr(each.data, "_local_tensor", each.data) for each in model.parameters()]
    sums = [each.sum() for each in weights]
    checkpointer = hf_runtime.Checkpointer(url)
    ways = {
        "ours": (
            lambda: checkpointer.save(1, {"model": model}),
            lambda: checkpointer.restore({"model": model}),
        ),
        "torch": (
            lambda: dcp.save({"model": model.state_dict()}, checkpoint_id=url),
            lambda: dcp.load({"model": model.state_dict()}, checkpoint_id=url),
        ),
    }
    found = defaultdict(list)
    for number in range(ROUNDS + 1):  # taking turns to go first, so that drift affects both alike
        for name in sorted(ways, reverse=number % 2 == 1):
            found["save", name].append(timed(ways[name][0]))
            for each in weights:
                each.zero_()
            found["restore", name].append(timed(ways[name][1]))
            assert [each.sum() for each in weights] == sums
            if rank == 0:
                client, path = fsspec.url_to_fs(url)
                client.rm(path, recursive=True)
    for call in ("save", "restore") if rank == 0 else ():
        (ours_s, ours_mib), (torch_s, torch_mib) = (
            map(statistics.median, zip(*found[call, name][1:], strict=True))  # the first warms up
            for name in ways
        )
        times = f"{ours_s:8.2f} s{torch_s:8.2f} s{ours_s / torch_s:8.2f}"
        print(f"{case:22}{call:8}{times}{ours_mib:8.0f} MiB{torch_mib:8.0f} MiB", flush=True)
    dist.destroy_process_group()


def main() -> int:
    print(
        f"{'':30}{'ours':>10}{'torch':>10}{'ratio':>8}{'ours':>12}{'torch':>12}  (target: at most 1.1)",
        flush=True,
    )
    for case, (ranks, _) in CASES.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            if not sys.argv[1:]:
                os.environ.update(stack.enter_context(runtime_s3.server(Path(folder))))
            url = f"{next(iter(sys.argv[1:]), f's3://{runtime_s3.BUCKET}')}/benchmark-{os.urandom(4).hex()}"
            fork = multiprocessing.get_context("fork")
            processes = [
                fork.Process(target=measure, args=(rank, case, folder, url)) for rank in range(ranks)
            ]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            if any(process.exitcode for process in processes):
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
