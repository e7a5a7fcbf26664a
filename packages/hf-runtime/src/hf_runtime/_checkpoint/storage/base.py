"""A place that keeps checkpoints, as files with names such as `step-00000100/manifest.json`."""

import copy
import os
import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from hf_runtime._checkpoint.storage import lock
from hf_runtime._checkpoint.storage.retry import with_retries

MANIFEST_FILE = "manifest.json"
SCRATCH = ".incomplete-"


@dataclass(frozen=True, order=True)
class Entry:
    """One checkpoint's files."""

    step: int
    revision: int
    """Saving a step again adds a revision, because a folder cannot be replaced atomically."""
    name: str
    storage: "Storage" = field(compare=False)

    def __str__(self) -> str:
        return f"{self.storage.location}/{self.name}"

    def files(self) -> list[str]:
        return with_retries(lambda: self.storage.names(self.name))

    def open_read(self, file: str) -> IO[bytes]:
        return self.storage.open_read(f"{self.name}/{file}")

    def open_write(self, file: str) -> AbstractContextManager[IO[bytes]]:
        return self.storage.open_write(f"{self.name}/{file}")

    def read(self, file: str) -> bytes:
        def read() -> bytes:
            with self.open_read(file) as stream:
                return stream.read()

        return with_retries(read)


class Storage(ABC):
    """Unless a subclass knows better, a checkpoint counts once its manifest, which is written last, is there."""

    def __init__(self, location: str, folder: Path) -> None:
        """A subclass takes only `location`. All nodes share `folder`, for the lock and for small notes."""
        self.location, self.folder = location, folder
        self._lock: lock.Lock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    @abstractmethod
    def open_read(self, name: str) -> IO[bytes]:
        """It can seek. Raises `FileNotFoundError`."""

    @abstractmethod
    def open_write(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The file is durable after the block. Ranks write theirs side by side."""

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """What lies directly below `prefix`, if anything."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """With all that lies below it."""

    # One rank makes the rest of the calls for all.

    def entries(self) -> list[Entry]:
        """The committed checkpoints, newest first."""
        found = map(re.compile(r"step-([0-9]+)(?:\.([0-9]+))?").fullmatch, with_retries(self.names))
        listed = (Entry(int(each[1]), int(each[2] or 0), each[0], self) for each in found if each)
        return sorted(filter(self._is_committed, listed), reverse=True)

    def _is_committed(self, entry: Entry) -> bool:
        return MANIFEST_FILE in entry.files()

    def begin(self, step: int) -> Entry:
        """An empty one to write into, which `entries` does not list yet."""
        self.delete((entry := self._next_entry(step)).name)
        return entry

    def aside(self, step: int) -> Entry:
        """Likewise, but it is never listed."""
        return Entry(step, 0, SCRATCH + os.urandom(6).hex(), self)

    def commit(self, written: Entry) -> Entry:
        return written

    def remove(self, entry: Entry) -> None:
        """Hidden first: a kill in the middle must not leave half a checkpoint in view."""
        self.delete(f"{entry.name}/{MANIFEST_FILE}")
        self.delete(entry.name)

    def _next_entry(self, step: int) -> Entry:
        revision = max((entry.revision + 1 for entry in self.entries() if entry.step == step), default=0)
        return Entry(step, revision, f"step-{step:08d}" + (f".{revision}" if revision else ""), self)

    def clear_leftovers(self) -> None:
        """Of saves that were killed. Call it with the lock."""
        committed = {entry.name for entry in self.entries()}
        for name in set(self.names()) - committed:
            if re.fullmatch(rf"{SCRATCH}.*|step-[0-9]+(\.[0-9]+)?", name):
                self.delete(name)

    def lock(self) -> None:
        """Keeps other jobs from writing for as long as this object lives. Raises `CheckpointError` if one does."""
        self._lock = lock.acquire(self.folder)

    def unlock(self) -> None:
        self._lock = None

    def other_writer(self) -> str | None:
        return lock.other_writer(self.folder)

    def resolved(self) -> "Storage":
        """Another, without the lock, under the one location that all of its spellings share."""
        return copy.copy(self)
