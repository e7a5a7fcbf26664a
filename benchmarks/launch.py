"""hf-spawn beside torchrun, with 8 gloo ranks: start, restart, memory and idle CPU."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAUNCHERS = {"hf-spawn": "hf_spawn", "torchrun": "torch.distributed.run"}
IDLE_S = 3
# torchrun keeps one store across restarts, and the last attempt's keys would mislead the new ranks.
SCRIPT = """\
import os, signal
import torch, torch.distributed as dist
store, rank, size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
dist.all_reduce(torch.ones(1))
os.write(1, b"%d\\n" % os.getpid())
signal.pause()
"""


def measure(module: str, script: Path, ranks: int) -> dict[str, float]:
    flags = ["--standalone", f"--nproc-per-node={ranks}", "--max-restarts=1", f"--log-dir={script.parent}"]
    command = [sys.executable, "-m", module, *flags, script]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        try:
            pids = [int(job.stdout.readline()) for _ in range(ranks)]
            first_s = time.perf_counter() - start
            everyone = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
            pss_mib = sum(process.memory_full_info().pss for process in everyone) / 2**20
            overhead = [process for process in everyone if process.pid not in pids]
            busy_s = cpu_seconds(overhead)
            time.sleep(IDLE_S)
            idle_cpu = (cpu_seconds(overhead) - busy_s) / IDLE_S

            start = time.perf_counter()
            os.kill(pids[0], signal.SIGKILL)
            for _ in range(ranks):
                int(job.stdout.readline())
            restart_s = time.perf_counter() - start
        finally:
            job.terminate()
    return {
        "first all-reduce (s)": first_s,
        "kill to next all-reduce (s)": restart_s,
        "total PSS (MiB)": pss_mib,
        "idle CPU outside ranks (ms/s)": idle_cpu * 1000,
    }


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the scheduler: the kernel's usual count goes in ticks of 10 ms, too coarse for an idle process."""
    files = (file for process in processes for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runs = {name: [] for name in LAUNCHERS}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "first_all_reduce.py")
        script.write_text(SCRIPT)
        for _ in range(options.repeats):
            for name, module in LAUNCHERS.items():
                runs[name].append(measure(module, script, options.ranks))
    title = f"{options.ranks} ranks, median of {options.repeats}"
    print(f"{title:<32}{'hf-spawn':>10}{'torchrun':>10}{'ratio':>8}")
    for figure in runs["hf-spawn"][0]:
        ours, theirs = (statistics.median(run[figure] for run in runs[name]) for name in LAUNCHERS)
        print(f"{figure:<32}{ours:>10.2f}{theirs:>10.2f}" + (f"{ours / theirs:>8.3f}" if theirs else ""))


if __name__ == "__main__":
    main()
