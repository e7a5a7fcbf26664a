"""Processes that a rank starts and that may outlive its attempt, such as hf-runtime's keeper of snapshots.

A process becomes a keeper by connecting to the socket that `VARIABLE` names. When the job is over, it is sent
the launcher's exit status, and the launcher shows its messages until it hangs up. If the launcher is killed,
it is killed too.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from functools import partial

from hf_spawn._os.loop import Loop

VARIABLE = "HF_SPAWN_KEEPER_SOCKET"
_LONGEST_WAIT_S = 3600.0  # as for any save


class Keepers:
    def __init__(self) -> None:
        self.name = f"hf-spawn-{os.urandom(12).hex()}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.name}")  # without a file, which a kill would leave behind
        self._listener.listen()
        self._pids: dict[socket.socket, int] = {}

    def pids(self) -> set[int]:
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                pid, user, _ = struct.unpack(
                    "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                )
                if user == os.geteuid():
                    self._pids[connection] = pid
                else:
                    connection.close()
        for connection in list(self._pids):
            with contextlib.suppress(BlockingIOError):
                if not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):  # its id may be reused
                    self._drop(connection)
        return set(self._pids.values())

    def finish(
        self, status: int, loop: Loop, say: Callable[[str], None], cancelled: Callable[[], object]
    ) -> None:
        def on_readable(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                if message := connection.recv(1 << 16):
                    say(message.decode(errors="replace"))
                    return
            loop.unwatch(connection.fileno())
            self._drop(connection)

        self.pids()
        self._listener.close()
        for connection in self._pids:
            with contextlib.suppress(OSError):
                connection.send(str(status).encode())
            loop.watch(connection.fileno(), partial(on_readable, connection))
        if self._pids:
            loop.run_until(lambda: not self._pids or cancelled(), _LONGEST_WAIT_S)

    def _drop(self, connection: socket.socket) -> None:
        del self._pids[connection]
        connection.close()
