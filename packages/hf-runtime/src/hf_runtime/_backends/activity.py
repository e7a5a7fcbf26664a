"""A file through which a job shows the embedded manager's watchdog what it is doing, without a message.

A step touches it, as does hf-spawn's heartbeat. A process that saves or restores locks a byte of it, which the kernel frees if it dies.
"""

import contextlib
import enum
import fcntl
import os
import time

_TOUCH_EVERY_S = 0.05
_PIDS = 1 << 22


class Task(enum.IntEnum):
    """Each has a range of bytes, with one for every process."""

    CHECKPOINT = 0
    SUSPEND = 1
    SNAPSHOT = 2


def path_beside(socket: str) -> str:
    return os.path.join(os.path.dirname(socket), "activity")


class Activity:
    """Never raises: the manager may be gone."""

    def __init__(self, socket: str) -> None:
        self._touched_at = 0.0
        try:
            self._descriptor = os.open(path_beside(socket), os.O_RDWR)
        except OSError:
            self._descriptor = -1

    def touch(self) -> None:
        if (now := time.monotonic()) - self._touched_at > _TOUCH_EVERY_S:
            self._touched_at = now
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)

    def mark(self, task: Task, is_running: bool) -> None:
        with contextlib.suppress(OSError, ValueError):
            os.utime(self._descriptor)
            action = fcntl.LOCK_EX | fcntl.LOCK_NB if is_running else fcntl.LOCK_UN
            fcntl.lockf(self._descriptor, action, 1, task * _PIDS + os.getpid())

    def touched_ns(self) -> int:
        return os.fstat(self._descriptor).st_mtime_ns

    def is_running(self, task: Task) -> bool:
        os.lseek(self._descriptor, task * _PIDS, os.SEEK_SET)
        try:
            os.lockf(self._descriptor, os.F_TEST, _PIDS)
        except (BlockingIOError, PermissionError):
            return True
        return False
