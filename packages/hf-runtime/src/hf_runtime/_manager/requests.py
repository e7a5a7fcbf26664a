"""What the job's requests mean for its record. Nothing here touches a process, a socket or a file."""

import math
import reprlib
import time
from collections.abc import Mapping
from typing import Any

from hf_runtime._hai.enums import EXP_PRIORITY
from hf_runtime._manager.lifecycle import Event
from hf_runtime._manager.state_file import Attempt, Checkpoint, Record

_CHECKPOINTS_REMEMBERED = 32


class RefusedError(Exception):
    """The text goes back to the client."""


class Requests:
    """Answers what the job's ranks ask during one attempt, and records it."""

    def __init__(self, record: Record, attempt: Attempt) -> None:
        self.record, self.attempt = record, attempt
        self.said_saved = False
        self.said_finished: bool | None = None
        """Of all the ranks that have said whether they were."""
        self.failure: str | None = None
        self._training_since: float | None = None
        self._noticed_at: float | None = None
        self._checkpointed = False

    def handle(self, request: Mapping[Any, Any], *, is_asked: bool = False) -> Event | str | None:
        """Returns what it means for the attempt's life, if anything."""
        match request.get("source"):
            case "set_whole_life_state":
                self.record.life_state = _integer(request, "whole_life_state")
            case "receive_suspend_command":
                self._noticed_at = self._noticed_at or time.time()
                return Event.NOTICED
            case "go_suspend":
                self._noticed_at = self._noticed_at or time.time()
                # A launcher sends SIGTERM to the ranks left after a failure, and they save in good faith.
                self.said_saved |= is_asked or request.get("signalled") is not True
                return Event.SAVED if self.said_saved else Event.NOTICED
            case "set_priority":
                if (priority := _integer(request, "priority")) not in list(EXP_PRIORITY):
                    raise RefusedError(f"the priority must be one of {list(map(int, EXP_PRIORITY))}")
                self.record.priority = priority
            case "disable_warn":
                self.record.disabled_warnings = _integer(request, "warn_type")
            case "suspend":
                return "`hf-runtime suspend`"
            case "time_is_up":
                return Event.TIME_IS_UP
            case "exiting":
                self.said_finished = self.said_finished is not False and request.get("finished") is True
            case "listening":
                self._training_since = self._training_since or _time(request, "at")
            case "restored":
                step = None if request.get("step") is None else _integer(request, "step")
                self._restored(step, _time(request, "at"))
            case "checkpoint":
                step, path = _integer(request, "step"), _text(request, "path")
                self._saved(step, path, _time(request, "began_at"), _time(request, "at"))
            case "failure":
                if not self.said_saved:  # later ones are echoes of the ranks that have left
                    self.failure = self.failure or _text(request, "message")
            case other:
                name = reprlib.repr(other) if isinstance(other, str) else "type"
                raise RefusedError(f"unknown source {name}")
        return None

    def close(self, outcome: str, reason: str, exit_status: int) -> None:
        attempt = self.attempt
        attempt.ended_at = time.time()
        attempt.outcome, attempt.reason, attempt.exit_status = outcome, reason, exit_status
        if outcome == "finished":
            attempt.kept_s += self._trained_s(attempt.ended_at)
        elif outcome == "suspended" and not self._checkpointed:  # it saved by its own means
            attempt.kept_s += self._trained_s(self._noticed_at or attempt.ended_at)

    def _trained_s(self, until: float) -> float:
        return max(0.0, until - (self._training_since or self.attempt.started_at))

    def _saved(self, step: int, path: str, began_at: float, resumed_at: float) -> None:
        kept_s = self._trained_s(began_at)
        self.attempt.kept_s += kept_s
        self._training_since, self._checkpointed = resumed_at, True
        self.record.checkpoints.append(Checkpoint(step, path, self.attempt.number, kept_s))
        del self.record.checkpoints[:-_CHECKPOINTS_REMEMBERED]

    def _restored(self, step: int | None, at: float) -> None:
        self.attempt.restored_step, self._training_since = step, at
        checkpoints = self.record.checkpoints
        while checkpoints and (step is None or checkpoints[-1].step > step):  # those steps will be done again
            undone = checkpoints.pop()
            self.record.attempts[undone.attempt - 1].kept_s -= undone.kept_s


def _integer(request: Mapping[Any, Any], key: str) -> int:
    value = request.get(key)
    if not isinstance(value, int) or not -(2**63) <= value < 2**63:
        raise RefusedError(f"{key} must be a 64-bit integer")
    return int(value)


def _time(request: Mapping[Any, Any], key: str) -> float:
    value = request.get(key)
    if not isinstance(value, float) or not math.isfinite(value):
        raise RefusedError(f"{key} must be a Unix time")
    return value


def _text(request: Mapping[Any, Any], key: str) -> str:
    value = request.get(key)
    if not isinstance(value, str):
        raise RefusedError(f"{key} must be text")
    return value[:4096]
