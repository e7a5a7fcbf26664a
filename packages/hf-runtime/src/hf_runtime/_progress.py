"""Tells those who watch the job, hf-spawn and the manager's watchdog, of its steps, saves and restores.

All but `saved_in_background` are for the training thread.
"""

import collections
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from hf_runtime import _launcher
from hf_runtime._backends import current
from hf_runtime._backends.activity import Task

_phases: list[str] = []
_suspending = contextlib.ExitStack()
_is_suspending = False
_untold_saves: collections.deque[int] = collections.deque()
os.register_at_fork(after_in_child=_untold_saves.clear)


def polled() -> None:
    """hf-spawn tells sources of steps apart by the calling code, so this one has a function of its own."""
    _suspending.close()
    current().show_life()
    tell_of_background_saves()
    if launcher := _launcher.parent():
        launcher.progress()


def suspending() -> None:
    """The script is about to save, perhaps in code of its own. That phase lasts until its next step."""
    global _is_suspending
    _is_suspending = True
    _suspending.close()
    if launcher := _launcher.parent():
        _suspending.enter_context(launcher.phase("saving"))


def is_suspending() -> bool:
    return _is_suspending


def reached(step: int, loss: Any = None) -> None:
    """A trainer has finished `step`. `loss` is a number or a tensor, and this rank's own where that is known."""
    _suspending.close()
    if launcher := _launcher.parent():
        launcher.progress(step, loss=loss)


def exiting(is_finished: bool) -> None:
    """Whether an exit with status 0 means that the work is done, although the job was asked to stop."""
    if launcher := _launcher.parent():
        launcher.finished(is_finished)
    current().report({"source": "exiting", "finished": is_finished})


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """For "saving", "snapshotting" and "restoring". Inside a phase of the same name it adds nothing."""
    with contextlib.ExitStack() as stack:
        if not _phases and not (_launcher.keeper_socket() and _launcher.parent()):  # or hf-spawn judges it
            task = Task.SNAPSHOT if name == "snapshotting" else Task.CHECKPOINT
            current().show_task(task, True)
            stack.callback(current().show_task, task, False)
        if _phases[-1:] != [name] and (launcher := _launcher.parent()):
            stack.enter_context(launcher.phase(name))
        _phases.append(name)
        stack.callback(_phases.pop)
        yield


def during(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with phase(name):
        return function(*args, **kwargs)


def evaluating(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with launcher.phase("evaluation") if (launcher := _launcher.parent()) else contextlib.nullcontext():
        return function(*args, **kwargs)


def saved(step: int) -> None:
    _tell("saving", step)


def snapshotted(step: int) -> None:
    _tell("snapshotting", step)


def restored(step: int | None) -> None:
    _tell("restoring", step or 0)


def saved_in_background(step: int) -> None:
    _untold_saves.append(step)


def tell_of_background_saves() -> None:
    while _untold_saves:
        saved(_untold_saves.popleft())


def _tell(name: str, step: int) -> None:
    if launcher := _launcher.parent():
        with phase(name):
            launcher.progress(step)
