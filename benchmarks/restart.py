"""A kill to the next step, beside a start in fresh interpreters, with real Megatron-LM and transformers imported.

HF_TEST_MEGATRON names an unpacked megatron-core wheel. The job is Megatron's own loop, on the tests' CPU bed.
"""

import argparse
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from megatron_bed import BED, FOR_A_CPU, OF_THE_USER, WHEEL, environment

TARGET = 0.25
STEADY_S = 4
MODEL = [
    "--num-layers",
    "2",
    "--hidden-size",
    "64",
    "--num-attention-heads",
    "4",
    "--seq-length",
    "16",
    "--max-position-embeddings",
    "16",
    "--micro-batch-size",
    "2",
    "--vocab-size",
    "127",
    "--train-iters",
    "1000000",
    "--attention-dropout",
    "0",
    "--hidden-dropout",
    "0",
    "--no-gradient-accumulation-fusion",
    "--no-masked-softmax-fusion",
    "--no-rope-fusion",
    "--no-bias-gelu-fusion",
    "--no-bias-dropout-fusion",
]
MODES = {"forked": [], "not forked": ["--no-preload"]}
AUTO = ["-m", "hf_runtime.auto", "--snapshot-every=1"]


def named(job: subprocess.Popen, prefix: str) -> list[psutil.Process]:
    return [
        each for each in psutil.Process(job.pid).children(recursive=True) if each.name().startswith(prefix)
    ]


def measure(script: Path, ranks: int, flags: list[str]) -> dict[str, float]:
    command = [sys.executable, "-m", "hf_spawn", f"--nproc-per-node={ranks}", *flags, script]
    if AUTO[1] in flags:
        command += ["--save", tempfile.mkdtemp(dir=script.parent), "--save-interval", "1000000"]
    steps: queue.Queue[float] = queue.Queue()

    def read() -> None:
        for line in job.stdout:
            if " iteration " in line and "lm loss" in line:
                steps.put(time.perf_counter())
            elif line.startswith("hf-spawn: restart 1"):
                steps.put(0.0)
            elif line.startswith(
                ("hf-spawn: a restart", "hf-spawn: this restart", "hf-spawn: starting each")
            ):
                print(line, end="", file=sys.stderr)

    def next_step() -> float:
        return steps.get(timeout=600)

    def pace() -> float:
        """Of the steps since the last call."""
        times = [next_step() for _ in range(max(steps.qsize(), 2))]
        return (times[-1] - times[0]) / (len(times) - 1)

    began = time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*command, *MODEL, *FOR_A_CPU, *OF_THE_USER], env=environment(), **pipes) as job:
        (reader := threading.Thread(target=read)).start()
        try:
            stepped = next_step()
            figures = {"start": stepped - began}
            if "--max-restarts=1" not in flags:
                return figures
            ready_s = 0
            while ready_s < STEADY_S:  # a standby looks for further imports every 2 s
                time.sleep(1)
                ready_s = ready_s + 1 if len(named(job, "hf-ready")) == ranks else 0
            figures |= {"ready": time.perf_counter() - stepped, "meanwhile": pace()}
            time.sleep(10)
            figures["afterwards"] = pace()
            victim, killed = named(job, "hf-rank")[0], time.perf_counter()
            os.kill(victim.pid, signal.SIGKILL)
            while next_step():  # the old attempt's
                pass
            return figures | {"restart": next_step() - killed}
        finally:
            job.terminate()
            reader.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=min(2, len(os.sched_getaffinity(0))))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--auto", action="store_true", help="under hf_runtime.auto, so the restart restores a snapshot"
    )
    options = parser.parse_args()
    runner = AUTO if options.auto else []
    if not WHEEL:
        parser.error("set HF_TEST_MEGATRON to the folder of an unpacked megatron-core wheel")
    runs = {name: [] for name in ("fresh", *MODES)}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "pretrain_gpt.py")
        source = (BED / script.name).read_text()
        script.write_text(
            source.replace(
                "import cuda_on_cpu", "from transformers import AutoTokenizer, Trainer\nimport cuda_on_cpu"
            )
        )
        for _ in range(options.repeats):
            runs["fresh"].append(measure(script, options.ranks, ["--no-preload", *runner]))
            for name, flags in MODES.items():
                runs[name].append(measure(script, options.ranks, ["--max-restarts=1", *flags, *runner]))
    medians = {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for name, each in runs.items()
    }
    fresh_s = medians.pop("fresh")["start"]
    print(
        f"{options.ranks} ranks, median of {options.repeats}. A start in fresh interpreters: {fresh_s:.2f} s"
    )
    for name, each in medians.items():
        print(
            f"{name}: start {each['start']:.2f} s; kill to next step {each['restart']:.2f} s, ratio "
            f"{each['restart'] / fresh_s:.2f} (target {TARGET}); standbys ready after {each['ready']:.0f} s, in which "
            f"a step took {each['meanwhile'] / each['afterwards']:.2f} times as long as afterwards"
        )
    sys.exit(any(each["restart"] > TARGET * fresh_s for each in medians.values()))


if __name__ == "__main__":
    main()
