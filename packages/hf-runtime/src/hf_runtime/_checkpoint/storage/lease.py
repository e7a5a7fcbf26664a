"""Keeps a second job from writing to a store that has no locks.

A writer keeps renewing a note of its own in `.lock/`, and holds the store if no other note there is alive. A note
is dead once it has been seen not to change for a while, so no two clocks are compared. A writer that was only
slow finds its note gone before it commits.
"""

import contextlib
import json
import os
import random
import socket
import time
import weakref
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple

import psutil

from hf_runtime._checkpoint.background import before_pools_close
from hf_runtime._checkpoint.storage.lock import TakenError, this_process
from hf_runtime._checkpoint.storage.notes import Heartbeat, Notes, if_possible
from hf_runtime._errors import CheckpointError

_FOLDER = ".lock"
_BEAT_S = 3.0
_SILENCE_S = 20.0
_POLL_S = 0.25

_held: "weakref.WeakValueDictionary[str, Lease]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_held.clear)
_first_seen: dict[str, tuple[bytes, float]] = {}
"""So that the wait for a dead writer's note begins with the restore, and is over by the first save."""


class _Writer(NamedTuple):
    who: str = "unknown"
    machine: str = ""
    pid: int = 0
    renewed_at: float = 0.0

    @classmethod
    def read(cls, note: bytes) -> "_Writer":
        with contextlib.suppress(ValueError, TypeError):
            return cls(*json.loads(note)[: len(cls._fields)])
        return cls()

    @property
    def has_ended_here(self) -> bool:
        try:
            return self.machine == _machine() and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:
            return not psutil.pid_exists(self.pid)


def _machine() -> str:
    """Equal for those who mean the same process by an id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/pid').st_ino}"


class Lease:
    """Held for as long as something refers to it."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self.name = notes, os.urandom(8).hex()
        us = (this_process(), _machine(), os.getpid())
        beat = Heartbeat(
            notes, f"{_FOLDER}/{self.name}", lambda: json.dumps([*us, time.time()]).encode(), _BEAT_S
        )
        # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
        self.release = Finalize(self, beat.stop, exitpriority=-101)
        before_pools_close(self.release)

    def is_alone(self) -> bool:
        return self._notes.names(_FOLDER) == [self.name]

    def confirm(self) -> None:
        if self.name not in self._notes.names(_FOLDER):
            raise CheckpointError(
                "its lock has gone: another job has taken the folder over, or that was deleted"
            )


def acquire(notes: Notes) -> Lease:
    while (lease := _held.get(notes.location)) is None or not lease.is_alone():
        if lease:  # two came at once, or one of them was taken for dead
            _held.pop(notes.location).release()
            time.sleep(random.SystemRandom().random())  # the script may have seeded both alike
        if writer := _watch(notes, _SILENCE_S, evicts=True):
            raise TakenError(writer)
        _held[notes.location] = lease = Lease(notes)
        if lease.name not in notes.names(_FOLDER):
            raise CheckpointError(
                "the store does not list a file that was just written, so it cannot be locked"
            )
    return lease


def other_writer(notes: Notes) -> str | None:
    """One that is seen to be at work. It does not wait to be sure that there is none."""
    return None if notes.location in _held else _watch(notes, 1.5 * _BEAT_S, evicts=False)


def clear_dead(notes: Notes) -> None:
    """Spares other nodes the wait for a writer that has died on this one."""
    for name, note in _listed(notes).items():
        if _Writer.read(note).has_ended_here:
            with if_possible():
                notes.delete(name)


def _listed(notes: Notes) -> dict[str, bytes]:
    names = (f"{_FOLDER}/{name}" for name in notes.names(_FOLDER))
    return {name: note for name in names if (note := notes.find(name)) is not None}


def _watch(notes: Notes, silence_s: float, *, evicts: bool) -> str | None:
    """Until a note changes, or all have been silent for so long."""
    first = _listed(notes)
    while True:
        asked_at, waits = time.monotonic(), False
        for name, note in (now := _listed(notes) if first else {}).items():
            if (writer := _Writer.read(note)).has_ended_here:
                continue
            if first.setdefault(name, note) != note:
                return writer.who
            if name not in _first_seen or _first_seen[name][0] != note:
                _first_seen[name] = note, time.monotonic()
            is_old = not evicts and time.time() - writer.renewed_at > _SILENCE_S  # good enough for a warning
            waits |= asked_at - _first_seen[name][1] < silence_s and not is_old
        if not waits:
            for name in now if evicts else ():
                notes.delete(name)
            return None
        time.sleep(_POLL_S)
