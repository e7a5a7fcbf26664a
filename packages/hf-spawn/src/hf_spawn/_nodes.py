"""What the launcher needs of the other nodes, whether there are any or not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from hf_spawn._forker import Forker
from hf_spawn._outcome import NodeResult

# What a node tells the others while ranks run: the first three are the supervisor's events.
News = Literal["failed", "suspended", "hung", "output", "regroup"]


class MeetingFailed(Exception):
    """The nodes could not meet."""


class JobAlreadyOver(Exception):
    """This node was a spare, and the others have finished."""


@dataclass(frozen=True)
class Round:
    """This node's place in one attempt."""

    node_rank: int
    nodes: int
    first_rank: int
    world_size: int
    restarts: int
    master_addr: str
    master_port: int
    hosts_store: bool = True  # whether a launcher runs the ranks' store, as torchrun does


class Nodes(Protocol):
    @property
    def helper_pid(self) -> int | None:
        """A process of the template that must outlive an attempt."""

    def join(self, forker: Forker, restarts: int, cancelled: Callable[[], object]) -> Round | None:
        """Wait for the other nodes; None if `cancelled()` turned true first."""

    def listen(self, on_news: Callable[[News], None] | None) -> None: ...

    def announce(self, news: News) -> None: ...

    def exchange(self, result: NodeResult, cancelled: Callable[[], object]) -> list[NodeResult]:
        """Wait until every node has ended the attempt or is lost. All get the same list."""

    def leave(self, job_is_over: bool) -> None: ...
