"""Tells the listener how long a save takes, and the manager and hf-spawn which steps are safe."""

import time
from pathlib import Path

from hf_runtime import _environment
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import listener


def restored(step: int | None, *, first_rank: bool, is_resume: bool = True) -> None:
    """A partial restore, as of another job's weights, says nothing of where this job resumes."""
    if is_resume:
        watchers.restored(step)
    if first_rank or _environment.leads_its_node():
        listener().backend.report({"source": "restored", "step": step, "at": time.time()})


def saved(
    step: int, path: Path, began_at: float, *, first_rank: bool, resumed_at: float | None = None
) -> None:
    """`resumed_at` is when training went on, for a save that finished in the background."""
    now = time.time()
    listener().last_save_s = now - began_at
    (watchers.saved if resumed_at is None else watchers.saved_in_background)(step)
    if first_rank or _environment.leads_its_node():
        event = {"source": "checkpoint", "step": step, "path": str(path), "began_at": began_at}
        listener().backend.report({**event, "at": resumed_at or now})
