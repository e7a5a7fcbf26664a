"""One job, with a seeded kill or hang each minute, under hf-spawn with snapshots, `ft_launcher` and torchrun.

The peers save with `torch.distributed.checkpoint.async_save`, at the interval that Young's formula gives for that
save's cost here. All three have the same hang limit, and the peers poll for faults ten times a second. Goodput is
the steps reached, times the time of an undisturbed step, over the time since the launcher started.

With `--job megatron` the job is Megatron-LM's loop on the tests' bed: under `hf_runtime.auto` for us, and with
Megatron's own saves, at that interval, under torchrun. That Megatron does not import beside this `ft_launcher`.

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

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from megatron_bed import BED, WHEEL
from stacks.megatron_flags import PLAIN, SCRIPT

JOBS = Path(__file__).parent / "jobs"
RANKS, STEP_S, PERIOD_S = 2, 0.5, 60.0
STACKS = ("hf-spawn", "ft_launcher", "torchrun")


def launcher(stack: str, limit_s: float) -> list[str]:
    flags = ["--nproc-per-node", RANKS, "--max-restarts", 0 if stack == "calibration" else 1000]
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


def program(folder: Path, plan: dict) -> list:
    if plan["job"] == "plain":
        return [JOBS / "faulty.py", folder]
    words = [JOBS / "faulty_megatron.py", folder, *SCRIPT[1:], *PLAIN, "--save", folder / "out"]
    words += ["--train-iters", 23 if plan["stack"] == "calibration" else 10**5]
    if plan["stack"] == "hf-spawn":
        return ["-m", "hf_runtime.auto", "--snapshot-every", 1, *words]
    words += ["--load", folder / "out", "--save-interval", plan["interval"]]
    return words + ["--distributed-timeout-seconds-after-init", round(plan["limit_s"])] * (
        plan["stack"] == "torchrun"
    )


def run(folder: Path, plan: dict, duration_s: float) -> None:
    folder.mkdir()
    (folder / "plan.json").write_text(json.dumps(plan))
    env = os.environ | {"TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if plan["job"] == "megatron":
        env["PYTHONPATH"] = os.pathsep.join([WHEEL, str(BED)])
        if plan["stack"] != "hf-spawn":  # or gloo would dial the last attempt's addresses
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [*launcher(plan["stack"], plan["limit_s"]), *map(str, program(folder, plan))]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=env, stdout=log, stderr=log) as job:
        try:
            if job.wait(duration_s) or plan["stack"] != "calibration":
                sys.exit(f"{plan['stack']} ended early:\n{(folder / 'log').read_text()[-4000:]}")
        except subprocess.TimeoutExpired:
            pass
        finally:
            while left := processes_with(folder):
                send(left, 9)


def calibrate(folder: Path, args: argparse.Namespace) -> tuple[float, int]:
    """The time of a step without a save, and the peers' best interval."""
    plan = {"stack": "calibration", "limit_s": 600, "step_s": STEP_S, "faults": [], "interval": 1}
    plan |= {"job": args.job, "state_mib": args.state_mib}
    run(folder, plan, 600)
    times = json.loads((folder / "times.json").read_text())
    step_s, blocks_s, writes_s = map(statistics.median, zip(*times, strict=True))
    print(
        f"A step takes {step_s:.4f} s. A save blocks for {blocks_s:.3f} s, then writes for {writes_s:.3f} s."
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
        "job": args.job,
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
        "beyond, s": wall_s - reached * step_s - kinds.count("hang") * args.hang_limit,
        "goodput, %": 100 * reached * step_s / wall_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=["plain", "megatron"], default="plain")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state-mib", type=int, default=16, help="a multiple of 4")
    parser.add_argument("--hang-limit", type=float, default=3.0, metavar="SECONDS")
    parser.add_argument("--interval", type=int, metavar="STEPS", help="between the peers' saves")
    args = parser.parse_args()
    if args.job == "plain" and not importlib.util.find_spec("nvidia_resiliency_ext"):
        parser.error("nvidia-resiliency-ext is not installed. Run `nox -s bench -- goodput`.")
    if args.job == "megatron" and not WHEEL:
        parser.error("HF_TEST_MEGATRON names no unpacked megatron-core. Run `nox -s bench -- goodput`.")
    stacks = [each for each in STACKS if args.job == "plain" or each != "ft_launcher"]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(STACKS)) as pool:
        step_s, best = calibrate(Path(name, "calibration"), args)
        intervals, loads = dict.fromkeys(STACKS, args.interval or best) | {"hf-spawn": 1}, []
        runs = [pool.submit(measure, Path(name), each, step_s, intervals[each], args) for each in stacks]
        while not all(each.done() for each in runs):
            loads.append(os.getloadavg()[0])
            time.sleep(1)
    ours, *peers = rows = [each.result() for each in runs]
    print(f"{'':12}" + "".join(f"{column:>12}" for column in ours))
    for stack, row in zip(stacks, rows, strict=True):
        print(f"{stack:12}" + "".join(f"{round(value, 1):12}" for value in row.values()))
    ratio = ours["beyond, s"] / min(peer["beyond, s"] for peer in peers)
    print(f"We train for {ours['goodput, %']:.1f}% of the time.")
    print(f"Beyond the hang limit, we lose {ratio:.2f} of what the better peer loses (target: 0.33 or less).")
    print(f"Mean load: {statistics.mean(loads):.1f} on {os.cpu_count()} cores, at niceness {os.nice(0)}.")


if __name__ == "__main__":
    main()
