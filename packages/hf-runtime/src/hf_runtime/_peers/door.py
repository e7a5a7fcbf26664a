"""Accepts connections in such a way that silent or numerous ones hold up no other."""

import contextlib
import select
import socket
import time
from collections.abc import Callable, Iterator

_MOST_WAITING = 64


class Door:
    """A caller speaks first, with a greeting of a known size. Until then it costs one descriptor and no wait."""

    def __init__(
        self,
        listener: socket.socket,
        greeting_bytes: int,
        may_knock: Callable[[socket.socket], bool] = lambda _: True,
    ) -> None:
        listener.setblocking(False)
        self._listener, self._greeting_bytes, self._may_knock = listener, greeting_bytes, may_knock
        self._waiting: dict[socket.socket, bytes] = {}

    def arrivals(self, timeout_s: float) -> Iterator[tuple[socket.socket, bytes]]:
        """Those that have sent a whole greeting, each with it. Waits only while nothing happens."""
        poller = select.poll()
        for each in (self._listener, *self._waiting):
            poller.register(each, select.POLLIN)
        if not poller.poll(timeout_s * 1000):
            return
        self._accept()
        for connection, heard in list(self._waiting.items()):
            try:
                more = connection.recv(self._greeting_bytes - len(heard))
            except BlockingIOError:
                continue
            except OSError:
                more = b""
            self._waiting[connection] = heard + more
            if not more:
                self._turn_away(connection)
            elif len(heard + more) == self._greeting_bytes:
                connection.setblocking(True)
                yield connection, self._waiting.pop(connection)
        for connection in list(self._waiting)[:-_MOST_WAITING]:
            self._turn_away(connection)

    def _accept(self) -> None:
        for _ in range(_MOST_WAITING):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # no descriptor is left
                with contextlib.suppress(StopIteration):
                    self._turn_away(next(iter(self._waiting)))
                time.sleep(0.001)
                return
            if self._may_knock(connection):
                connection.setblocking(False)
                self._waiting[connection] = b""
            else:
                connection.close()

    def _turn_away(self, connection: socket.socket) -> None:
        del self._waiting[connection]
        connection.close()

    def close(self) -> None:
        for connection in (self._listener, *self._waiting):
            connection.close()
