"""Tells whether the checkpoints' folder has been deleted, even if there is a new one of the same name."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Protocol

from hf_runtime._checkpoint.storage.notes import Notes, if_possible

_MARK = ".created/id"


class Pin(Protocol):
    def renew(self, *, is_writing: bool) -> None:
        """The job has gone on after any deletion so far. It waits for no server."""

    def is_deleted(self) -> bool:
        """A store that fails has deleted nothing."""


class OpenPin:
    """An open folder keeps its inode number."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def renew(self, *, is_writing: bool) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(self._folder, os.O_PATH)

    def is_deleted(self) -> bool:
        try:
            return self._descriptor is not None and not os.path.samestat(
                os.fstat(self._descriptor), self._folder.stat()
            )
        except FileNotFoundError:
            return True
        except OSError:
            return False


class MarkedPin:
    """Where there are no folders, a file with a random text stands for one."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._mark: bytes | None = None
        self._renewal: threading.Thread | None = None

    def renew(self, *, is_writing: bool) -> None:
        def read(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            with if_possible():
                if (mark := self._notes.find(_MARK)) is None and is_writing:
                    self._notes.put_first(_MARK, os.urandom(8).hex().encode())
                    mark = self._notes.find(_MARK)
                self._mark = mark or self._mark

        self._renewal = threading.Thread(target=read, args=[self._renewal], daemon=True)
        self._renewal.start()

    def is_deleted(self) -> bool:
        if self._renewal:
            self._renewal.join()
        with if_possible():
            return self._mark is not None and self._notes.find(_MARK) != self._mark
        return False
