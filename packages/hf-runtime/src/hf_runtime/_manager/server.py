"""The manager's socket. One thread serves every client, and none can hold up another."""

import contextlib
import os
import resource
import selectors
import socket
import struct
import time
from dataclasses import dataclass, field
from typing import Any

from hf_runtime._hai import wire

_BACKLOG = 4096
_CLIENT_TIMEOUT_S = 30.0
_OWN_DESCRIPTORS = 128  # kept for the state file, and the next attempt's pipes


@dataclass
class _Client:
    deadline: float
    received: bytearray = field(default_factory=bytearray)


class Server:
    def __init__(self, path: str, wake_descriptor: int) -> None:
        """`receive` also returns when `wake_descriptor` is readable."""
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.bind(path)
        os.chmod(path, 0o600)
        self._socket.listen(_BACKLOG)
        self._socket.setblocking(False)
        self._clients: dict[socket.socket, _Client] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(wake_descriptor, selectors.EVENT_READ)

    def receive(self, timeout_s: float) -> list[tuple[socket.socket, dict[Any, Any]]]:
        """Whole requests. The caller owes each a `reply`."""
        requests = []
        ready = [key.fileobj for key, _ in self._selector.select(timeout_s)]
        for each in ready:
            if (
                isinstance(each, socket.socket)
                and each in self._clients
                and (request := self._read(each)) is not None
            ):
                requests.append((each, request))
        if self._socket in ready:
            self._accept(len(requests))
        now = time.monotonic()
        for connection in [each for each, client in self._clients.items() if client.deadline < now]:
            self._refuse(connection, "the request did not arrive in time")
        return requests

    @staticmethod
    def reply(connection: socket.socket, success: bool, message: str) -> None:
        with connection, contextlib.suppress(OSError):
            connection.send(wire.encode_reply(success, message))  # short, so an empty buffer takes it whole

    def close(self) -> None:
        for connection in (self._socket, *self._clients):
            connection.close()
        self._selector.close()

    def _accept(self, unanswered: int) -> None:
        """Where descriptors run short the oldest client goes, but only after it has had its turn to be read."""
        room = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _OWN_DESCRIPTORS - unanswered, 1)
        for _ in range(min(_BACKLOG, room)):
            try:
                connection, _ = self._socket.accept()
            except BlockingIOError:
                return
            except OSError:  # out of descriptors: the rest wait in the backlog
                time.sleep(0.01)
                return
            connection.setblocking(False)
            _, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid != os.geteuid():
                self.reply(connection, False, "this job belongs to another user")
                continue
            if len(self._clients) >= room:
                self._refuse(next(iter(self._clients)), "the request did not arrive in time")
            self._clients[connection] = _Client(time.monotonic() + _CLIENT_TIMEOUT_S)
            self._selector.register(connection, selectors.EVENT_READ)

    def _read(self, connection: socket.socket) -> dict[Any, Any] | None:
        received = self._clients[connection].received
        try:
            chunk = connection.recv(1 << 18)
            if not chunk:
                raise wire.WireError("it is shorter than its header says")
            received += chunk
            request = wire.take_request(received)
        except BlockingIOError:
            return None
        except (OSError, wire.WireError) as error:
            self._refuse(connection, f"bad request: {error}")
            return None
        if request is not None:
            self._forget(connection)
        return request

    def _refuse(self, connection: socket.socket, message: str) -> None:
        self._forget(connection)
        self.reply(connection, False, message)

    def _forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._clients[connection]
