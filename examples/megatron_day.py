"""Plans a small Llama, and trains it with Megatron-LM's own loop through a kill, a hang and a suspend.

`nox -s megatron` runs it, on the tests' bed: Megatron's unchanged wheel, with a CPU in the place of each GPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from demo import HERE, ask, command, run, signal_rank

sys.path.insert(0, str(HERE.parent / "tests"))
from megatron_bed import BED, FOR_A_CPU, OF_THE_USER, WITHOUT_KERNELS, environment

RANKS, STEPS = 2, 100
MODEL = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 127}


def train(flags: list[str], folder: Path, faults: dict[int, Callable]) -> str:
    """The last loss, as Megatron prints it. Each fault is called with the job, once that has printed its step."""
    words, loss = ["hf-runtime", "run", "--state-dir", folder / "job", "--", "hf-spawn"], ""
    words += [
        "--nproc-per-node",
        RANKS,
        "--max-restarts",
        10,
        "--step-timeout",
        10,
        "--log-dir",
        folder / "logs",
    ]
    words += ["-m", "hf_runtime.auto", "--snapshot-every", 1, BED / "pretrain_gpt.py", *flags]
    words += ["--save", folder / "out", "--save-interval", 1000, "--train-iters", STEPS]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command(*words), text=True, **pipes) as job:
        for line in job.stdout:
            if found := re.search(r"iteration +(\d+)/.*lm loss: (\S+)", line):
                loss = found[2]
                if fault := faults.pop(int(found[1]), None):
                    print(f"step {found[1]}, loss {loss}")
                    fault(job)
            elif re.match(r"hf-|\w+:hf_runtime:", line):
                print(line, end="", flush=True)
    if job.returncode:
        sys.exit(f"the job ended with status {job.returncode}")
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", default="demo-report.html", metavar="FILE")
    report = parser.parse_args().report
    os.environ.update(environment())
    with tempfile.TemporaryDirectory(prefix="hf-megatron-") as scratch:
        (config := Path(scratch, "config.json")).write_text(json.dumps(MODEL))
        job = [
            "--model",
            config,
            "--device",
            "a100",
            "--devices",
            RANKS,
            "--global-batch",
            16,
            "--seq-len",
            64,
        ]
        pins = [
            "--tp",
            1,
            "--cp",
            1,
            "--cuda-graphs",
            "none",
            "--kernels-off",
            WITHOUT_KERNELS["kernels_off"],
        ]
        plan = ask("hf-autosettings", "search", *job, *pins, "--emit", "megatron")["emit"]
        flags, troubled = [*plan["arguments"], *FOR_A_CPU, *OF_THE_USER], Path(scratch, "troubled")
        faults = {
            10: lambda job: signal_rank(job, 0, signal.SIGKILL),
            20: lambda job: signal_rank(job, RANKS - 1, signal.SIGSTOP),
            40: lambda job: run("hf-runtime", "suspend", "--state-dir", troubled / "job"),
        }
        loss, expected = train(flags, troubled, faults), train(flags, Path(scratch, "straight"), {})
        run("hf-watch", "report", troubled / "logs", "--html", report)
        met = [each["kind"] for each in ask("hf-watch", "report", troubled / "logs")["incidents"]]
    if len(met) < 3 or loss != expected:
        sys.exit(f"incidents: {met}; final loss {loss}, against {expected} without any")
    print(f"\nAfter a kill, a hang and a suspend, Megatron ends at the uninterrupted loss: {loss}")
    print(f"Its report is {report}.")


if __name__ == "__main__":
    main()
