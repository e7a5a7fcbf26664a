"""The launcher's side of a job on several nodes. The store process talks to torch's store for it."""

import json
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from hf_spawn._forkserver.client import ForkServer
from hf_spawn._forkserver.server import StartHelper
from hf_spawn._os.loop import Loop
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult, RankExit
from hf_spawn._rendezvous.base import (
    Json,
    Judge,
    NodeUnhealthy,
    RendezvousConfig,
    RendezvousFailed,
    RendezvousResult,
    Standing,
)
from hf_spawn._rendezvous.health import check_health
from hf_spawn._rendezvous.outbox import Outbox
from hf_spawn._rendezvous.stages import Reply, Request, Stage, next_state
from hf_spawn._rendezvous.store_process import serve

_LEAVE_WAIT_S = 10.0


class MultiNode:
    def __init__(
        self,
        loop: Loop,
        rendezvous: RendezvousConfig,
        ranks: int,
        say: Callable[[str], None],
    ) -> None:
        self._say = say
        self.helper_pid: int | None = None
        self._loop = loop
        self._rendezvous = rendezvous
        self._ranks = ranks
        self._connection: Connection | None = None
        self._reply: RendezvousResult | Exception | None = None
        self._outbox: Outbox | None = None
        self._stage = Stage.JOINING
        self._received: dict[Reply, Any] = {}  # the latest value of each kind in this round
        self._on_event: Callable[[NodeEvent], None] | None = None
        self._early_events: list[NodeEvent] = []

    def join(
        self, server: ForkServer, standing: Standing, cancelled: Callable[[], object]
    ) -> RendezvousResult | None:
        if self._connection is None:
            self._connection, theirs = Pipe()
            with theirs:
                request = StartHelper(partial(serve, self._rendezvous, self._ranks), serves=True)
                self.helper_pid = server.start(request, [theirs.fileno()], lambda status: None)
            self._outbox = Outbox(self._connection)
            self._loop.watch(self._connection.fileno(), self._on_readable)
        self._reply = None
        request_kind: Request = "join"
        while not cancelled() and (request_kind == "join" or self._stage is Stage.CHECKING):
            self._check_health(server, standing, cancelled)
            if not cancelled():
                self._send(request_kind, standing)
            self._wait_while(lambda: self._stage is Stage.JOINING, cancelled)
            request_kind = "healthy"
        if cancelled():
            return None
        if isinstance(self._reply, RendezvousResult):
            return self._reply
        raise self._reply or RendezvousFailed("the connection was lost")

    def _check_health(self, server: ForkServer, standing: Standing, cancelled: Callable[[], object]) -> None:
        try:
            check_health(self._loop, server, self._rendezvous, standing, cancelled)
        except NodeUnhealthy as error:
            self.retire(error, cancelled)
            raise

    def retire(self, error: NodeUnhealthy, cancelled: Callable[[], object]) -> None:
        # Where the store process stays for hours to host the store, the user must not wait for the reason.
        self._send("unhealthy", None)
        self._wait_while(lambda: self._stage is not Stage.HOSTING, cancelled)
        if self._stage is Stage.HOSTING:
            self._say(f"{error}\nThis node runs no ranks, and stays to host the others' rendezvous store.")
            self._loop.run_until(lambda: self._connection is None or cancelled())
        self._drop_connection()

    def listen(self, on_event: Callable[[NodeEvent], None] | None) -> None:
        self._on_event = on_event
        while on_event and self._early_events:
            on_event(self._early_events.pop(0))

    def announce(self, event: NodeEvent) -> None:
        self._send("announce", event)

    def share(self, summary: Json) -> None:
        self._send("share", json.dumps(summary))

    def summaries(self) -> dict[int, Json]:
        return dict(self._received.get("summaries", {}))

    def publish(self, view: Json) -> None:
        self._send("publish", json.dumps(view))

    def view(self) -> Json | None:
        return self._received.get("view")

    def decide(self, result: NodeResult, judge: Judge, cancelled: Callable[[], object]) -> Json:
        results = [result]
        self._send("result", result.to_json())
        self._wait_while(lambda: self._stage is Stage.DECIDING, cancelled)
        if self._stage is Stage.JUDGING:
            results = [NodeResult.from_json(each) for each in self._received["results"]]
            verdict: Json = json.loads(json.dumps(judge(results)))
            self._send("judged", verdict)
            self._wait_while(lambda: self._stage is Stage.JUDGING, cancelled)
            return dict(self._received.get("verdict", verdict))
        if self._stage is Stage.DECIDED:
            return dict(self._received["verdict"])
        if self._connection is None:
            message = f"lost contact with the node that hosts the rendezvous at {self._rendezvous.endpoint}"
            loss = RankExit("lost", None, message, time.time(), host=self._rendezvous.host)
            results.append(NodeResult([loss]))
        return dict(json.loads(json.dumps(judge(results))))

    def leave(self, job_is_over: bool) -> None:
        if isinstance(self._reply, RendezvousResult):
            self._send("leave", job_is_over)
            self._loop.run_until(lambda: self._connection is None, _LEAVE_WAIT_S)
        self._drop_connection()

    def _wait_while(self, holds: Callable[[], bool], cancelled: Callable[[], object]) -> None:
        self._loop.run_until(lambda: not holds() or self._connection is None or cancelled())

    def _send(self, kind: Request, value: object) -> None:
        self._stage = next_state(self._stage, kind)
        if self._outbox:
            self._outbox.send(kind, value)

    def _drop_connection(self) -> None:
        if self._connection and self._outbox:
            self._loop.unwatch(self._connection.fileno())
            self._connection.close()
            self._outbox.close()
        self._connection = self._outbox = self.helper_pid = None

    def _on_readable(self) -> None:
        assert self._connection
        try:
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            self._drop_connection()
            self._tell("failed")
            return
        self._stage = next_state(self._stage, kind)
        if kind == "joined":
            self._reply = value
            self._received.clear()
            self._early_events.clear()
        elif kind == "say":
            self._say(value)
        elif kind == "event":
            self._tell(value)
        else:
            self._received[kind] = value

    def _tell(self, event: NodeEvent) -> None:
        if self._on_event:
            self._on_event(event)
        else:
            self._early_events.append(event)
