"""The launcher's side of one rank's progress page."""

import contextlib
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable

import psutil

from hf_spawn._history.ledger import StepTime
from hf_spawn._monitor.meter import Meter
from hf_spawn._protocol.progress_page import RING, Page, phase_index
from hf_spawn._protocol.results import Identity
from hf_spawn._protocol.status import RankStatus

_LATE_FACTOR = 1.5
_LATE_S = 0.2
_SHARED_S = 4.0  # node 0 gets each step time for this long, since it may miss a summary
_MOST_SHARED = 64
_STOPPED = {psutil.STATUS_STOPPED: "stopped", psutil.STATUS_TRACING_STOP: "debugging"}


class RankPage:
    def __init__(self, reported_bytes: Callable[[], int], made: tuple[int, Page]) -> None:
        self.fd, self.page = made
        self._meter = Meter(reported_bytes)
        self._advances = self._efforts = self._moves = 0
        self._calls_read = 0
        self._phase_at = self._stepped_at = 0.0
        self._asked_in: int | None = None  # the step in which we last asked what it is doing

    def close(self) -> None:
        os.close(self.fd)

    def is_saving(self) -> bool:
        page = self.page
        return bool(page.phase == b"saving" or (self._asked_in == page.calls and page.activity == b"saving"))

    def remove_build_lock(self) -> None:
        """Of a rank that has ended."""
        if os.stat(self.page.build_lock).st_mtime_ns == self.page.build_lock_ns:
            os.unlink(self.page.build_lock)

    def status(self, who: Identity, has_exited: bool, now: float) -> RankStatus:
        page, status = self.page, self._status(who, has_exited, now)
        self._efforts += page.phase_at != self._phase_at
        self._phase_at = page.phase_at
        return status._replace(advances=self._advances + page.waits + page.passes, efforts=self._efforts)

    def _status(self, who: Identity, has_exited: bool, now: float) -> RankStatus:
        page, timed, calls = self.page, self.page.timed, self.page.calls
        step = page.step if calls or page.is_numbered else None
        status = RankStatus(who.rank, who.host, who.pid, calls, step, self._own_s(timed, now), calls - timed)
        status = status._replace(loss_step=page.loss_step, loss=page.loss, diverged_step=page.diverged_step)
        if has_exited:
            return status._replace(activity="exited")
        if limit_s := page.phase_limit_s:
            status = status._replace(phase_limit=(_text(page.limited_phase), page.limited_phase_at, limit_s))
        status = status._replace(phase=_text(page.phase))
        if not self._is_late(calls, now):
            return status
        if self._asked_in != calls:
            page.activity, page.is_waiting = b"", False
        self._asked_in = calls
        # A rank that holds the GIL does not answer, and is taken to do what it last did.
        status = status._replace(activity=_text(page.activity), is_waiting=page.is_waiting, waits=page.waits)
        if status.activity == "evaluating":
            page.activity = b""  # that one is a change, and must be seen anew
        page.ask()
        with contextlib.suppress(psutil.Error):
            if stopped := _STOPPED.get(psutil.Process(page.writer_pid or who.pid).status()):
                return status._replace(activity=stopped)
        return self._measure(status, who) if calls or status.phase or status.activity else status

    def _measure(self, status: RankStatus, who: Identity) -> RankStatus:
        effort = self._meter.look(self.page.writer_pid or who.pid)
        has_moved, self._moves = self.page.moves != self._moves, self.page.moves
        # A host that waits for its device spins in one place, and so may a function that only has a good name.
        may_stay = status.activity == "compiling" or (bool(status.phase) and who.device == "cpu")
        computes = effort.computes and not status.is_waiting and (has_moved or may_stay)
        self._advances += effort.moves_bytes
        self._efforts += computes or effort.descendants_compute or effort.waits_for_disk
        is_unnamed_save = effort.main_writes and not status.phase and not status.activity
        return status._replace(activity="saving") if is_unnamed_save else status

    def new_steps(self, is_last: bool) -> list[StepTime]:
        """Of steps that are quicker than we look, the ring keeps only the latest; their totals cover the rest.

        In the end, steps that the device has not timed count as the host saw them.
        """
        page, timed = self.page, self.page.timed
        calls = page.calls if is_last else timed
        wanted = range(max(self._calls_read, timed - RING // 8, calls - RING + 1), calls)
        step_times, at = [], self._stepped_at
        for call in wanted:
            entry = page.ring[call % RING]
            lag_s, overlaps_s = (entry.lag_s, entry.overlaps_s) if call < timed else (0.0, page.overlaps_s)
            loss = entry.loss if math.isfinite(entry.loss) else None
            at = max(at, entry.at + lag_s)
            step_times.append(StepTime(at, entry.steps, _less(entry.phases_s, overlaps_s), lag_s, loss))
        if wanted and page.calls - wanted[0] >= RING:  # overwritten while we read
            return []
        self._calls_read, self._stepped_at = calls, at
        return step_times

    def step_time(self, now: float, with_open_phase: bool) -> StepTime:
        page = self.page
        phases_s = _less(page.phases_s, page.overlaps_s)
        if page.phase and with_open_phase:
            phases_s[phase_index(_text(page.phase))] += max(now - page.phase_at, 0.0)
        return StepTime(now, page.steps, phases_s)

    def _is_late(self, calls: int, now: float) -> bool:
        if calls < 2:
            return True
        ends = [self.page.ring[call % RING].at for call in range(max(calls - 4, 0), calls)]
        shortest_s = min(later - earlier for earlier, later in itertools.pairwise(ends))
        return bool(now - ends[-1] > _LATE_FACTOR * shortest_s + _LATE_S)

    def _own_s(self, timed: int, now: float) -> list[float | None]:
        own_s: list[float | None] = []
        for call in range(timed - 1, max(timed - _MOST_SHARED, 0) - 1, -1):
            entry = self.page.ring[call % RING]
            if own_s and now - entry.timed_at > _SHARED_S:
                break
            own_s.append(None if math.isnan(entry.own_s) else round(entry.own_s, 5))
        return own_s[::-1]


def _less(phases_s: Iterable[float], overlaps_s: Iterable[float]) -> list[float]:
    return list(map(operator.sub, phases_s, overlaps_s))


def _text(data: bytes) -> str:
    return data.decode(errors="ignore")
