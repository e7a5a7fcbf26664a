"""Holds off Python's cycle collector while a state is taken apart.

The thousands of short-lived tuples would soon set off a full collection, which takes far longer than a snapshot.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():  # the script manages it itself
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _go_on()


def _go_on() -> None:
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


os.register_at_fork(after_in_child=_go_on)  # a loader may start its workers when asked for its state
