"""A folder on a file system that all nodes share.

A checkpoint is written under a hidden name and renamed when whole, so a visible one was whole once.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hf_runtime._checkpoint.storage.base import SCRATCH, Entry, Storage
from hf_runtime._errors import CheckpointError
from hf_runtime._files import sync


class PosixStorage(Storage):
    def __init__(self, location: str) -> None:
        folder = Path(location).expanduser().absolute()
        super().__init__(str(folder), folder)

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

    def _is_committed(self, entry: Entry) -> bool:
        return True

    def aside(self, step: int) -> Entry:
        (self.folder / (entry := super().aside(step)).name).mkdir(parents=True)
        return entry

    begin = aside

    def commit(self, written: Entry) -> Entry:
        sync(scratch := self.folder / written.name)
        scratch.rename(self.folder / (entry := self._next_entry(written.step)).name)
        sync(self.folder)
        sync(self.folder.parent)  # the folder itself may be new
        return entry

    def remove(self, entry: Entry) -> None:
        self.delete((self.folder / entry.name).rename(self.folder / super().aside(entry.step).name).name)

    def resolved(self) -> Storage:
        return PosixStorage(str(self.folder.resolve()))
