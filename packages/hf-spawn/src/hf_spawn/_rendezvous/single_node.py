"""A job on one node needs no rendezvous, only a fresh store for each attempt."""

import contextlib
import importlib
import json
import os
import signal
import socket
import uuid
from collections.abc import Callable
from functools import partial

from hf_spawn._errors import UsageError
from hf_spawn._forkserver.client import ForkServer
from hf_spawn._forkserver.server import StartHelper
from hf_spawn._os.loop import Loop
from hf_spawn._os.loopback import listen, loopback_address, store_on
from hf_spawn._os.prctl import die_with
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult
from hf_spawn._rendezvous.base import Json, Judge, NodeUnhealthy, RendezvousConfig, RendezvousResult, Standing
from hf_spawn._rendezvous.health import check_health


class SingleNode:
    def __init__(self, rendezvous: RendezvousConfig, ranks: int, has_torch: bool, loop: Loop) -> None:
        self._rendezvous = rendezvous
        self._loop = loop
        self._ranks = ranks
        self._has_torch = has_torch
        self._port = rendezvous.port or 0
        self._helper: tuple[int, socket.socket] | None = None
        self._host = rendezvous.host or rendezvous.local_addr or socket.getfqdn()  # torchrun's choice
        # --master-addr does not open the job, since scripts and operators set it for any number of nodes.
        offered = None if rendezvous.loopback_only else rendezvous.local_addr
        self.is_private = not offered or bool(loopback_address(offered))
        self._interface = (loopback_address(self._host) or "") if self.is_private else ""
        if self.is_private and not self._interface:
            self._host = self._interface = "127.0.0.1"
        # A port that is taken is refused before torch is imported.
        _listen(self._interface, self._port).close()

    def join(
        self, server: ForkServer, standing: Standing, cancelled: Callable[[], object]
    ) -> RendezvousResult | None:
        check_health(self._loop, server, self._rendezvous, standing, cancelled)
        if cancelled():
            return None
        # With the socket listening already, no rank meets a closed port and sleeps before it tries again.
        with _listen(self._interface, self._port) as listener:
            if self._has_torch:
                self._start_store(server, listener)
            port = listener.getsockname()[1]
        return RendezvousResult(
            0,
            1,
            0,
            self._ranks,
            standing.restarts,
            self._host,
            port,
            uuid.uuid4().hex,
            self._has_torch,
            kept=standing.shunned,
        )

    def _start_store(self, server: ForkServer, listener: socket.socket) -> None:
        """One helper forks each attempt's store, so that no restart waits for an import of torch."""
        if self._helper:
            line = self._helper[1]
            with contextlib.suppress(OSError):  # it has gone
                line.recv(1, socket.MSG_DONTWAIT)
                socket.send_fds(line, [b"s"], [listener.fileno()])
                return
            line.close()
        line, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(line, [b"s"], [listener.fileno()])
            request = StartHelper(_fork_stores, serves=True)
            self._helper = server.start(request, [theirs.fileno()], lambda status: None), line

    @property
    def helper_pid(self) -> int | None:
        """None until it has forked this attempt's store. Till then it holds the port, and must go with the attempt."""
        with contextlib.suppress(OSError):
            if self._helper and self._helper[1].recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK):
                return self._helper[0]
        return None

    def retire(self, error: NodeUnhealthy, cancelled: Callable[[], object]) -> None:
        pass

    def listen(self, on_event: Callable[[NodeEvent], None] | None) -> None:
        pass

    def announce(self, event: NodeEvent) -> None:
        pass

    def share(self, summary: Json) -> None:
        pass

    def summaries(self) -> dict[int, Json]:
        return {}

    def publish(self, view: Json) -> None:
        pass

    def view(self) -> Json | None:
        return None

    def decide(self, result: NodeResult, judge: Judge, cancelled: Callable[[], object]) -> Json:
        return dict(json.loads(json.dumps(judge([result]))))  # as it would come from another node

    def leave(self, job_is_over: bool) -> None:
        if self._helper:
            self._helper[1].close()
        self._helper = None


def _listen(interface: str, port: int) -> socket.socket:
    try:
        return listen(interface, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(
            f"Cannot listen on port {port}: {reason}. Drop --master-port to get a free one."
        ) from None


def _fork_stores(line_fd: int) -> None:
    importlib.import_module("torch.distributed")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    own_pid = os.getpid()
    with socket.socket(fileno=line_fd) as line, contextlib.suppress(ConnectionError):
        while fds := socket.recv_fds(line, 1, 1)[1]:
            if not os.fork():
                die_with(own_pid)
                line.close()
                _serve_store(fds[0])
            os.close(fds[0])
            line.send(b"f")


def _serve_store(listener_fd: int) -> None:
    from torch.distributed import TCPStore

    with socket.socket(fileno=listener_fd) as listener:
        interface, port = listener.getsockname()[:2]
        host = "127.0.0.1" if interface in ("::", "0.0.0.0") else interface
        _store = store_on(listener, partial(TCPStore, host, port, is_master=True, wait_for_workers=False))
    while True:
        signal.pause()
