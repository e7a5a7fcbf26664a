"""Writes a rank's steps and phases to its progress page."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hf_spawn._protocol.progress_page import CHECKPOINT_PHASES, RING, Page, phase_index
from hf_spawn._rank.loss import Losses
from hf_spawn._rank.timers.base import Timer
from hf_spawn._rank.timers.host import HostTimer

# Who may count steps. Once one has spoken, those below it are ignored.
OPTIMIZER, UNNUMBERED, NUMBERED = range(3)


@dataclass(eq=False)
class _Phase:
    name: str
    limit_s: float
    began_at: float
    step: int | None = None


class Recorder:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.phases: list[_Phase] = []
        self.timer: Timer = HostTimer(page)
        self.find_device_timer: Callable[[Page], Timer | None] | None = None  # until one is found
        self.losses = Losses(page)
        self._ring = page.ring
        self._phases_s = page.phases_s
        self._authority = OPTIMIZER
        self._sources: set[object] = set()
        self._phases_lock = threading.RLock()
        self._thread = threading.main_thread().ident  # the one that takes the steps
        self._in_background: list[int] = []
        self._restored: int | None = None
        # By phase: after how many steps it last ended, and its number.
        self._last_done: dict[int, tuple[int, int | None]] = {}
        page.writer_pid, page.timed = os.getpid(), page.calls  # an earlier program may have left some untimed

    def count(self, authority: int, source: object, number: int | None = None) -> None:
        """A step is over when a source speaks again: a loop may have two optimizers, or call us twice."""
        if (thread := threading.get_ident()) in self._in_background:
            return
        if self.phases:
            if number is not None:
                self.phases[-1].step = number
            return
        page, sources = self.page, self._sources
        if authority < self._authority:
            return
        was_numbered, self._authority = self._authority == NUMBERED, authority
        if sources and source not in sources:
            sources.add(source)
            if number is not None and not was_numbered:
                self._renumber(number)
            return
        steps = 1
        if number is not None:
            if not was_numbered:
                self._renumber(number - 1)
            elif number == page.step:
                return
            elif number > page.step:
                steps = number - page.step
            else:  # it starts again in each epoch, so it says nothing about the job's place
                page.is_numbered = False
        self._sources, self._thread = {source}, thread
        now = time.monotonic()
        entry = self._ring[page.calls % RING]
        entry.at, entry.loss = now, math.nan
        entry.steps = page.steps = page.steps + steps
        entry.phases_s = self._phases_s
        page.step = page.step + 1 if number is None else number
        page.calls += 1
        # A script seldom takes up a device late, so we look ever more rarely.
        find = self.find_device_timer
        if find and page.calls.bit_count() == 1 and (timer := find(page)):
            self.timer, self.find_device_timer = timer, None
        self.timer.end_step(now)

    def resume_after(self, step: int) -> None:
        if self._authority != NUMBERED:
            self._renumber(step)

    def _renumber(self, step: int) -> None:
        page = self.page
        page.step, page.resumed_after, page.is_numbered = step, step - page.steps, True
        page.may_have_resumed = False

    @contextlib.contextmanager
    def phase(self, name: str, limit_s: float = math.inf) -> Iterator[None]:
        thread = threading.get_ident()
        if thread != self._thread and (self.page.calls or name != "restoring"):  # it holds up no step
            self._in_background.append(thread)
            try:
                yield
            finally:
                self._in_background.remove(thread)
            return
        if name in CHECKPOINT_PHASES:
            self.losses.read()  # before a state that has diverged takes the place of a sound one
        with self._phases_lock:
            phase = _Phase(name, limit_s, self._settle())
            self.phases.append(phase)
            self._show_phase()
        try:
            yield
            self._finish(phase)
        except Exception:  # the time of a save that has failed is lost time
            self.timer.change_phase(None, 0.0)
            self.page.phase_at = time.monotonic()
            raise
        finally:
            with self._phases_lock:
                self._settle()
                self.phases.remove(phase)
                self._show_phase()

    def _finish(self, phase: _Phase) -> None:
        index = phase_index(phase.name)
        if phase.step is not None:
            self.page.phase_steps[index] = phase.step
            if phase.name == "restoring":
                self._restored = phase.step - self.page.steps
                self.resume_after(phase.step)
            elif phase.name in CHECKPOINT_PHASES:
                self._check_unit(phase.step)
        # Where saves name their step, a phase without one has only waited for an earlier save.
        if phase.step is None and self.page.phase_steps[index] >= 0:
            return
        # One checkpoint may be many files or tensors. With no step between them, only another number is another.
        steps, number = self._last_done.get(index, (None, None))
        if steps != self.page.steps or number not in (None, phase.step):
            self.page.phases_done[index] += 1
        self._last_done[index] = (self.page.steps, phase.step)

    def _check_unit(self, saved: int) -> None:
        """Checkpoints that are numbered by epoch, say, tell nothing about the steps that we count."""
        if self._restored is not None and self._authority != NUMBERED:
            theirs, ours = saved - self._restored, self.page.steps
            # A save in the background is reported some steps late.
            self.page.is_numbered = theirs - 1 <= ours <= max(1.5 * theirs, theirs + 1)

    def _settle(self) -> float:
        """Book the time since the last change to the innermost phase."""
        now = time.monotonic()
        index, spent_s = None, 0.0
        if self.phases:
            index, spent_s = phase_index(self.phases[-1].name), now - self.page.phase_at
            self._phases_s[index] += spent_s
        self.timer.change_phase(index, spent_s)
        self.page.phase_at = now
        return now

    def _show_phase(self) -> None:
        page = self.page
        page.is_waiting = False
        page.phase = _fit(self.phases[-1].name) if self.phases else b""
        first = min(self.phases, key=lambda phase: phase.began_at + phase.limit_s, default=None)
        page.phase_limit_s = 0.0
        if first and first.limit_s < math.inf:
            page.limited_phase, page.limited_phase_at = _fit(first.name), first.began_at
            page.phase_limit_s = first.limit_s


def _fit(name: str) -> bytes:
    return name.encode(errors="replace")[:63]


recorder: Recorder | None = None  # None outside a rank


def _disown() -> None:
    global recorder
    recorder = None  # a data-loader worker's steps are not the rank's


os.register_at_fork(after_in_child=_disown)
