"""What asking for a suspend costs while there is none, under the embedded manager.

An idle `receive_suspend_command()` stands beside one `sysv_ipc` read of the same flag, and
`should_suspend()` on two gloo ranks beside a 50 ms step and the blocking all-reduce it replaces.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import timeit

import sysv_ipc

import hf_runtime

STEP_S = 0.05
STEPS = 200
RANKS = 2


def idle_poll() -> None:
    flag = sysv_ipc.SharedMemory(int(os.environ["HF_RUNTIME_SUSPEND_KEY"]))
    calls = (hf_runtime.receive_suspend_command, flag.read)
    rounds = [[timeit.timeit(call, number=100_000) * 1e4 for call in calls] for _ in range(30)]
    ours_ns, peer_ns = map(min, zip(*rounds, strict=True))
    print(f"receive_suspend_command()  {ours_ns:6.0f} ns")
    print(f"sysv_ipc read              {peer_ns:6.0f} ns")
    print(f"ratio                      {ours_ns / peer_ns:6.2f} (target: at most 0.33)\n", flush=True)


def agreement(rank: int, store: str) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    gradient, vote = torch.ones(1024), torch.zeros(1)
    variants = {
        "nothing": lambda: None,
        "should_suspend()": hf_runtime.should_suspend,
        "blocking all-reduce": lambda: dist.all_reduce(vote),
        "nothing (the noise)": lambda: None,
    }
    step_s: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(STEPS):  # interleaved, so that drift affects all alike
        for name, ask in variants.items():
            began = time.perf_counter()
            ask()
            time.sleep(STEP_S)  # the host waits while a device computes
            step_s[name].append(time.perf_counter() - began)
            dist.all_reduce(gradient)  # keeps ranks in step; untimed, as it jitters by over 1% by itself
    if rank == 0:
        bare_s = statistics.median(step_s.pop("nothing"))
        print(f"step on {RANKS} ranks            {bare_s * 1e3:6.2f} ms")
        for name, samples in step_s.items():
            added_s = statistics.median(samples) - bare_s
            print(f"with {name:21} {added_s * 1e3:+6.2f} ms, {added_s / bare_s:+.2%}")
        print("(target for should_suspend: under 1%)")
    dist.destroy_process_group()


def main() -> int:
    if "HF_RUNTIME_SOCKET" not in os.environ:
        os.execv(sys.executable, [sys.executable, "-m", "hf_runtime", "run", "--", sys.executable, __file__])
    idle_poll()
    with tempfile.TemporaryDirectory() as folder:
        spawn = multiprocessing.get_context("spawn")
        ranks = [spawn.Process(target=agreement, args=(rank, f"{folder}/store")) for rank in range(RANKS)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return any(rank.exitcode for rank in ranks)


if __name__ == "__main__":
    sys.exit(main())
