"""What the store process needs of a rendezvous backend."""

from typing import Any, Protocol

from hf_spawn._rendezvous.base import RendezvousResult, Standing
from hf_spawn._rendezvous.round_store import RoundStore

PROTOCOL = "hf-spawn/4"  # in every key, so that launchers that would misread each other never meet


class Unfit(Exception):
    """This node failed its health check while it waited."""


class RendezvousBackend(Protocol):
    @property
    def must_stay(self) -> bool:
        """Whether the job needs this process even if the node runs no ranks."""

    def open(self) -> None:
        """Start the store, if it is this node's to host."""

    def join(self, standing: Standing) -> tuple[RendezvousResult, RoundStore]: ...

    def tick(self, round_store: RoundStore) -> None: ...

    def end_job(self, round_store: RoundStore) -> None: ...

    def serve_others(self) -> None:
        """Return when the job no longer needs the store that this node hosts."""


def open_ranks_store() -> Any:
    """Fresh in each round: keys left by the last attempt would send ranks to dead addresses."""
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
