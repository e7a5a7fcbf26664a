"""A job on one node needs no rendezvous, only a fresh store for each attempt."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import uuid
from collections.abc import Callable

from hf_spawn._errors import UsageError
from hf_spawn._forkserver.client import ForkServer
from hf_spawn._forkserver.server import StartHelper
from hf_spawn._os.loop import Loop
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult
from hf_spawn._rendezvous.base import Json, Judge, RendezvousConfig, RendezvousResult
from hf_spawn._rendezvous.health import check_health


class SingleNode:
    helper_pid = None

    def __init__(self, rendezvous: RendezvousConfig, ranks: int, has_torch: bool, loop: Loop) -> None:
        self._rendezvous = rendezvous
        self._loop = loop
        self._ranks = ranks
        self._has_torch = has_torch
        self._port = rendezvous.port or 0
        self._host = rendezvous.host or rendezvous.local_addr or _own_name()
        self._interface = ""
        if rendezvous.loopback_only:
            self._host, self._interface = _on_loopback(self._host)
        _listen(
            self._interface, self._port
        ).close()  # a port that is taken is refused before torch is imported

    def join(
        self, server: ForkServer, restarts: int, cancelled: Callable[[], object]
    ) -> RendezvousResult | None:
        check_health(self._loop, server, self._rendezvous, cancelled)
        if cancelled():
            return None
        # With the socket listening already, no rank meets a closed port and sleeps before it tries again.
        with _listen(self._interface, self._port) as listener:
            if self._has_torch:
                server.start(StartHelper(_serve_store), [listener.fileno()], lambda status: None)
            port = listener.getsockname()[1]
        return RendezvousResult(
            0, 1, 0, self._ranks, restarts, self._host, port, uuid.uuid4().hex, self._has_torch
        )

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
        pass


def _own_name() -> str:
    """torchrun's choice, unless it does not resolve."""
    name = socket.getfqdn()
    try:
        socket.getaddrinfo(name, None)
    except OSError:
        return "127.0.0.1"
    return name


def _on_loopback(name: str) -> tuple[str, str]:
    """A name and its address. The name is kept if it stands for loopback alone."""
    with contextlib.suppress(OSError, UnicodeError):
        addresses = [str(found[4][0]) for found in sorted(socket.getaddrinfo(name, None))]
        if all(ipaddress.ip_address(address).is_loopback for address in addresses):
            return name, addresses[0]
    return "127.0.0.1", "127.0.0.1"


def _listen(interface: str, port: int) -> socket.socket:
    both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in interface else socket.AF_INET
    try:
        return socket.create_server(
            (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(
            f"Cannot listen on port {port}: {reason}. Drop --master-port to get a free one."
        ) from None


def _serve_store(listener_fd: int) -> None:
    from torch.distributed import TCPStore

    with socket.socket(fileno=os.dup(listener_fd)) as listener:
        interface, port = listener.getsockname()[:2]

    def open_store(use_libuv: bool) -> TCPStore:
        return TCPStore(
            "127.0.0.1" if interface in ("::", "0.0.0.0") else interface,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener_fd,
            use_libuv=use_libuv,
        )

    try:
        _store = open_store(use_libuv=True)
    except (RuntimeError, ValueError):  # an older torch's libuv server cannot take over a socket
        _store = open_store(use_libuv=False)
    while True:
        signal.pause()
