"""Timing for a rank without a device, where a call that has returned is done."""

import time

from hf_spawn._protocol.progress_page import RING, Page


class HostTimer:
    def __init__(self, page: Page) -> None:
        self._page, self._ring = page, page.ring
        self._began_at = time.monotonic()  # the step, moved later by each wait and phase in it

    def begin_wait(self) -> float:
        return time.monotonic()

    def end_wait(self, began: float) -> None:
        self._began_at += time.monotonic() - began

    def change_phase(self, index: int | None, spent_s: float) -> None:
        self._began_at += spent_s

    def end_step(self, now: float) -> None:
        page = self._page
        entry = self._ring[page.timed % RING]
        entry.own_s, entry.timed_at, self._began_at = now - self._began_at, now, now
        page.timed += 1
