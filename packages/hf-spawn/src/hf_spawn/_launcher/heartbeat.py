"""Tells whoever started the launcher that the job is alive, so that only we need to judge that."""

import contextlib
import os

from hf_spawn._protocol import contract

_UNSURE_S = 5.0  # it takes a few looks to learn why a step is late, and longer from another node


def is_awaited() -> bool:
    return bool(os.environ.get(contract.HEARTBEAT_FILE))


def beat(idle_s: float) -> None:
    """`idle_s` is the time since any rank took a step, or had a reason not to."""
    if idle_s < _UNSURE_S and is_awaited():
        with contextlib.suppress(OSError):
            os.utime(os.environ[contract.HEARTBEAT_FILE])
