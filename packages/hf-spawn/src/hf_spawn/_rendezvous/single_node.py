"""A job on one node needs no rendezvous, only a fresh store for each attempt."""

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
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult
from hf_spawn._rendezvous.base import Json, Judge, NodeUnhealthy, RendezvousConfig, RendezvousResult, Standing
from hf_spawn._rendezvous.health import check_health


class SingleNode:
    helper_pid = None

    def __init__(self, rendezvous: RendezvousConfig, ranks: int, has_torch: bool, loop: Loop) -> None:
        self._rendezvous = rendezvous
        self._loop = loop
        self._ranks = ranks
        self._has_torch = has_torch
        self._port = rendezvous.port or 0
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
                server.start(StartHelper(_serve_store, serves=True), [listener.fileno()], lambda status: None)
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
        pass


def _listen(interface: str, port: int) -> socket.socket:
    try:
        return listen(interface, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(
            f"Cannot listen on port {port}: {reason}. Drop --master-port to get a free one."
        ) from None


def _serve_store(listener_fd: int) -> None:
    from torch.distributed import TCPStore

    with socket.socket(fileno=listener_fd) as listener:
        interface, port = listener.getsockname()[:2]
        host = "127.0.0.1" if interface in ("::", "0.0.0.0") else interface
        _store = store_on(listener, partial(TCPStore, host, port, is_master=True, wait_for_workers=False))
    while True:
        signal.pause()
