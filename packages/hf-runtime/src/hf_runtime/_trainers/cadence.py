"""After which steps the ranks take a snapshot.

A snapshot counts only if all ranks take it, and their clocks differ. So each casts a vote after a step, and all
act on the outcome after the next one. By then it has arrived, and nobody waits.
"""

import collections
import enum
import statistics
import time
from collections.abc import Callable
from typing import Any

from hf_runtime._notice.agreement import world_ballot

SHARE = 0.01
_ALLOCATING = 2  # the first snapshots, whose cost is paid once however far apart they are


class Vote(enum.IntFlag):
    """The outcome has each flag that any rank has raised."""

    GO = 0
    TOO_SOON = 1
    GIVE_UP = 2


class Cadence:
    def __init__(self, every: int | None, clock: Callable[[], float] = time.monotonic) -> None:
        """Without `every`, as often as costs at most `SHARE` of the time."""
        self.every, self._clock, self._last_step, self._count = every, clock, 0, 0
        self._costs_s: collections.deque[float] = collections.deque(maxlen=3)
        self._taken_at = self._voted_at = self._step_s = 0.0
        self._own, self._is_fresh = Vote.GO, False
        self._ballot: Any = None

    def begin_at(self, step: int) -> None:
        self._last_step = step

    def outcome(self) -> Vote:
        """Of the votes after the last step. Call once a step."""
        self._step_s = self._clock() - self._voted_at if self._voted_at else 0.0
        return Vote(self._ballot.verdict()) if self._ballot else self._own

    def is_due(self, step: int, outcome: Vote) -> bool:
        if self.every is None:
            return outcome == Vote.GO
        # A Lightning module with two optimisers counts two steps a batch, and so may skip a multiple.
        return step // self.every != self._last_step // self.every

    def taken(self, step: int) -> None:
        self._last_step, self._taken_at, self._is_fresh = step, self._clock(), True
        self._count += 1
        if self._count > _ALLOCATING:
            self._costs_s.append(0.0)

    def charge(self, cost_s: float) -> None:
        """To the last snapshot, whose copy may hold up the next step too."""
        if self._costs_s:
            self._costs_s[-1] += cost_s

    def vote(self, *, gives_up: bool) -> None:
        # The device tells its part of the cost a step late, and at first there is little else to go by.
        is_unknown = self._is_fresh and len(self._costs_s) < 3
        self._voted_at, self._is_fresh = self._clock(), False
        # The median, so that one stall does not leave the job bare for hours.
        cost_s = statistics.median_low(self._costs_s or [0.0])
        is_too_soon = is_unknown or cost_s > SHARE * (self._voted_at + self._step_s - self._taken_at)
        self._own = Vote.GIVE_UP if gives_up else Vote.TOO_SOON if is_too_soon else Vote.GO
        self._ballot = self._ballot or world_ballot("snapshots-due", self)
        if self._ballot:
            self._ballot.offer(self._own)
