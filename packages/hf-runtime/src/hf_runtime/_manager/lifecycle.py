"""How far an attempt is on its way to an end. Pure: the caller tells the time."""

import enum
import math
import signal
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
LONGEST_SAVE_S = 3600.0


class Stage(enum.IntEnum):
    """It only ever rises."""

    RUNNING = 0
    SUSPENDING = 1  # another attempt is to follow
    STOPPING = 2  # none is
    KILLING = 3


class Policy(NamedTuple):
    grace_s: float
    is_killed_by_scheduler: bool = False  # so a save gets all the time that the scheduler gives
    waits_for_saves: bool = True  # false where the user has set the grace
    is_under_slurm: bool = False


class State(NamedTuple):
    policy: Policy
    stage: Stage = Stage.RUNNING
    asked: str | None = None  # why the manager has raised the flag
    stop_signal: int | None = None
    kill_at: float = math.inf


class Event(enum.Enum):
    NOTICED = enum.auto()  # by a rank
    SAVED = enum.auto()
    TIME_IS_UP = enum.auto()  # in Slurm's allocation
    TICK = enum.auto()
    TICK_WHILE_WRITING = enum.auto()


def next_state(state: State, event: Event | signal.Signals | str, now: float) -> State:
    """Text is the reason for a request to suspend."""
    policy = state.policy
    suspending = state._replace(stage=max(state.stage, Stage.SUSPENDING))
    kill_at = min(state.kill_at, now + policy.grace_s)
    match event:
        case str():
            return suspending._replace(asked=state.asked or event)
        case Event.NOTICED:
            return suspending
        case Event.SAVED:
            return suspending._replace(kill_at=kill_at)
        case Event.TIME_IS_UP:
            if state.stop_signal:
                return state
            return next_state(state, signal.SIGUSR2, now)._replace(asked="Slurm's time limit")
        case Event():
            more_s = LONGEST_SAVE_S * (policy.waits_for_saves and event is Event.TICK_WHILE_WRITING)
            return state._replace(stage=Stage.KILLING) if now >= state.kill_at + more_s else state
    if event == state.stop_signal == signal.SIGINT:
        return state._replace(stage=Stage.KILLING)
    # Under Slurm, SIGUSR2 says that the allocation is ending, so another attempt in it is pointless.
    if event not in STOP_SIGNALS and not policy.is_under_slurm:
        return suspending._replace(asked=event.name)
    if policy.is_killed_by_scheduler and event in (signal.SIGTERM, signal.SIGUSR2):
        kill_at = state.kill_at
    return State(policy, max(state.stage, Stage.STOPPING), event.name, event, kill_at)
