"""What a rank tells its supervisor, and what a node tells the other nodes."""

import time
from dataclasses import dataclass, field
from typing import Any, Literal

# While ranks run: one has failed, suspended or hung; or a new node wants in.
NodeEvent = Literal["failed", "suspended", "hung", "regroup"]


@dataclass(frozen=True)
class RankEvent:
    """A subclass is all that a new kind of event needs. Its fields must be plain JSON values."""

    time: float = field(default_factory=time.time, kw_only=True)

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **vars(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "RankEvent":
        kinds = {kind.__name__: kind for kind in RankEvent.__subclasses__()}
        return kinds[data["kind"]](**{name: value for name, value in data.items() if name != "kind"})


@dataclass(frozen=True)
class Warned(RankEvent):
    message: str


@dataclass(frozen=True)
class Exiting(RankEvent):
    """Sent at once, because the interpreter closes its connections long before it has exited."""

    status: int
    message: str
    is_peer_error: bool


@dataclass(frozen=True)
class Raised(RankEvent):
    message: str
    traceback: str
    is_peer_error: bool


@dataclass(frozen=True)
class Answered(RankEvent):
    """What the rank is doing, for a supervisor that has asked. Also sent with a peer error."""

    activity: dict[str, Any]
    dump: str  # the flight recorder's, compressed and in base64
