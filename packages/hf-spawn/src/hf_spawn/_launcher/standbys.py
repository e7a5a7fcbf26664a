"""The launcher's handle on the processes that are kept ready for the next attempt."""

import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from hf_spawn._forkserver.client import ForkServer
from hf_spawn._forkserver.server import StartRank
from hf_spawn._os.memfd import memfd_create
from hf_spawn._os.process_tree import descendants
from hf_spawn._protocol import progress_page
from hf_spawn._protocol.channel import read_from
from hf_spawn._rank.imports.guard import ATTEMPT_VARIABLES


class StandbyProcess:
    """It has its page from the start, since our patches of torch must be in place before any library's import."""

    def __init__(self, server: ForkServer, request: StartRank, record_fd: int) -> None:
        """`request` started the rank that writes the record."""
        self._server, self._variables = server, _lasting(request.environment)
        self._on_exit: Callable[[int], None] | None = None
        self._has_exited = self._has_failed = False
        self.page = progress_page.create()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._streams = [memfd_create("hf-spawn-output") for _ in range(2)]
        request = replace(request, environment=self._variables, is_standby=True)
        with theirs:
            self.pid = server.start(
                request, [*self._streams, theirs.fileno(), record_fd, self.page[0]], self._exited
            )

    def last_words(self) -> str:
        """If it has failed."""
        lines = read_from(self._streams[1], 0).decode(errors="replace").splitlines()
        return lines[-1] if lines and self._has_failed else ""

    def pids(self) -> list[int]:
        return [] if self._has_exited else [self.pid, *(each.pid for each in descendants(self.pid))]

    def suits(self, server: ForkServer, variables: Mapping[str, str]) -> bool:
        return server is self._server and not self._has_exited and _lasting(variables) == self._variables

    def begin(self, variables: Mapping[str, str], fds: Sequence[int], on_exit: Callable[[int], None]) -> bool:
        """Make it a rank. False if it has gone."""
        try:
            socket.send_fds(self._socket, [json.dumps(variables).encode()], fds)
        except OSError:
            return False
        self._close()
        self._on_exit = on_exit
        return True

    def drop(self) -> None:
        if not self._server.lost:
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._close()

    def _close(self) -> None:
        self._socket.close()
        for fd in self._streams:
            os.close(fd)

    def _exited(self, status: int) -> None:
        self._has_exited, self._has_failed = True, status == 1
        if self._on_exit:
            self._on_exit(status)


def _lasting(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in ATTEMPT_VARIABLES}
