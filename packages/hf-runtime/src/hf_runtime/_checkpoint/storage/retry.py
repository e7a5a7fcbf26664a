"""Reads and writes that outlast a network file system's passing errors."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from hf_runtime._errors import CheckpointError

_T = TypeVar("_T")
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN)
_PAUSES_S = (0.1, 0.5, 1.5, 4.0)


def with_retries(attempt: Callable[[], _T]) -> _T:
    pauses_s = iter(_PAUSES_S)
    while True:
        try:
            return attempt()
        except Exception as error:
            cause = system_error(error)
            if cause is None or cause.errno not in _PASSING:
                raise
            if (pause_s := next(pauses_s, None)) is None:
                raise CheckpointError(
                    f"it failed {len(_PAUSES_S) + 1} times with {cause}. That need not be damage, "
                    "so nothing was skipped. Check the file system and start again"
                ) from error
            time.sleep(pause_s)


def system_error(error: BaseException | None) -> OSError | None:
    """torch hides a full disk or a failed read behind a complaint of its own."""
    while isinstance(error, RuntimeError | SystemError) and not isinstance(error, CheckpointError):
        error = error.__context__
    return error if isinstance(error, OSError) else None
