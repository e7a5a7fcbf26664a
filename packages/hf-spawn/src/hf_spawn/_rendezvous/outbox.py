"""Sending between the launcher and its store process, so that neither ever waits for the other."""

import contextlib
import os
import threading
from multiprocessing.connection import Connection

from hf_spawn._rendezvous.stages import Reply, Request

_LATEST_WINS = ("share", "publish", "summaries", "view")  # one that is still queued is replaced


class Outbox:
    """Messages are (kind, value), and go out in order."""

    def __init__(self, connection: Connection) -> None:
        self._queue: dict[object, tuple[str, object]] = {}
        self._closed = False
        self._changed = threading.Condition()
        own = Connection(os.dup(connection.fileno()))
        threading.Thread(target=self._drain, args=(own,), name="outbox", daemon=True).start()

    def send(self, kind: Request | Reply, value: object) -> None:
        with self._changed:
            self._queue[kind if kind in _LATEST_WINS else object()] = (kind, value)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _drain(self, connection: Connection) -> None:
        with connection, contextlib.suppress(OSError):  # whoever reads this pipe sees its end too
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._queue or self._closed)
                    if self._closed:
                        return
                    message = self._queue.pop(next(iter(self._queue)))
                connection.send(message)
