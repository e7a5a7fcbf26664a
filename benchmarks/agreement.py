"""What `should_suspend()` costs as ranks are added: packets, descriptors and time.

The ranks are processes on this machine, in a network namespace of their own so that every packet is theirs.
Beside it, up to 32 ranks, stands the usual way: an all-reduce of a flag on a gloo group.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

import hf_runtime

CALLS = 40
STEP_S = 0.1
LARGEST_MESH = 32
PORT = 29500


def packets() -> int:
    return int(psutil.net_io_counters(pernic=True)["lo"].packets_sent)


def measure(make: Callable[[], Callable[[], object]], barrier: Any) -> list[float]:
    """Descriptors, packets for each call, a call's time between steps, and its time with no step."""
    before = psutil.Process().num_fds()
    ask = make()
    ask()
    descriptors = psutil.Process().num_fds() - before
    barrier.wait()
    sent, call_s = packets(), []
    for _ in range(CALLS):
        time.sleep(STEP_S)  # the host waits while a device computes
        began = time.perf_counter()
        ask()
        call_s.append(time.perf_counter() - began)
    barrier.wait()
    time.sleep(STEP_S)
    sent = packets() - sent
    barrier.wait()
    began = time.perf_counter()
    for _ in range(CALLS):
        ask()
    return [descriptors, sent / CALLS, statistics.median(call_s), (time.perf_counter() - began) / CALLS]


def rank_main(rank: int, size: int, barrier: Any, results: Any) -> None:
    import torch
    import torch.distributed as dist

    def all_reduce() -> Callable[[], object]:
        group = dist.ProcessGroupGloo(dist.PrefixStore("peer", store), rank, size)
        return lambda: group.allreduce([torch.zeros(1)]).wait()

    store = dist.TCPStore("127.0.0.1", PORT + size, size, is_master=rank == 0)
    dist.init_process_group("fake", store=store, rank=rank, world_size=size)  # opens no socket, as NCCL here
    barrier.wait()
    rows = {"should_suspend": measure(lambda: hf_runtime.should_suspend, barrier)}
    if size <= LARGEST_MESH:
        rows["gloo all-reduce"] = measure(all_reduce, barrier)
    barrier.wait()
    results.put(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32, 128])
    sizes = parser.parse_args().ranks
    if "AGREEMENT_NAMESPACE" not in os.environ:
        os.environ.update(AGREEMENT_NAMESPACE="1", GLOO_SOCKET_IFNAME="lo", TORCH_CPP_LOG_LEVEL="ERROR")
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--user", "--map-root-user", "--net", *inside])
    from torch.testing._internal.distributed import fake_pg  # noqa: F401 - registers the backend

    fork = multiprocessing.get_context("fork")
    print("ranks                   most descriptors  packets a call  in the call  one round")
    for size in sizes:
        barrier, results = fork.Barrier(size, timeout=300), fork.Queue()
        ranks = [
            fork.Process(target=rank_main, args=(rank, size, barrier, results), daemon=True)
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        by_rank = [results.get(timeout=300) for _ in ranks]
        for rank in ranks:
            rank.join()
        for name in by_rank[0]:
            descriptors, sent, call_s, round_s = zip(*(rows[name] for rows in by_rank), strict=True)
            print(
                f"{size:5}  {name:16} {max(descriptors):16} {statistics.median(sent):15.0f} "
                f"{statistics.median(call_s) * 1e3:9.3f} ms {statistics.median(round_s) * 1e3:7.2f} ms",
                flush=True,
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
