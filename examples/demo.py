"""Takes one job through the packages: plan, measure, launch, suspend and resume. `nox -s demo` runs it."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
GLOBAL_BATCH, MOST_RANKS = 16, 4


def command(*words: object) -> list[str]:
    """Shows a command, and returns it for this Python, whose scripts need not be on the PATH."""
    print(f"\n$ {shlex.join(map(str, words))}", flush=True)
    modules = [
        [sys.executable, "-m", str(word).replace("-", "_")] if str(word).startswith("hf-") else [str(word)]
        for word in words
    ]
    return [part for module in modules for part in module]


def run(*words: object) -> None:
    subprocess.run(command(*words), check=True)


def ask(*words: object) -> dict:
    return json.loads(subprocess.run(command(*words, "--json"), check=True, stdout=subprocess.PIPE).stdout)


def train(
    launcher: list[object], script: list[object], folder: Path, suspend_at: int | None
) -> tuple[str, bool]:
    """The last loss, as printed, and whether the job resumed."""
    manager = ["--state-dir", folder / "job"]
    words = command(
        "hf-runtime", "run", *manager, "--", *launcher, *script, "--checkpoints", folder / "checkpoints"
    )
    loss, resumed = "", False
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout:
            print(line, end="", flush=True)
            resumed |= "resumed after step" in line
            loss = line.split()[-1] if " loss " in line else loss
            if f"step {suspend_at} loss" in line:
                run("hf-runtime", "suspend", *manager)
    if job.returncode:
        sys.exit(f"the job ended with status {job.returncode}")
    return loss, resumed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps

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
        script = [
            HERE / "train.py",
            "--steps",
            steps,
            "--global-batch",
            GLOBAL_BATCH,
            "--micro-batch",
            best["micro_batch"],
        ]
        loss, resumed = train(launcher, script, Path(scratch, "suspended"), suspend_at=steps // 60 * 20)
        run("hf-runtime", "status", "--state-dir", Path(scratch, "suspended", "job"))
        expected, _ = train(launcher, script, Path(scratch, "straight"), suspend_at=None)
    if not resumed or loss != expected:
        sys.exit(f"resumed: {resumed}; final loss {loss}, against {expected} without a suspend")
    print(f"\nThe suspended run and the uninterrupted one both end with loss {loss}, bit for bit.")


if __name__ == "__main__":
    main()
