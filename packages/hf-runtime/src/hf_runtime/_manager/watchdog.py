"""One rule: an attempt hangs if it shows no sign of life for the limit, which is longer in a declared task.

Under hf-spawn a rank declares none. That judges debuggers, compilation and saves, and sends a heartbeat.
"""

import time
from collections.abc import Callable

from hf_runtime._backends.activity import Task

_LONGEST_TICK_S = 0.5
ALLOWED_S = {
    Task.CHECKPOINT: 3600.0,  # without a write: a dead file system must not hold the job for ever
    Task.SNAPSHOT: 300.0,  # it waits for the device, so a collective that hangs there shows in it
}


class AwakeClock:
    """Seconds that leave out a pause of the whole job, as by `scontrol suspend`. Read it often."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._read_at, self._awake_s = clock, clock(), 0.0

    def __call__(self) -> float:
        last, self._read_at = self._read_at, self._clock()
        self._awake_s += min(self._read_at - last, _LONGEST_TICK_S)
        return self._awake_s


class Watchdog:
    def __init__(self) -> None:
        self._signs: object = None
        self._alive_at = 0.0

    def verdict(self, now: float, signs: object, limit_s: float, allowed_s: float = 0) -> str | None:
        """Why the attempt counts as hung, if it does. Any change of `signs` is life, and so is a new limit."""
        if (signs, limit_s) != self._signs:
            self._signs, self._alive_at = (signs, limit_s), now
        limit_s = max(limit_s, allowed_s)
        return f"no output for {limit_s:g} s" if now - self._alive_at > limit_s else None
