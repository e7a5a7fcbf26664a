"""One job, with a seeded kill or hang each minute, under hf-spawn with snapshots, `ft_launcher` and torchrun.

The peers save with `torch.distributed.checkpoint.async_save`, at the interval that Young's formula gives for that
save's cost here. All three have the same hang limit, and the peers poll for faults ten times a second. Goodput is
the steps reached, times the time of an undisturbed step, over the time since the launcher started.

The jobs mostly sleep, so they run side by side, a third of a minute apart: no two restart at once.
`ft_launcher` is in nvidia-resiliency-ext, which `nox -s bench -- goodput` installs.
"""

import argparse
import importlib.util
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs.soaked import module, processes_with, send

JOB = Path(__file__).parent / "jobs" / "faulty.py"
RANKS, STEP_S, PERIOD_S = 2, 0.5, 60.0
STACKS = ("hf-spawn", "ft_launcher", "torchrun")


def launcher(stack: str, limit_s: float) -> list[str]:
    flags = ["--nproc-per-node", RANKS, "--max-restarts", 1000]
    if stack == "hf-spawn":
        return module("hf_spawn", "--standalone", *flags, "--step-timeout", limit_s)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{probe.getsockname()[1]}"]
    flags += ["--rdzv-conf", "is_host=1", "--local-addr", "127.0.0.1", "--monitor-interval", 0.1]
    if stack != "ft_launcher":
        return module("torch.distributed.run", *flags)
    flags += ["--ft-rank-heartbeat-timeout", limit_s, "--ft-workload-check-interval", 0.1]
    return module(
        "nvidia_resiliency_ext.fault_tolerance.launcher", *flags, "--ft-enable-nic-monitor", "false"
    )


def run(folder: Path, plan: dict, duration_s: float) -> None:
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(plan))
    env = os.environ | {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*launcher(plan["stack"], plan["limit_s"]), JOB, folder]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as job:
        try:
            if job.wait(duration_s) or plan["stack"] != "calibration":
                sys.exit(f"{plan['stack']} ended early:\n{(folder / 'log').read_text()[-4000:]}")
        except subprocess.TimeoutExpired:
            pass
        finally:
            while left := processes_with(folder):
                send(left, 9)


def calibrate(folder: Path, state_mib: int) -> tuple[float, int]:
    """The time of a step without a save, and the peers' best interval."""
    plan = {"stack": "calibration", "limit_s": 600, "state_mib": state_mib, "step_s": STEP_S, "faults": []}
    run(folder, plan, 600)
    times = json.loads((folder / "times.json").read_text())
    step_s, blocks_s, writes_s = map(statistics.median, zip(*times, strict=True))
    print(
        f"A step takes {step_s:.4f} s. async_save blocks for {blocks_s:.3f} s, then writes for {writes_s:.3f} s."
    )
    # A save waits for the one before it, so a shorter interval than the write would only block.
    return step_s, max(round(math.sqrt(2 * blocks_s * PERIOD_S) / step_s), math.ceil(writes_s / step_s))


def measure(folder: Path, stack: str, step_s: float, interval: int, args: argparse.Namespace) -> dict:
    time.sleep(STACKS.index(stack) * PERIOD_S / len(STACKS))
    dice, began, wall_s = random.Random(args.seed), time.time(), args.minutes * PERIOD_S
    kinds = [("kill", "hang")[number % 2] for number in range(args.minutes)]
    dice.shuffle(kinds)
    faults = [
        {"kind": kind, "rank": dice.randrange(RANKS), "at": began + minute * PERIOD_S + dice.uniform(26, 34)}
        for minute, kind in enumerate(kinds)
    ]
    plan = {
        "stack": stack,
        "interval": interval,
        "limit_s": args.hang_limit,
        "step_s": STEP_S,
        "state_mib": args.state_mib,
        "faults": faults,
    }
    run(folder / stack, plan, wall_s)
    lines = [line.split() for line in (folder / stack / "steps-0").read_text().splitlines()]
    done = [(float(at), int(step), pid) for at, step, pid in lines if float(at) <= began + wall_s]
    reached = max(step for _, step, _ in done)
    return {
        "interval": interval,
        "faults": len(list((folder / stack).glob("fault-*"))),
        "restarts": len({pid for _, _, pid in done}) - 1,
        "redone": len(done) - reached,
        "start, s": done[0][0] - began - step_s,
        "lost, s": wall_s - reached * step_s,
        "goodput, %": 100 * reached * step_s / wall_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state-mib", type=int, default=16, help="a multiple of 4")
    parser.add_argument("--hang-limit", type=float, default=3.0, metavar="SECONDS")
    parser.add_argument("--interval", type=int, metavar="STEPS", help="between the peers' saves")
    args = parser.parse_args()
    if not importlib.util.find_spec("nvidia_resiliency_ext"):
        parser.error("nvidia-resiliency-ext is not installed. Run `nox -s bench -- goodput`.")
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(STACKS)) as pool:
        step_s, best = calibrate(Path(name, "calibration"), args.state_mib)
        intervals, loads = dict.fromkeys(STACKS, args.interval or best) | {"hf-spawn": 1}, []
        runs = [pool.submit(measure, Path(name), each, step_s, intervals[each], args) for each in STACKS]
        while not all(each.done() for each in runs):
            loads.append(os.getloadavg()[0])
            time.sleep(1)
    ours, *peers = rows = [each.result() for each in runs]
    print(f"{'':12}" + "".join(f"{column:>12}" for column in ours))
    for stack, row in zip(STACKS, rows, strict=True):
        print(f"{stack:12}" + "".join(f"{round(value, 1):12}" for value in row.values()))
    ratio = ours["lost, s"] / min(peer["lost, s"] for peer in peers)
    print(f"We train for {ours['goodput, %']:.1f}% of the time (target: 92% or more).")
    print(f"We lose {ratio:.2f} of what the better peer loses (target: 0.33 or less).")
    print(f"Mean load: {statistics.mean(loads):.1f} on {os.cpu_count()} cores, at niceness {os.nice(0)}.")


if __name__ == "__main__":
    main()
