"""A folder on a file system that all nodes share.

A checkpoint is written under a hidden name and renamed when whole, so a visible one was whole once.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from hf_runtime._checkpoint.storage import lock
from hf_runtime._checkpoint.storage.base import SCRATCH, Entry, Storage
from hf_runtime._checkpoint.storage.pin import OpenPin, Pin
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._errors import CheckpointError
from hf_runtime._files import sync


class PosixStorage(Storage):
    folder: Path

    def __init__(self, location: str) -> None:
        self.folder = Path(location.removeprefix("file://")).expanduser().absolute()
        super().__init__(str(self.folder))

    def open_read(self, name: str) -> IO[bytes]:
        return (self.folder / name).open("rb")

    @contextlib.contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        if not (path := self.folder / name).parent.is_dir():
            raise CheckpointError(f"{self.folder} is not shared by all nodes. Choose a shared file system")
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not name.startswith(SCRATCH):
            sync(path.parent)

    def names(self, prefix: str = "") -> list[str]:
        try:
            return os.listdir(self.folder / prefix)
        except FileNotFoundError:
            return []

    def delete(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    def put(self, name: str, data: bytes) -> None:
        (path := self.folder / name).parent.mkdir(0o700, exist_ok=True)
        (draft := path.with_name(f"{path.name}.part")).write_bytes(data)
        draft.rename(path)

    def put_first(self, name: str, data: bytes) -> None:
        path = self.folder / name
        (draft := path.parent.with_name(f"{os.urandom(6).hex()}.part")).mkdir()
        (draft / path.name).write_bytes(data)
        with contextlib.suppress(OSError):  # only the first rename succeeds
            draft.rename(path.parent)

    def check(self, *, will_write: bool) -> None:
        """The folder may be mounted or made later."""

    def pin(self) -> Pin:
        return OpenPin(self.folder)

    def _committed(self) -> list[str]:
        return self.names()

    def aside(self, step: int) -> Entry:
        (self.folder / (entry := super().aside(step)).name).mkdir(parents=True)
        return entry

    begin = aside

    def confirm(self, written: Entry, files: Collection[str]) -> None:
        """The lock cannot be lost, and a rank that does not share the folder could not write."""

    def abandon(self, written: Entry) -> None:
        self.delete(written.name)

    def commit(self, written: Entry) -> Entry:
        sync(scratch := self.folder / written.name)
        scratch.rename(self.folder / (entry := self._next_entry(written.step, with_retries(self.names))).name)
        sync(self.folder)
        sync(self.folder.parent)  # the folder itself may be new
        return entry

    def remove(self, entry: Entry) -> None:
        self.delete((self.folder / entry.name).rename(self.folder / super().aside(entry.step).name).name)

    def clear_leftovers(self) -> None:
        for name in self.names():
            if name.startswith(SCRATCH):
                self.delete(name)

    def lock(self) -> None:
        self._lock = lock.acquire(self.folder)

    def other_writer(self) -> str | None:
        return lock.other_writer(self.folder)

    def clear_dead_lock(self) -> None:
        """The kernel has."""

    def resolved(self) -> Storage:
        return PosixStorage(str(self.folder.resolve()))
