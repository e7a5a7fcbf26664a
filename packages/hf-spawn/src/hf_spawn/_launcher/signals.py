"""What a signal means to the launcher at each stage of an attempt. Pure: the caller tells the time."""

import enum
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

SAME_SIGNAL_S = 1.0  # Slurm signals every process of a job, one after another
ENDING_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})


class Stage(enum.Enum):
    STARTING = enum.auto()  # there are no ranks yet
    RUNNING = enum.auto()
    STOPPING = enum.auto()  # the ranks have been sent an ending signal
    DECIDING = enum.auto()  # the ranks have gone, and the nodes exchange their results
    LEAVING = enum.auto()  # interrupted, and waiting for no other node


class Signal(NamedTuple):
    number: int
    at: float
    to_launcher: bool  # else to the fork server


# "ranks done": all exited 0, or one suspended the job.
Event = Signal | Literal["next attempt", "ranks started", "ranks done", "ranks failed"]
Action = Literal["pass on", "stop", "kill"] | None  # "stop" also starts the grace period


@dataclass(frozen=True)
class State:
    stage: Stage = Stage.STARTING
    interrupt: int | None = None  # the first signal that ended the job
    ctrl_cs: int = 0
    latest: Mapping[int, Signal] = field(default_factory=dict)  # by number


_AFTER = {
    (Stage.DECIDING, "next attempt"): Stage.STARTING,
    (Stage.STARTING, "ranks started"): Stage.RUNNING,
    (Stage.RUNNING, "ranks done"): Stage.DECIDING,
    (Stage.RUNNING, "ranks failed"): Stage.DECIDING,
    (Stage.STOPPING, "ranks done"): Stage.DECIDING,
    (Stage.STOPPING, "ranks failed"): Stage.LEAVING,
}


def next_state(state: State, event: Event) -> tuple[State, Action]:
    """The new state, and what to do to the ranks."""
    if not isinstance(event, Signal):
        return replace(state, stage=_AFTER.get((state.stage, event), state.stage)), None
    number, last = event.number, state.latest.get(event.number, event)
    if last.to_launcher != event.to_launcher and event.at - last.at < SAME_SIGNAL_S:
        return state, None
    is_ctrl_c, has_ranks = number == signal.SIGINT, state.stage in (Stage.RUNNING, Stage.STOPPING)
    state = replace(state, ctrl_cs=state.ctrl_cs + is_ctrl_c, latest={**state.latest, number: event})
    # A notice to suspend ends a job that has nothing to save yet.
    if number not in ENDING_SIGNALS and (number, state.stage) != (signal.SIGUSR2, Stage.STARTING):
        return state, "pass on" if has_ranks else None
    if not has_ranks:
        return replace(state, stage=Stage.LEAVING, interrupt=state.interrupt or number), None
    if state.stage is Stage.STOPPING:
        return state, "kill" if is_ctrl_c else "stop"
    return replace(state, stage=Stage.STOPPING, interrupt=number), "stop"
