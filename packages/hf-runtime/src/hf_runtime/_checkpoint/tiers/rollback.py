"""Which checkpoints a job has left behind by restoring an earlier step."""

import enum
from typing import NamedTuple

from hf_runtime._checkpoint.storage.base import Entry


class Course(enum.Enum):
    STEADY = enum.auto()
    IN_DOUBT = enum.auto()  # a partial restore may be a rollback, or only a look at old weights
    WENT_BACK = enum.auto()  # the step after it has just shown that it was one


class Rollback(NamedTuple):
    course: Course = Course.STEADY
    abandoned: frozenset[Entry] = frozenset()  # and yet to be marked so
    in_doubt: frozenset[Entry] = frozenset()
    highest: int = -1  # on disk or in memory, at the time of that partial restore


class Restored(NamedTuple):
    later: frozenset[Entry]  # than the step that was asked for
    highest: int
    partial: bool


def next_state(state: Rollback, event: Restored | int) -> Rollback:
    """A number is the step of a save or a snapshot."""
    if isinstance(event, Restored):
        if not event.partial:
            return Rollback(abandoned=event.later)
        in_doubt, highest = state.in_doubt | event.later, max(state.highest, event.highest)
        return Rollback(Course.IN_DOUBT, state.abandoned, in_doubt, highest)
    if state.course is Course.IN_DOUBT and event < state.highest:
        return Rollback(Course.WENT_BACK, state.abandoned | state.in_doubt)
    return Rollback(abandoned=state.abandoned)
