"""A note in the checkpoint folder of how far the snapshots have come. If they are lost, it is all that tells."""

import contextlib
import json
import threading
import time

from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.history import History, Point
from hf_runtime._checkpoint.storage.notes import if_possible
from hf_runtime._files import NewerFormatError, parse_document

_NAME = ".snapshot-step"
_VERSION = 1
_BETWEEN_REQUESTS_S = 2.0  # stores limit how often one name is written
_SIZE_BYTES = 512  # each write covers the last, so a kill never leaves the file empty


class StepNote:
    """Written by a thread, since a store may hang and a snapshot needs none."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._changed, self._writing = storage, threading.Event(), threading.Lock()
        self._text: bytes | None = None

    def begin(self, job: str, step: int) -> None:
        if folder := self._storage.folder:
            with contextlib.suppress(OSError):
                (
                    folder / _NAME
                ).touch()  # never later, when it could get in the way of one who deletes the folder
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
            with self._writing, if_possible():
                if folder := self._storage.folder:
                    with (folder / _NAME).open("r+b") as file:
                        file.write(self._text or b"")
                else:
                    self._storage.put(_NAME, self._text or b"")
            time.sleep(0 if self._storage.folder else _BETWEEN_REQUESTS_S)

    def remove(self) -> None:
        """For good."""
        if self._text is not None:
            self._writing.acquire(timeout=5)
            with if_possible(), self._storage.without_retries():  # the launcher waits for this
                self._storage.delete(_NAME)


def read(storage: Storage) -> Point | None:
    with if_possible(), contextlib.suppress(ValueError, TypeError, KeyError, NewerFormatError):
        note = parse_document(storage.get(_NAME), _NAME, _VERSION)
        return Point(History(str(note["job"]), {}), int(note["step"]))
    return None
