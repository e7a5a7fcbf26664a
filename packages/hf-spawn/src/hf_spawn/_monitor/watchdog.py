"""Decides when a job has stalled or hung, from the status of all its ranks. Pure: the caller tells the time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hf_spawn._protocol.progress_page import CHECKPOINT_PHASES
from hf_spawn._protocol.status import RankStatus

_LONGEST_UNPROVEN_S = 3600.0  # for work that a deadlock can look like, and for an unannounced evaluation
_LEAST_LULL_S, _MOST_LULL_S = 15.0, 300.0  # in a phase or a compilation, which may wait for a server
_MEASURING_S = 1.5
_FROZEN = ("paused", "debugging")  # no clock runs
SAVE_AFTER_NOTICE_S = 600.0
STEPS_AFTER_NOTICE = 5  # a job that goes on for longer took the signal for something else
_FIRST_STEP_STALL_S = 900.0


@dataclass(frozen=True)
class Limits:
    """Seconds, or None for no limit."""

    silence_s: float | None = None
    step_s: float | Literal["auto"] | None = None
    startup_s: float | None = None


@dataclass(frozen=True)
class Pace:
    """What the job's own steps say about how long one may take."""

    usual_s: float | None = None
    longest_s: float = 0.0

    @property
    def hang_s(self) -> float:
        if self.usual_s is None:  # one step is done, and the time of a step is not known yet
            return _FIRST_STEP_STALL_S / 3
        return max(30.0, 10 * self.usual_s, 3 * self.longest_s)

    @property
    def stall_s(self) -> float:
        return self.hang_s / 2

    def doubled(self) -> "Pace":
        return Pace(self.usual_s, 2 * self.hang_s / 3)


@dataclass(frozen=True)
class Finding:
    is_hang: bool  # else a stall, which is only reported
    reason: str


class Watchdog:
    def __init__(self, limits: Limits, slack_s: float = 0.0) -> None:
        """`slack_s` is how late word from another node may come."""
        self.pause_reason = ""  # why no step is due just now
        self.idle_s = 0.0  # since the last sign of life
        self._limits = limits
        self._slack_s = slack_s
        self._stepless_s = 0.0  # like `idle_s`, but a model that runs without stepping does not reset it
        self._silent_s = 0.0
        self._lull_s = 0.0  # since a rank was last seen to do anything
        self._unproven_s = 0.0  # since one was last seen to advance
        self._evaluating_s = 0.0
        self._counts = (0, 0)
        self._stuck_in = ""
        self._phases_s: dict[tuple[int, float], float] = {}
        self._calls = 0
        self._waits: dict[int, int] = {}
        self._notice: tuple[int, float] | None = None
        self._has_reported = False

    def noticed(self) -> None:
        """The ranks were told to save, which a script may do in code that we do not recognise."""
        self._notice = (STEPS_AFTER_NOTICE, SAVE_AFTER_NOTICE_S)

    def observe(
        self, ranks: Sequence[RankStatus], elapsed_s: float, printed: bool, pace: Pace
    ) -> Finding | None:
        calls = sum(rank.calls for rank in ranks)
        steps, self._calls = (calls - self._calls) / len(ranks), calls
        self.pause_reason = self._pause_reason(ranks, steps, elapsed_s, pace)
        self._waits = {rank.rank: rank.waits for rank in ranks}
        self.idle_s += elapsed_s
        self._stepless_s += elapsed_s
        self._silent_s = 0.0 if printed else self._silent_s + elapsed_s
        if steps or self.pause_reason:
            self.idle_s, self._has_reported = 0.0, self._has_reported and not steps
        if steps or self.pause_reason not in ("", "evaluating"):
            self._stepless_s = self._silent_s = 0.0
        if reason := self._overrun(ranks, elapsed_s):
            return Finding(True, reason)
        stuck = f", and nothing advances while {self._stuck_in}" if self._stuck_in else ""
        if reason := self._hang(pace):
            return Finding(True, reason + stuck)
        if not self._has_reported and self.idle_s > (pace.stall_s if calls else _FIRST_STEP_STALL_S):
            self._has_reported = True
            if calls:
                return Finding(False, f"no step for {self.idle_s:.0f} s{stuck}")
            if self._limits.step_s or self._silent_s >= self.idle_s:
                return Finding(False, f"no first step after {self.idle_s:.0f} s{stuck}")
        return None

    def _pause_reason(self, ranks: Sequence[RankStatus], steps: float, elapsed_s: float, pace: Pace) -> str:
        if self._notice:
            self._notice = (self._notice[0] - math.floor(steps + 0.5), self._notice[1] - elapsed_s)
            self._notice = self._notice if min(self._notice) > 0 else None
        pause_reason = pause_reason_of(ranks, self._waits)
        self._measure(ranks, bool(steps) or pause_reason in _FROZEN, elapsed_s)
        self._evaluating_s = 0.0 if steps else self._evaluating_s + elapsed_s * (pause_reason == "evaluating")
        if pause_reason == "evaluating":
            holds = self._evaluating_s <= _LONGEST_UNPROVEN_S
        else:
            has_own_limit = any(rank.phase_limit for rank in ranks)
            holds = has_own_limit or self._lull_s <= self._longest_lull_s(ranks, pace) + self._slack_s
        self._stuck_in = "" if holds else pause_reason
        return (pause_reason if holds else "") or ("saving" if self._notice and not steps else "")

    def _measure(self, ranks: Sequence[RankStatus], is_alive: bool, elapsed_s: float) -> None:
        """One rank's work stands for all, since the others may be waiting for it."""
        advances, efforts = sum(rank.advances for rank in ranks), sum(rank.efforts for rank in ranks)
        has_advanced, has_tried = is_alive or advances > self._counts[0], efforts > self._counts[1]
        self._counts = (advances, efforts)
        self._unproven_s = 0.0 if has_advanced else self._unproven_s + elapsed_s
        is_working = has_advanced or (has_tried and self._unproven_s <= _LONGEST_UNPROVEN_S)
        self._lull_s = 0.0 if is_working else self._lull_s + elapsed_s

    def _longest_lull_s(self, ranks: Sequence[RankStatus], pace: Pace) -> float:
        if not any(rank.phase or rank.activity == "compiling" for rank in ranks):  # only a function's name
            return _MEASURING_S
        limits = self._limits
        step_s = pace.hang_s if limits.step_s == "auto" else limits.step_s
        given = (limits.silence_s, step_s if self._calls else limits.startup_s)
        return min(max(2 * min(filter(None, given), default=pace.hang_s), _LEAST_LULL_S), _MOST_LULL_S)

    def _overrun(self, ranks: Sequence[RankStatus], elapsed_s: float) -> str | None:
        earlier, self._phases_s = self._phases_s, {}
        is_counted = self.pause_reason not in _FROZEN
        for rank in ranks:
            if rank.phase_limit:
                name, began_at, limit_s = rank.phase_limit
                key = (rank.rank, began_at)
                spent_s = earlier[key] + elapsed_s * is_counted if key in earlier else 0.0
                if spent_s > limit_s + self._slack_s:
                    return f"the phase {name!r} took more than {limit_s:g} s"
                self._phases_s[key] = spent_s
        return None

    def _hang(self, pace: Pace) -> str | None:
        limits, slack_s = self._limits, self._slack_s
        if limits.silence_s and self._silent_s > limits.silence_s + slack_s:
            return f"no output{' or step' if self._calls else ''} for {limits.silence_s:g} s"
        if not self._calls:
            if limits.startup_s and self._stepless_s > limits.startup_s + slack_s:
                return f"no first step after {limits.startup_s:g} s"
        elif limits.step_s == "auto":
            if self.idle_s > pace.hang_s + slack_s:
                return f"no step for {pace.hang_s:.0f} s"
        elif limits.step_s and self._stepless_s > limits.step_s + slack_s:
            return f"no step for {limits.step_s:g} s"
        return None


def pause_reason_of(ranks: Sequence[RankStatus], earlier_waits: dict[int, int]) -> str:
    """What the job says that it is doing in place of a step, if anything."""
    activities = {rank.activity for rank in ranks}
    if "debugging" in activities:
        return "debugging"
    if activities == {"stopped"} and len(ranks) > 1:
        return "paused"
    live = [rank for rank in ranks if rank.activity != "exited"]
    moved = {rank.rank for rank in live if rank.waits > earlier_waits.get(rank.rank, 0) > 0}
    busy = [
        rank
        for rank in live
        if rank.activity != "stopped" and (rank.phase or rank.activity not in ("", "evaluating"))
    ]
    for rank in busy:
        # A save that only waits for a rank which never joins it is that rank's hang.
        if not rank.is_waiting or rank.rank in moved or len(busy) == len(ranks):
            is_own = rank.phase and rank.phase not in CHECKPOINT_PHASES
            return f"in {rank.phase}" if is_own else rank.phase or rank.activity
    return "evaluating" if moved or "evaluating" in activities else ""
