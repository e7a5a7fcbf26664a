"""What the script's loop is doing, as far as its calls show."""

import enum


class Phase(enum.Flag):
    AT_REST = 0
    ACCUMULATING = enum.auto()
    SKIPPING = enum.auto()  # passes that were done before the checkpoint, which may have been accumulating


class Event(enum.Enum):
    BACKWARD = enum.auto()
    PART_OF_A_STEP = enum.auto()
    STEP = enum.auto()
    DONE_PASS = enum.auto()
    NEW_PASS = enum.auto()


def next_state(phase: Phase, event: Event) -> Phase:
    return {
        Event.BACKWARD: Phase.ACCUMULATING,  # steps that no loader feeds are steps all the same
        Event.PART_OF_A_STEP: phase | Phase.ACCUMULATING,
        Event.STEP: phase & Phase.SKIPPING,
        Event.DONE_PASS: phase | Phase.SKIPPING,
        Event.NEW_PASS: phase & Phase.ACCUMULATING,
    }[event]
