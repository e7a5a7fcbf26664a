"""The launcher's side of one rank's progress page."""

import contextlib
import itertools
import os

import psutil

from hf_spawn._history.ledger import Mark
from hf_spawn._protocol import progress_page
from hf_spawn._protocol.progress_page import RING, phase_index
from hf_spawn._protocol.results import Identity
from hf_spawn._protocol.status import RankStatus

_LATE_FACTOR = 1.5
_LATE_S = 0.2
_SHARED_S = 4.0  # node 0 gets each step time for this long, since it may miss a summary
_MOST_SHARED = 64
_STOPPED = {psutil.STATUS_STOPPED: "stopped", psutil.STATUS_TRACING_STOP: "debugging"}


class RankPage:
    def __init__(self) -> None:
        self.fd, self.page = progress_page.create()
        self._calls_read = 0
        self._asked_in: int | None = None  # the step in which we last asked what it is doing

    def close(self) -> None:
        os.close(self.fd)

    def is_saving(self) -> bool:
        return bool(self.page.phase == b"saving")

    def status(self, who: Identity, has_exited: bool, now: float) -> RankStatus:
        page, calls = self.page, self.page.calls
        step = page.step if calls or page.is_numbered else None
        status = RankStatus(who.rank, who.host, who.pid, calls, step, self._own_s(calls, now))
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
        return status

    def new_steps(self) -> list[Mark]:
        """Of steps that are quicker than we look, the ring keeps only the latest; their marks cover the rest."""
        calls = self.page.calls
        wanted = range(max(self._calls_read, calls - RING // 8), calls)
        entries = [self.page.ring[call % RING] for call in wanted]
        marks = [Mark(entry.at, entry.steps, tuple(entry.phases_s)) for entry in entries]
        if wanted and self.page.calls - wanted[0] >= RING:  # overwritten while we read
            return []
        self._calls_read = calls
        return marks

    def mark(self, now: float, with_open_phase: bool) -> Mark:
        page = self.page
        phases_s = list(page.phases_s)
        if page.phase and with_open_phase:
            phases_s[phase_index(_text(page.phase))] += max(now - page.phase_at, 0.0)
        return Mark(now, page.steps, phases_s)

    def _is_late(self, calls: int, now: float) -> bool:
        if calls < 2:
            return True
        ends = [self.page.ring[call % RING].at for call in range(max(calls - 4, 0), calls)]
        shortest_s = min(later - earlier for earlier, later in itertools.pairwise(ends))
        return bool(now - ends[-1] > _LATE_FACTOR * shortest_s + _LATE_S)

    def _own_s(self, calls: int, now: float) -> list[float]:
        own_s: list[float] = []
        for call in range(calls - 1, max(calls - _MOST_SHARED, 0) - 1, -1):
            entry = self.page.ring[call % RING]
            if own_s and now - entry.at > _SHARED_S:
                break
            own_s.append(round(entry.own_s, 5))
        return own_s[::-1]


def _text(data: bytes) -> str:
    return data.decode(errors="ignore")
