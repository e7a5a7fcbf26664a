"""Takes one job through the packages: plan it, then train it through a kill, a hang and a suspend.

`nox -s demo` runs it.
"""

import argparse
import contextlib
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

HERE = Path(__file__).parent
GLOBAL_BATCH, MOST_RANKS = 16, 4


def command(*words: object) -> list[str]:
    """Shows a command, and returns it with this Python's scripts, which need not be on the PATH."""
    print(f"\n$ {shlex.join(map(str, words))}", flush=True)
    scripts = sysconfig.get_path("scripts")
    return [(word.startswith("hf-") and shutil.which(word, path=scripts)) or word for word in map(str, words)]


def run(*words: object) -> None:
    subprocess.run(command(*words), check=True)


def ask(*words: object) -> dict:
    return json.loads(subprocess.run(command(*words, "--json"), check=True, stdout=subprocess.PIPE).stdout)


def signal_rank(job: subprocess.Popen, rank: int, number: signal.Signals) -> None:
    print(f"\n--- {number.name} to rank {rank} ---", flush=True)
    for process in psutil.Process(job.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == f"hf-rank-{rank}":
                process.send_signal(number)


def train(launcher: list[object], script: list[object], folder: Path, faults: dict[int, Callable]) -> str:
    """The last loss, as printed. Each fault is called with the job, once that has printed the fault's step."""
    manager = ["hf-runtime", "run", "--state-dir", folder / "job", "--"]
    logs, checkpoints = ["--log-dir", folder / "logs"], ["--checkpoints", folder / "checkpoints"]
    words, loss = command(*manager, *launcher, *logs, *script, *checkpoints), ""
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            if found := re.search(r"step (\d+) loss (\S+)", line):
                loss = found[2]
                if fault := faults.pop(int(found[1]), None):
                    fault(job)
    if job.returncode:
        sys.exit(f"the job ended with status {job.returncode}")
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--report", default="demo-report.html", metavar="FILE")
    args = parser.parse_args()
    if (steps := args.steps) < 100:
        parser.error("--steps must be 100 or more, to leave room for the faults")

    llama = ["--model", "llama-3.1-70b", "--devices", 64, "--global-batch", 512, "--seq-len", 8192]
    for device in ("h100-sxm-80gb", "ascend-910b3"):
        run("hf-autosettings", "search", "--device", device, *llama)
    run("hf-numa", "show")

    cores = next(each for each in ask("hf-autosettings", "devices")["devices"] if each["name"] == "cpu")[
        "devices_per_node"
    ]
    ranks = max(count for count in range(1, min(cores, MOST_RANKS) + 1) if GLOBAL_BATCH % count == 0)
    config = HERE / "config.json"
    with tempfile.TemporaryDirectory(prefix="hf-demo-") as scratch:
        job = ["--model", config, "--device", "cpu", "--devices", ranks, "--global-batch", GLOBAL_BATCH]
        job += ["--seq-len", json.loads(config.read_text())["n_positions"]]
        plain = ["--tp", 1, "--pp", 1, "--zero", 0, "--recompute", "none"]  # All that the example implements.
        best = ask("hf-autosettings", "search", *job, *plain, "--type", "mixed", "--work-dir", scratch)[
            "layouts"
        ][0]
        print(
            f"fastest here: dp={best['dp']} micro_batch={best['micro_batch']}, {best['step_time_s']:.3f} s a step"
        )

        launcher = ["hf-spawn", "--standalone", "--nproc-per-node", best["dp"]]
        launcher += ["--max-restarts", 10, "--step-timeout", 5]
        script = [
            HERE / "train.py",
            "--steps",
            steps,
            "--global-batch",
            GLOBAL_BATCH,
            "--micro-batch",
            best["micro_batch"],
        ]
        troubled, gap = Path(scratch, "troubled"), steps // 100 * 20  # a loss is printed at every 20th step
        faults = {
            gap: lambda job: signal_rank(job, 0, signal.SIGKILL),
            2 * gap: lambda job: signal_rank(job, best["dp"] - 1, signal.SIGSTOP),
            3 * gap: lambda job: run("hf-runtime", "suspend", "--state-dir", troubled / "job"),
        }
        loss = train(launcher, script, troubled, faults)
        expected = train(launcher, script, Path(scratch, "straight"), {})
        run("hf-watch", "report", troubled / "logs", "--html", args.report)
        met = [each["kind"] for each in ask("hf-watch", "report", troubled / "logs")["incidents"]]
    if len(met) < 3 or loss != expected:
        sys.exit(f"incidents: {met}; final loss {loss}, against {expected} without any")
    print(
        f"\nAfter a kill, a hang and a suspend, the job ends at the uninterrupted loss, bit for bit: {loss}"
    )
    print(f"Its report is {args.report}.")


if __name__ == "__main__":
    main()
