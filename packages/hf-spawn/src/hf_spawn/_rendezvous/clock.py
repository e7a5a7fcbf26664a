"""Time limits that a pause of the whole job, as by `scontrol suspend`, does not use up."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

TICK_S = 0.5
FIRST_LOOK_S = 0.02
LAST_READER_WAIT_S = 3.0  # before a node that hosts the store takes it away


class AwakeClock:
    """Seconds that this process has run for. It must be read at least once a tick."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._awake_s = 0.0

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._awake_s += min(self._read_at - before, 2 * TICK_S)
        return self._awake_s


def looks(timeout_s: float) -> Iterator[float]:
    """Yields the time waited, often at first and then once a tick: a store cannot wake us."""
    clock, delay_s = AwakeClock(), FIRST_LOOK_S
    while (waited_s := clock()) < timeout_s:
        yield waited_s
        time.sleep(delay_s)
        delay_s = min(1.3 * delay_s, TICK_S)


class StallGuard:
    """Ends this process when a store call takes too long: a call to a vanished host never returns."""

    def __init__(self) -> None:
        self._left_s: float | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._count_down, name="stall-guard", daemon=True).start()

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        with self._lock:
            self._left_s = seconds
        try:
            yield
        finally:
            with self._lock:
                self._left_s = None

    def _count_down(self) -> None:
        while True:
            time.sleep(TICK_S)
            with self._lock:
                if self._left_s is not None:
                    self._left_s -= TICK_S
                    if self._left_s < 0:
                        os._exit(1)
