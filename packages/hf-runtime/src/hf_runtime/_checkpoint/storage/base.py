"""A place that keeps checkpoints, as files with names such as `step-00000100/manifest.json`."""

import contextlib
import copy
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from hf_runtime._checkpoint.storage import lease
from hf_runtime._checkpoint.storage.pin import MarkedPin, Pin
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._errors import CheckpointError
from hf_runtime._peers import secrets

_T = TypeVar("_T")
_R = TypeVar("_R")
_REQUESTS_AT_ONCE = 10
MANIFEST_FILE = "manifest.json"
INDEX_FILE = ".metadata"
SCRATCH = ".incomplete-"
STEP = re.compile(r"step-([0-9]+)(?:\.([0-9]+))?")
OUR_FOLDER = re.compile(rf"step-[0-9]{{8,}}(\.[0-9]+)?|{re.escape(SCRATCH)}[0-9a-f]+")
_OUR_FILE = re.compile(r"(__[0-9]+_0\.distcp|rank-[0-9]+\.pickle|\.metadata|manifest\.json|rolled-back)")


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

    def looks_ours(self) -> bool:
        """For one whose manifest does not tell. Other programs name their folders `step-N` too."""
        return bool(OUR_FOLDER.fullmatch(self.name)) and _are_ours(self.files())

    def open_read(self, file: str) -> IO[bytes]:
        return self.storage.open_read(f"{self.name}/{file}")

    def open_write(self, file: str) -> AbstractContextManager[IO[bytes]]:
        return self.storage.open_write(f"{self.name}/{file}")

    def read(self, file: str) -> bytes:
        return with_retries(lambda: self.storage.get(f"{self.name}/{file}"))


class Storage(ABC):
    """Unless a subclass knows better, a checkpoint counts once its manifest, which is written last, is there."""

    folder: Path | None = None
    """Where it lies, if that is on a mounted file system."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._lock: Any = None

    def __str__(self) -> str:
        return self.location

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.location,)

    @abstractmethod
    def open_read(self, name: str) -> IO[bytes]:
        """It can seek. Raises `FileNotFoundError`."""

    @abstractmethod
    def open_write(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """The file appears, whole and durable, after the block. Ranks write theirs side by side."""

    @abstractmethod
    def names(self, prefix: str = "") -> list[str]:
        """What lies directly below `prefix`, if anything."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """With all that lies below it."""

    def get(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self.open_read(name) as stream:
            stream.seek(start)
            return stream.read(-1 if end is None else end - start)

    def size(self, name: str) -> int:
        with self.open_read(name) as stream:
            return stream.seek(0, io.SEEK_END)

    def put(self, name: str, data: bytes) -> None:
        """A small note. No reader sees a part of it."""
        with self.open_write(name) as stream:
            stream.write(data)

    def put_first(self, name: str, data: bytes) -> None:
        """Unless there is one already. It is alone in its folder."""
        if self.find(name) is None:
            self.put(name, data)

    def find(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self.get(name)
        return None

    @property
    def is_concurrent(self) -> bool:
        """Whether its answers are slow to come, and threads may ask it side by side."""
        return False

    def each(self, ask: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        if len(items := list(items)) < 2 or not self.is_concurrent:
            return list(map(ask, items))
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(ask, items))

    def check(self, *, will_write: bool) -> None:
        """Raises `CheckpointError` now for what would fail later, as far as that can be told."""
        self.names()

    def without_retries(self) -> AbstractContextManager[None]:
        """For this thread's requests, where it can do without the answer."""
        return contextlib.nullcontext()

    def pin(self) -> Pin:
        return MarkedPin(self)

    def resolved(self) -> "Storage":
        """Another, without the lock, under the one location that all of its spellings share."""
        return copy.copy(self)

    # One rank makes the rest of the calls for all.

    def entries(self) -> list[Entry]:
        """The committed checkpoints, newest first."""
        found = map(STEP.fullmatch, with_retries(self._committed))
        return sorted(Entry(int(each[1]), int(each[2] or 0), each[0], self) for each in found if each)[::-1]

    def _committed(self) -> list[str]:
        return [name for name, files in self._steps().items() if MANIFEST_FILE in files]

    def _steps(self) -> dict[str, list[str]]:
        """The files in each step's folder."""
        names = list(filter(STEP.fullmatch, self.names()))
        return dict(zip(names, self.each(self.names, names), strict=True))

    def begin(self, step: int) -> Entry:
        """An empty one to write into, which `entries` does not list yet."""
        return self._next_entry(step, [name for name, files in self._steps().items() if files])

    def aside(self, step: int) -> Entry:
        """Likewise, but it is never listed."""
        return Entry(step, 0, SCRATCH + os.urandom(6).hex(), self)

    def confirm(self, written: Entry, files: Collection[str]) -> None:
        """Raises `CheckpointError` unless the manifest may be written."""
        if not written.name.startswith(SCRATCH):
            self._lock.confirm()
        if missing := sorted(set(files) - set(written.files())):
            raise CheckpointError(
                f"{missing[0]} was written, but is not there. Give all ranks the same store"
            )

    def commit(self, written: Entry) -> Entry:
        return written

    def abandon(self, written: Entry) -> None:
        """The next save clears it away. Now the store may be down, or the name another job's."""
        return

    def remove(self, entry: Entry) -> None:
        """Hidden first: a kill in the middle must not leave half a checkpoint in view."""
        for name in (f"{entry.name}/{MANIFEST_FILE}", f"{entry.name}/{INDEX_FILE}", entry.name):
            self.delete(name)

    def _next_entry(self, step: int, taken: Iterable[str]) -> Entry:
        found = filter(None, map(STEP.fullmatch, taken))
        revision = max((int(each[2] or 0) + 1 for each in found if int(each[1]) == step), default=0)
        return Entry(step, revision, f"step-{step:08d}" + (f".{revision}" if revision else ""), self)

    def clear_leftovers(self) -> None:
        """Of saves that were killed. Call it with the lock."""
        unfinished = [
            name for name, files in self._steps().items() if MANIFEST_FILE not in files and _are_ours(files)
        ]
        for name in (*unfinished, *(each for each in self.names() if each.startswith(SCRATCH))):
            if OUR_FOLDER.fullmatch(name):
                self.delete(f"{name}/{INDEX_FILE}")
                self.delete(name)
        self.delete(secrets.IN_BUCKET)  # a rank that is making a link just now tries again

    def lock(self) -> None:
        """Keeps other jobs from writing for as long as this object lives. Raises `CheckpointError` if one does."""
        self._lock = lease.acquire(self.resolved())

    def unlock(self) -> None:
        self._lock = None

    def other_writer(self) -> str | None:
        return lease.other_writer(self)

    def clear_dead_lock(self) -> None:
        """Of a job that has ended on this node. Any node may call it."""
        lease.clear_dead(self)


def _are_ours(files: list[str]) -> bool:
    """torch's own checkpoints have an index too, but ours get theirs only after the ranks' files."""
    has_more = MANIFEST_FILE in files or any(name.endswith(".pickle") for name in files)
    return all(map(_OUR_FILE.fullmatch, files)) and (has_more or INDEX_FILE not in files)
