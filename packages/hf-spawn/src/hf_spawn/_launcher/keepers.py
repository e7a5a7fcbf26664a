"""Processes that a rank starts and that may outlive its attempt, such as a keeper of snapshots.

A process of the job becomes a keeper by connecting to the socket of the contract. When the job is over,
it is sent the launcher's exit status, which is 0 only if the work is done, and the launcher shows its messages
until it hangs up. If the launcher is killed, it is killed too.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable
from functools import partial

import psutil

from hf_spawn._os.loop import Loop

_LONGEST_WAIT_S = 3600.0  # as for any save
_MOST_AT_ONCE = 64  # so that a flood leaves time for the ranks


class Keepers:
    def __init__(self, loop: Loop) -> None:
        self.name = f"hf-spawn-{os.urandom(12).hex()}"
        self._loop = loop
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._listener.bind(f"\0{self.name}")  # without a file, which a kill would leave behind
        self._listener.listen(socket.SOMAXCONN)
        self._pids: dict[socket.socket, int] = {}
        self._has_lost_one = False  # and no other has come since
        loop.watch(self._listener.fileno(), partial(self._accept, _MOST_AT_ONCE))

    def _accept(self, most: int) -> None:
        """Any process of the machine can connect to such a socket."""
        with contextlib.suppress(OSError):
            for _ in range(most):
                connection, _ = self._listener.accept()
                pid, user, _ = struct.unpack(
                    "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                )
                if user == os.geteuid() and _is_descendant(pid):
                    self._drop_gone()
                    self._pids[connection], self._has_lost_one = pid, False
                else:
                    connection.close()

    def pids(self) -> set[int]:
        self._accept(socket.SOMAXCONN + 1)
        self._drop_gone()  # its id may be reused
        return set(self._pids.values())

    def _drop_gone(self) -> None:
        for connection in list(self._pids):
            with contextlib.suppress(BlockingIOError):
                if not connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                    self._drop(connection)
                    self._has_lost_one = True

    def finish(self, status: int, say: Callable[[str], None], cancelled: Callable[[], object]) -> None:
        loop = self._loop

        def on_readable(connection: socket.socket) -> None:
            with contextlib.suppress(OSError):
                if message := connection.recv(1 << 16):
                    say(message.decode(errors="replace"))
                    return
            loop.unwatch(connection.fileno())
            self._drop(connection)

        self.pids()
        loop.unwatch(self._listener.fileno())
        self._listener.close()
        keeper = f"the keeper of snapshots on host {socket.gethostname()}"
        if status and self._has_lost_one:
            say(f"{keeper} had gone before the job ended, so it cannot write the last snapshot to disk")
        for connection in self._pids:
            with contextlib.suppress(OSError):
                connection.send(str(status).encode())
            loop.watch(connection.fileno(), partial(on_readable, connection))
        if self._pids:
            loop.run_until(lambda: not self._pids or cancelled(), _LONGEST_WAIT_S)
        if status and self._pids:
            say(f"{keeper} is killed before it has finished, so the last snapshot may not be on disk")

    def _drop(self, connection: socket.socket) -> None:
        del self._pids[connection]
        connection.close()


def _is_descendant(pid: int) -> bool:
    """A parent that exits breaks the line, as when a keeper detaches. By then its child has a new one."""
    ancestor = pid
    while ancestor not in (0, os.getpid()):
        try:
            ancestor = psutil.Process(ancestor).ppid()
        except psutil.NoSuchProcess:
            ancestor = 0 if ancestor == pid else pid
        except psutil.AccessDenied:
            return False
    return ancestor != 0
