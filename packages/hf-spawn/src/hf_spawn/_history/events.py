"""The lines of events.jsonl, and the contents of live.json. Both are stored formats."""

import dataclasses
import re
import types
import typing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, TypeVar

FORMAT_VERSION = 1
CAUSES = ("training", "starting", "saving", "restoring", "stalled", "redone", "waiting")
_KEYS_OF_TABLES = {*CAUSES, "snapshotting"}  # the causes, and the phases that are counted
Outcome = Literal["succeeded", "stopped", "suspended", "regrouping", "failed", "killed"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class Slice:
    """A stretch of an attempt. Each begins where the one before ends."""

    time_s: dict[str, float]
    steps: int = 0
    steps_s: float = 0.0  # the part of `time_s["training"]` that is steps, and not evaluations
    loss: float | None = None  # the last that was finite


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    slowdown: float  # its own time in a step, over a typical rank's
    lost_share: float  # of each step
    step: int  # when it was named
    is_current: bool = True
    first_step: int | None = None  # of those in which it was slow
    last_step: int | None = None
    lost_s: float = 0.0


@dataclass(frozen=True)
class HostVerdict:
    host: str
    state: str  # "suspect", "bad", and then "replaced" by a spare, "kept" for lack of one, or "cleared"
    message: str  # follows the host's name


@dataclass(frozen=True)
class AttemptTotals:
    """An attempt so far."""

    slices: list[Slice] = field(default_factory=list)
    resumed_after: int | None = None  # None where the script's steps have no known numbers
    step: int | None = None
    step_time_s: float | None = None
    checkpoints: dict[str, int] = field(default_factory=dict)  # how often it was saving, restoring and so on
    stragglers: list[Straggler] = field(default_factory=list)
    may_have_resumed: bool = False  # it counts from 0 only because its optimizer is new
    has_timed_device: bool = False  # whether waits for other ranks were timed there
    launched_s: float = 0.0  # from its beginning until its ranks were started
    late_s: float = 0.0  # lost before steps that ended only once the attempt was being stopped
    loss: str = ""  # the latest, as text since JSON has no NaN

    @property
    def place(self) -> int | None:
        """After which of the earlier attempts' steps it began, if that is certain."""
        return None if self.may_have_resumed else self.resumed_after

    @property
    def steps(self) -> int:
        return sum(each.steps for each in self.slices)


@dataclass(frozen=True)
class Incident:
    time: float
    kind: str
    message: str
    rank: int | None = None
    host: str | None = None
    stack: str = ""


@dataclass(frozen=True)
class Event:
    """A line's `kind` is the name of its class, in lower case."""

    time: float
    attempt: str  # the same on all nodes


@dataclass(frozen=True)
class Started(Event):
    """`time` is when the launcher began to prepare the attempt."""

    restarts: int
    nodes: int
    ranks: int
    program: str
    device: str


@dataclass(frozen=True)
class Progressed(Event):
    account: AttemptTotals


@dataclass(frozen=True)
class Checkpointed(Event):
    phase: str
    step: int | None


@dataclass(frozen=True)
class Stalled(Event):
    incident: Incident


@dataclass(frozen=True)
class Straggled(Event):
    straggler: Straggler


@dataclass(frozen=True)
class Diverged(Event):
    """The loss was not finite, and the job went on."""

    incident: Incident


@dataclass(frozen=True)
class Judged(Event):
    verdict: HostVerdict


@dataclass(frozen=True)
class Ended(Event):
    outcome: str
    account: AttemptTotals
    incident: Incident | None = None


@dataclass(frozen=True)
class LiveRank:
    rank: int
    host: str
    pid: int
    step: int | None
    state: str


@dataclass(frozen=True)
class Live:
    """The newest attempt as of `updated_at`. It stands in for the `Ended` event until there is one."""

    attempt: str
    running: bool
    updated_at: float
    alive_at: float
    node: int
    nodes: int
    host: str
    pid: int
    program: str
    log_dir: str | None
    restarts: int
    step: int | None
    state: str
    account: AttemptTotals
    ranks: list[LiveRank]


_KINDS = {kind.__name__.lower(): kind for kind in Event.__subclasses__()}


def event_to_json(event: Event) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "kind": type(event).__name__.lower(), **dataclasses.asdict(event)}


def event_from_json(data: dict[str, Any]) -> Event | None:
    """None for a kind that a later release has added."""
    kind = _KINDS.get(data["kind"])
    return from_json(kind, data) if kind else None


def from_json(kind: type[_T], data: Any) -> _T:
    """Ignores unknown keys. Raises TypeError where a value is missing or of another type."""
    value: _T = _convert(kind, data)
    return value


_field_types = cache(typing.get_type_hints)


def _convert(kind: Any, value: Any) -> Any:
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _convert(arguments[0], value)
    is_record = dataclasses.is_dataclass(kind)
    is_right_type = isinstance(value, dict if is_record else (int, float) if kind is float else origin)
    if not is_right_type:
        raise TypeError(f"{value!r} is no {origin.__name__}")
    if is_record:
        return kind(
            **{key: _convert(each, value[key]) for key, each in _field_types(kind).items() if key in value}
        )
    if origin is list:
        return [_convert(arguments[0], each) for each in value]
    if origin is dict:
        return {key: _convert(arguments[1], each) for key, each in value.items() if key in _KEYS_OF_TABLES}
    return value


def without_particulars(message: str) -> str:
    """Numbers, paths and quoted words differ from one time to the next, although the error is the same."""
    return re.sub(r"""'[^']*'|"[^"]*"|(?<!\S)[^\s/\d]*[/\d]\S*""", "*", message)
