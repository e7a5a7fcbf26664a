"""`progress`, `phase` and `finished`: what a rank tells its launcher about its steps."""

import contextlib
import math
import numbers
import operator
import os
import sys
from collections.abc import Iterator
from typing import SupportsFloat

import psutil

from hf_spawn._protocol import progress_page
from hf_spawn._protocol.progress_page import Page
from hf_spawn._rank import recording, sampler, torch_hooks
from hf_spawn._rank.loss import checked
from hf_spawn._rank.recording import NUMBERED, UNNUMBERED, Recorder

_LARGEST_STEP = 2**62
_has_searched = False


def attach(page: Page) -> None:
    global _has_searched
    recording.recorder, _has_searched = Recorder(page), True
    sampler.serve(page)
    torch_hooks.install()


def _search() -> Recorder | None:
    global _has_searched
    if not _has_searched:
        _has_searched = True
        page = progress_page.find() if "TORCHELASTIC_RUN_ID" in os.environ else None
        if page and not (page.writer_pid and psutil.pid_exists(page.writer_pid)):
            attach(page)
    return recording.recorder


def progress(step: int | None = None, *, loss: SupportsFloat | None = None) -> None:
    """This rank has finished a step, whose number is `step` if given. Does nothing outside hf-spawn.

    `loss` is this rank's own in that step, as a number or a tensor. It is read without waiting for a device.
    Inside the phase "saving" it says which step is saved, and inside "restoring" after which the job resumes.
    """
    if step is not None:
        try:
            step = operator.index(step)
        except TypeError:
            raise TypeError(f"step must be a whole number or None, not {step!r}") from None
        if not 0 <= step < _LARGEST_STEP:
            raise ValueError(f"step must be from 0 up to 2**62, not {step}")
    loss = None if loss is None else checked(loss)
    if own := recording.recorder or _search():
        own.count(UNNUMBERED if step is None else NUMBERED, sys._getframe(1).f_code, step)
        if loss is None or own.phases:
            own.losses.read()
        else:
            own.losses.add(loss)


def finished(is_done: bool = True) -> None:
    """This rank's work is done, so its exit status 0 is a success even after a signal to stop.

    With False it ends early, at a request that hf-spawn has not seen, and the job counts as stopped.
    """
    if own := recording.recorder or _search():
        own.page.is_finished, own.page.is_unfinished = bool(is_done), not is_done


@contextlib.contextmanager
def phase(name: str, timeout_s: float | None = None) -> Iterator[None]:
    """A block that is not a step, such as an evaluation. It is a hang if it outlasts `timeout_s`.

    Without that, the job's limits apply once nothing in it is seen to advance.
    """
    if not isinstance(name, str) or not name.isprintable() or not name:
        raise ValueError(f'name must be a line of text such as "evaluation", not {name!r}')
    if timeout_s is not None and not (isinstance(timeout_s, numbers.Real) and timeout_s > 0):
        raise ValueError(f"timeout_s must be a number of seconds above 0, or None, not {timeout_s!r}")
    own = recording.recorder or _search()
    with own.phase(name, float(timeout_s or math.inf)) if own else contextlib.nullcontext():
        yield
