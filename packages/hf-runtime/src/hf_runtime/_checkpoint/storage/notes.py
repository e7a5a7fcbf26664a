"""Small files through which processes that share only a store tell each other things."""

import contextlib
import threading
from collections.abc import Callable
from typing import Protocol

from hf_runtime._errors import CheckpointError


class Notes(Protocol):
    """A part of `Storage`."""

    location: str

    def put(self, name: str, data: bytes) -> None: ...

    def put_first(self, name: str, data: bytes) -> None: ...

    def find(self, name: str) -> bytes | None: ...

    def names(self, prefix: str = "") -> list[str]: ...

    def delete(self, name: str) -> None: ...


def if_possible() -> contextlib.suppress:
    return contextlib.suppress(OSError, CheckpointError)


class Heartbeat(threading.Thread):
    """Writes a note at once, renews it in a thread, and takes it away at the end."""

    def __init__(self, notes: Notes, name: str, text: Callable[[], bytes], period_s: float) -> None:
        super().__init__(name="hf-runtime-heartbeat", daemon=True)
        self._notes, self._note, self._text, self._period_s = notes, name, text, period_s
        self._stopping = threading.Event()
        notes.put(name, text())
        self.start()

    def run(self) -> None:
        while not self._stopping.wait(self._period_s):
            with if_possible():
                if self._notes.find(self._note) is None:  # another has taken us for dead
                    return
                self._notes.put(self._note, self._text())
        with if_possible():
            self._notes.delete(self._note)

    def stop(self) -> None:
        """The garbage collector may call this, on any thread."""
        self._stopping.set()
        if threading.current_thread() is not self:
            self.join(5)
