"""What became of each rank and node in one attempt. These values cross nodes as JSON."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Kind = Literal["exception", "exit", "signal", "oom", "hang", "lost", "divergence"]
ANY_PEER = -1
# Of a device's unfinished collectives and transfers: it has begun one, none is known to have begun, or it has none.
DeviceState = Literal["started", "scheduled", ""]


@dataclass(frozen=True)
class Identity:
    rank: int
    local_rank: int
    host: str
    device: str
    pid: int


@dataclass(frozen=True)
class RankExit:
    """How a rank ended, or how the job did where no one rank is to blame."""

    kind: Kind
    who: Identity | None
    message: str
    time: float
    status: int | None = None  # negative for a signal
    traceback: str = ""
    echo: bool = False  # it only says that some other rank is gone
    after_stop: bool = False  # we had already told the rank to stop
    host: str | None = None  # where there is no `who`
    is_unreaped: bool = False  # it never went, as when it is stuck in a driver
    step: int | None = None  # whose loss was not finite
    is_numbered: bool = False  # whether that counts from the job's start


Frames = tuple[str, ...]  # outermost first


@dataclass(frozen=True)
class Stack:
    """Where a process is. `frames` is the main thread's, and empty where the process did not answer."""

    frames: Frames = ()
    stopped: bool = False
    threads: tuple[Frames, ...] = ()
    workers: tuple[Frames, ...] = ()  # the main threads of its Python children, such as a data loader's

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Stack":
        threads, workers = (tuple(map(tuple, data[key])) for key in ("threads", "workers"))
        return cls(tuple(data["frames"]), data["stopped"], threads, workers)


@dataclass(frozen=True)
class Transfer:
    """A send or receive that a rank waits for."""

    operation: str  # "send" or "recv", or empty where the record does not say
    peer: int
    novelty: int = 0  # 2: its first with that peer; 1: not where it came in earlier steps; 0: as usual


@dataclass(frozen=True)
class Activity:
    """A rank's own account of what it is doing."""

    collectives: list[dict[str, Any]] | None = None  # None where the rank did not answer
    transfers: tuple[Transfer, ...] = ()
    posted: dict[str, int] = field(default_factory=dict)  # sends and receives so far, as in {"send 3": 12}
    victim: str | None = None  # the complaint of the peer error that it has had
    error: str = ""  # an exception of its own, after which it is still cleaning up
    traceback: str = ""
    left: bool = False  # it has destroyed its process group
    device: DeviceState = ""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Activity":
        return cls(**{**data, "transfers": tuple(Transfer(**each) for each in data["transfers"])})


@dataclass(frozen=True)
class StackSample:
    """What a rank was doing when the job had hung. One that had died of a peer error has no stack."""

    who: Identity
    stack: Stack
    activity: Activity = field(default_factory=Activity)

    @property
    def collectives(self) -> list[dict[str, Any]] | None:
        return self.activity.collectives

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "StackSample":
        activity = Activity.from_json(data["activity"])
        return cls(Identity(**data["who"]), Stack.from_json(data["stack"]), activity)


@dataclass(frozen=True)
class DeviceHealth:
    """A `hf_numa.Health`, and its host."""

    host: str
    kind: str
    device: str
    faults: list[str]
    used_bytes: int | None = None
    total_bytes: int | None = None


@dataclass(frozen=True)
class NodeResult:
    exits: list[RankExit]
    snapshots: list[StackSample] = field(default_factory=list)  # named as its JSON key
    hang: str = ""  # why the samples were taken
    regrouping: bool = False  # the ranks were stopped to let another node in
    stopped_by: str = ""  # the signal or request that a rank had before it finished
    devices: list[DeviceHealth] = field(default_factory=list)  # asked only after a failure
    launcher: str = ""  # its name; empty for a node that is lost
    host: str = ""
    first_rank: int = 0
    ranks: int = 0

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "NodeResult":
        exits = [RankExit(**{**e, "who": e["who"] and Identity(**e["who"])}) for e in data["exits"]]
        samples = [StackSample.from_json(sample) for sample in data["snapshots"]]
        devices = [DeviceHealth(**each) for each in data["devices"]]
        return cls(**{**data, "exits": exits, "snapshots": samples, "devices": devices})
