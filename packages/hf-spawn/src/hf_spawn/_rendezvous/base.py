"""What the launcher needs of the other nodes, whether there are any or not."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from hf_spawn._forkserver.client import ForkServer
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult

Json = dict[str, Any]
Judge = Callable[[list[NodeResult]], Json]


class RendezvousFailed(Exception):
    """The nodes could not meet."""


class NodeUnhealthy(RendezvousFailed):
    """This node failed --health-check, or cannot end its processes. The text is the whole message."""


class JobAlreadyOver(Exception):
    """This node was a spare, and the others have finished."""


@dataclass(frozen=True)
class RendezvousConfig:
    """How the nodes find each other."""

    min_nodes: int
    max_nodes: int
    backend: str
    host: str | None  # None: this machine
    port: int | None  # None: a free one for a single node, else the backend's default
    run_id: str
    node_rank: int
    settings: Mapping[str, str]
    local_addr: str | None
    health_check: str | None = None
    loopback_only: bool = False  # even if `local_addr` names another address
    is_host: bool | None = None  # of a c10d store. None: if the endpoint names this machine

    @property
    def has_file_store(self) -> bool:
        return self.backend == "c10d" and self.settings.get("store_type", "").lower() == "file"

    @property
    def timeout_s(self) -> int:
        """For enough nodes to come. The defaults here are torchrun's."""
        return int(self.settings.get("join_timeout", self.settings.get("timeout", 900)))

    @property
    def last_call_s(self) -> int:
        return int(self.settings.get("last_call_timeout", 30))

    @property
    def read_timeout_s(self) -> int:
        return int(self.settings.get("read_timeout", 60))

    @property
    def health_check_timeout_s(self) -> int:
        return int(self.settings.get("health_check_timeout", 300))

    @property
    def endpoint(self) -> str:
        host = f"[{self.host}]" if ":" in (self.host or "") else self.host or ""
        return host if self.port is None else f"{host}:{self.port}"

    @property
    def lost_after_s(self) -> int:
        """How long a node may miss its heartbeats, by the settings and defaults of torch's rendezvous."""
        interval_s = int(self.settings.get("keep_alive_interval", 5))
        return interval_s * int(self.settings.get("keep_alive_max_attempt", 3))


@dataclass(frozen=True)
class Standing:
    """What a launcher brings to a rendezvous."""

    name: str = ""
    restarts: int = 0
    shunned: Sequence[str] = ()  # the launchers that get a place only if nobody else can take it
    memory: Json | None = None  # of the job's earlier attempts, for a node that is new
    check_variables: Mapping[str, str] = field(default_factory=dict)  # for --health-check


@dataclass(frozen=True)
class RendezvousResult:
    """This node's place in one attempt."""

    node_rank: int
    nodes: int
    first_rank: int
    world_size: int
    restarts: int
    master_addr: str
    master_port: int
    round_id: str  # the same on all nodes, and never used again
    hosts_store: bool = True  # whether a launcher runs the ranks' store, as torchrun does
    memory: Json | None = None
    kept: Sequence[str] = ()  # of the shunned launchers, those that have a place


class Nodes(Protocol):
    @property
    def helper_pid(self) -> int | None:
        """A process of the fork server that must outlive an attempt."""

    def join(
        self, server: ForkServer, standing: Standing, cancelled: Callable[[], object]
    ) -> RendezvousResult | None:
        """Check this node's health and wait for the others; None if `cancelled()` turned true first."""

    def retire(self, error: NodeUnhealthy, cancelled: Callable[[], object]) -> None:
        """Give this node's place to a spare. Returns when the others no longer need its store."""

    def listen(self, on_event: Callable[[NodeEvent], None] | None) -> None: ...

    def announce(self, event: NodeEvent) -> None: ...

    def share(self, summary: Json) -> None:
        """Tell node 0 how this node is doing. The latest wins, and the call never waits."""

    def summaries(self) -> dict[int, Json]:
        """On node 0, the latest summary of each other node that has shared one in this round."""

    def publish(self, view: Json) -> None:
        """On node 0, tell the others how the job is doing."""

    def view(self) -> Json | None:
        """On the other nodes, the latest view of this round."""

    def decide(self, result: NodeResult, judge: Judge, cancelled: Callable[[], object]) -> Json:
        """Wait until every node has ended the attempt or is lost. One calls `judge`, and all get its answer.

        A node that is cancelled, or has lost the store, judges alone.
        """

    def leave(self, job_is_over: bool) -> None: ...
