"""Tells the listener how long a save takes, and the manager and hf-spawn which steps are safe."""

import logging
import sys
import time

from hf_runtime import _environment
from hf_runtime import _progress as progress
from hf_runtime._notice.listener import listener

_log = logging.getLogger("hf_runtime")


def announce(text: str) -> None:
    """At level INFO. Python drops that level where a script has set up no logging, and this line is to be seen."""
    if _log.hasHandlers() or _log.level > logging.INFO:
        _log.info("%s", text)
    elif sys.stderr:
        sys.stderr.write(f"hf-runtime: {text}\n")


def restored(step: int | None, *, first_rank: bool, is_resume: bool = True, line: str = "") -> None:
    """A partial restore, as of another job's weights, says nothing of where this job resumes."""
    if first_rank and line:
        announce(line)
    if is_resume:
        progress.restored(step)
    if first_rank or _environment.leads_its_node():
        listener().backend.report({"source": "restored", "step": step, "at": time.time()})


def saved(
    step: int, path: object, began_at: float, *, first_rank: bool, resumed_at: float | None = None
) -> None:
    """`resumed_at` is when training went on, for a save that finished in the background."""
    now = time.time()
    listener().last_save_s = now - began_at
    (progress.saved if resumed_at is None else progress.saved_in_background)(step)
    if first_rank or _environment.leads_its_node():
        event = {"source": "checkpoint", "step": step, "path": str(path), "began_at": began_at}
        listener().backend.report({**event, "at": resumed_at or now})
