"""Runs each command that gives JSON, on inputs that fill its lists, and names every key."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SAMPLES = ROOT / "tests" / "samples"
LLAMA = ["--model", "llama-3.1-70b", "--device", "h100-sxm-80gb", "--global-batch", 512, "--seq-len", 8192]
PROMISED_BY_WATCH = [
    *("running", "step", "step_time_s", "ranks"),
    *(
        "version",
        "wall_s",
        "goodput",
        "steps",
        "time_s",
        "incidents",
        "stragglers",
        "restarts",
        "suspends",
        "notes",
    ),
]
SCRIPT = """\
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 2048 --num-attention-heads 16 \\
  --seq-length 2048 --max-position-embeddings 2048 --vocab-size 51200 --bf16 \\
  --micro-batch-size 1 --global-batch-size 64 --tensor-model-parallel-size 8
"""
LOG = "\n".join(
    [
        "---- arguments ----",
        *(f"  {name.replace('-', '_')} .... {value}" for name, value in re.findall(r"--(\S+) (\d+)", SCRIPT)),
        "---- end of arguments ----",
        *(f" iteration {step}/ 9 | elapsed time per iteration (ms): 90000.0 |" for step in range(1, 10)),
    ]
)


def run(package, *words, folder=None, statuses=(0,), **variables):
    """Returns what the package's command printed. It sees no accelerator."""
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HF_DIST_BACKEND": "gloo"} if package != "hf-numa" else {}
    command = [sys.executable, "-m", package.replace("-", "_"), *map(str, words)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | hidden | variables, capture_output=True, text=True
    )
    assert done.returncode in statuses, done.stdout + done.stderr
    return done.stdout


def ask(package, *words, **options):
    return json.loads(run(package, *words, "--json", **options))


def watch(*words):
    command = [Path(sys.executable).with_name("hf-watch"), *words, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def paths(value, prefix=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            path = f"{prefix}.{'N' if key.isdecimal() else key}"
            yield path
            yield from paths(inner, path)
    elif isinstance(value, list):
        for inner in value:
            yield from paths(inner, f"{prefix}[]")


def numa(folder):
    roots = runpy.run_path(str(ROOT / "packages/hf-numa/tests/numa_roots.py"))
    gpus = roots["eight_gpu_server"](folder / "gpus")
    npus = roots["a2_server"](folder / "npus", "C1 C2 81 82 01 02 41 42")
    for root in (gpus, npus):
        yield "show", ask("hf-numa", "show", "--root", root)
    yield "plan", ask("hf-numa", "plan", "--ranks", 2, "--root", gpus)
    yield "check", ask("hf-numa", "check", os.getpid(), statuses=(0, 1))
    yield "bench", ask("hf-numa", "bench", "--size-mib", 1)


def spawn(folder):
    (folder / "hang.py").write_text("import signal\nprint('started', flush=True)\nsignal.pause()\n")
    flags = ["--nproc-per-node", 2, "--no-preload", "--hang-timeout", 5, "--log-dir", folder]
    run("hf-spawn", *flags, "hang.py", folder=folder, statuses=(1,))
    yield "failure.json", json.loads((folder / "failure.json").read_text())
    for command in ("status", "report"):
        document = watch(command, SAMPLES / "history-1")
        # The rest serves the page, and may change with it.
        yield f"hf-watch {command}", {key: document[key] for key in PROMISED_BY_WATCH if key in document}


def runtime(folder):
    yield "status", ask("hf-runtime", "status", "--state-dir", SAMPLES / "job-state-1")
    yield "checkpoints", ask("hf-runtime", "checkpoints", SAMPLES / "checkpoint-2")


def dist_npu(folder):
    from hf_dist_npu._checks.findings import slowness
    from hf_dist_npu._checks.links import Expected, Judge, Member

    yield "bench", ask("hf-dist-npu", "bench", "--ranks", 2, "--max-bytes", "1K")
    yield "doctor", ask("hf-dist-npu", "doctor", "--ranks", 2, "--tolerance", 1000)
    members = [Member(rank, 0, "host", "cpu") for rank in range(4)]
    yield "doctor", {"findings": slowness(members, [], [100, 100, 100, 1], Judge(2.5, Expected()))}


def autosettings(folder):
    def planner(*words):
        return words[0], ask("hf-autosettings", *words, folder=folder)

    (folder / "pretrain.sh").write_text(SCRIPT)
    (folder / "train.log").write_text(LOG)
    table = shutil.copytree(SAMPLES / "trials-1", folder / "trials") / "trials.csv"
    cost = ["--tokens", "2T", "--price-per-device-hour", 2]
    yield planner(
        "search", *LLAMA, "--devices", 64, "--emit", "megatron", *cost, "--device-mtbf-hours", 50000
    )
    yield planner("search", *LLAMA, "--devices", "64,128", *cost)
    yield planner("search", "--from-script", "pretrain.sh", "--device", "h100-sxm-80gb", "--devices", 8)
    yield planner("search", *LLAMA, "--model", "qwen2.5-vl-7b", "--devices", 16, "--dist-train")
    yield "search", ask("hf-autosettings", "search", *LLAMA, "--devices", 2, statuses=(1,))
    yield planner("explain", *LLAMA, "--devices", 64, "--tp", 8, "--pp", 8)
    yield planner("diagnose", "train.log", "--device", "h100-sxm-80gb", "--devices", 8)
    yield planner("predict", table)
    yield planner("validate", table)
    yield planner("calibrate", table, "--output", "profile.json")
    yield planner("devices")
    yield planner("models")


def keys(package, folder):
    documents = {
        "hf-numa": numa,
        "hf-spawn": spawn,
        "hf-runtime": runtime,
        "hf-dist-npu": dist_npu,
        "hf-autosettings": autosettings,
    }[package]
    return {(name, path) for name, document in documents(folder) for path in paths(document)}


def is_shown(path, manual):
    """The manual may name a top-level key on one page, and say what is in it on another."""
    top, *below = (key for key in re.findall(r"[^.\[\]]+", path) if key != "N")
    return manual.shows(top) and manual.shows(*below)
