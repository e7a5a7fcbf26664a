"""A note in the checkpoint folder of how far the snapshots have come. If they are lost, it is all that tells."""

import contextlib
import json
import os
import threading
from pathlib import Path

from hf_runtime._checkpoint.storage.history import History, Point
from hf_runtime._files import NewerFormatError, read_document

_NAME = ".snapshot-step"
_VERSION = 1
_SIZE_BYTES = 512  # each write covers the last, so a kill never leaves the file empty


class StepNote:
    """Written by a thread, since a file system may hang and a snapshot needs none."""

    def __init__(self, directory: Path) -> None:
        self._path, self._changed = directory / _NAME, threading.Event()
        self._text: bytes | None = None

    def begin(self, job: str, step: int) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()  # never later, when it could get in the way of one who deletes the folder
        self.update(job, step)

    def update(self, job: str, step: int) -> None:
        is_first = self._text is None
        self._text = json.dumps({"version": _VERSION, "job": job, "step": step}).encode().ljust(_SIZE_BYTES)
        self._changed.set()
        if is_first:
            threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        while self._changed.wait():
            self._changed.clear()
            with contextlib.suppress(OSError), self._path.open("r+b") as file:
                file.write(self._text or b"")

    def remove(self) -> None:
        if self._text is not None:
            with contextlib.suppress(OSError):
                os.unlink(self._path)


def read(directory: Path) -> Point | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, NewerFormatError):
        note = read_document(directory / _NAME, _VERSION)
        return Point(History(str(note["job"]), {}), int(note["step"]))
    return None
