"""Keeps a second job from writing to a checkpoint folder.

It is a POSIX record lock. The kernel or the file server drops it however the process ends, and unlike
`flock` it is not inherited by data-loader workers, which can outlive a killed rank.
"""

import contextlib
import errno
import fcntl
import logging
import os
import socket
import time
import weakref
from pathlib import Path

from hf_runtime._errors import CheckpointError

_log = logging.getLogger("hf_runtime")
_NAME = ".lock"
_TAKEN = (errno.EACCES, errno.EAGAIN)
_PATIENCE_S = 2.0  # for a killed attempt to finish dying

# Closing any descriptor of the file would drop the lock, so a process opens it once.
_held: "weakref.WeakValueDictionary[Path, Lock]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_held.clear)


class TakenError(CheckpointError):
    def __init__(self, owner: str) -> None:
        super().__init__(
            f"another job ({owner}) is writing to this folder. End it, or give each job its own folder"
        )
        self.owner = owner


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


class Lock:
    """Held for as long as something refers to it."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, _release, path, descriptor, os.getpid())


def acquire(directory: Path) -> Lock:
    directory.mkdir(parents=True, exist_ok=True)
    path = directory.resolve() / _NAME
    deadline = time.monotonic() + _PATIENCE_S
    while (lock := _held.get(path)) is None or not _is_at(path, lock.descriptor):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        if _try_lock(descriptor, directory) and _is_at(path, descriptor):
            lock = _held[path] = Lock(path, descriptor)
            with contextlib.suppress(OSError):  # a full disk is reported by the save
                os.ftruncate(descriptor, 0)
                os.write(descriptor, this_process().encode())
            return lock
        owner = _owner(descriptor)
        os.close(descriptor)
        if time.monotonic() > deadline:
            raise TakenError(owner)
        time.sleep(0.05)
    return lock


def other_writer(directory: Path) -> str | None:
    """Who holds the folder, if another process does."""
    path = directory.resolve() / _NAME
    if path in _held:
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return _owner(file.fileno()) if error.errno in _TAKEN else None
    return None


def _try_lock(descriptor: int, directory: Path) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _TAKEN:
            return False
        _log.warning("Cannot lock %s (%s), so a second job there would not be refused.", directory, error)
    return True


def _owner(descriptor: int) -> str:
    return os.pread(descriptor, 200, 0).decode(errors="replace") or "unknown"


def _is_at(path: Path, descriptor: int) -> bool:
    """False once the file has been removed, by its last holder or with the whole folder."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _release(path: Path, descriptor: int, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            if _is_at(path, descriptor):
                path.unlink()
        os.close(descriptor)
