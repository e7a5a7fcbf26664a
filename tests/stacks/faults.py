"""Strikes a training script at the steps that FAULTS lists, each once, and records what the script did."""

import atexit
import hashlib
import json
import os
import signal
import time
from pathlib import Path

_last = None
# A thread of gloo's that still holds the last collective's tensors as Python shuts down aborts the process.
atexit.register(time.sleep, 0.5)


def _note(**event):
    rank = int(os.environ.get("RANK", "0"))
    with open(Path(os.environ["RECORDS"], f"rank-{rank}.jsonl"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **event}) + "\n")


def working_on(step):
    """Call during each step. They count from 1."""
    global _last
    if step == _last:
        return
    _last = step
    _note(step=step)
    time.sleep(float(os.environ.get("STEP_S", "0")))
    for at, kind, rank in json.loads(os.environ.get("FAULTS", "[]")):
        mark = Path(os.environ["RECORDS"], f"{kind}-at-{at}")
        if (at, rank) == (step, int(os.environ.get("RANK", "0"))) and not mark.exists():
            mark.write_text(str(os.getpid()))
            if kind == "hang":
                time.sleep(3600)
            signal.raise_signal(signal.SIGUSR2 if kind == "suspend" else signal.SIGKILL)


def ends_with(parameters):
    digest = hashlib.sha256()
    for each in parameters:
        local = getattr(each, "ds_tensor", each.detach().to_local() if hasattr(each, "to_local") else each)
        assert local.isfinite().all()
        digest.update(local.detach().float().numpy().tobytes())
    _note(weights=digest.hexdigest())
