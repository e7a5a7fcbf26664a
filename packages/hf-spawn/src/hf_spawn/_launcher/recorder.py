"""Keeps one attempt's history on this node: its events, and its live status."""

import math
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from hf_spawn._history.events import (
    AttemptTotals,
    Checkpointed,
    Diverged,
    Ended,
    Event,
    HostVerdict,
    Incident,
    Judged,
    Live,
    LiveRank,
    Progressed,
    Stalled,
    Started,
    Straggled,
    Straggler,
)
from hf_spawn._history.ledger import Ledger, StepTime, merged
from hf_spawn._history.render import formatting
from hf_spawn._history.writer import HistoryWriter
from hf_spawn._monitor.pages import RankPage
from hf_spawn._protocol.progress_page import CHECKPOINT_PHASES
from hf_spawn._protocol.status import RankStatus

_LIVE_S = 0.9
_STEPLESS_S = 5.0
_FIRST_SUMMARY_S = 30.0  # and then at twice the age each time
_ALL_UP_TO = 16  # of events that can recur without end; later only the 32nd, 64th and so on


class HistoryRecorder:
    def __init__(
        self,
        writer: HistoryWriter,
        started: Started,
        began_at: float,
        node: int,
        log_dir: str | None,
        say: Callable[[str], None],
        notify: Callable[[Incident, float], None],
    ) -> None:
        """`began_at` is `started.time` on the monotonic clock."""
        self.writer = writer
        self.attempt = started.attempt
        self.ledger = Ledger(began_at)
        self.ranks: list[RankStatus] = []
        self.stragglers: list[Straggler] = []
        self.on_trial: tuple[int, HostVerdict] | None = None  # what it means if the job passes that step
        self._started = started
        self._began_at = began_at
        self._node = node
        self._log_dir = log_dir
        self._say = say
        self._notify = notify
        self._launched_s = time.monotonic() - began_at
        self._loss = ""
        self._page: RankPage | None = None
        self._stepless_since = self._idle_s = 0.0
        self._new: list[Event] = [started]
        self._reported: set[tuple[type, float]] = set()
        self._counts: Counter[str] = Counter()
        self._checkpoints: dict[str, int] = {}
        self._written_at = -_LIVE_S
        self._summary_due_s = _FIRST_SUMMARY_S

    def read_steps(self, pages: Sequence[RankPage], is_last: bool, ending_at: float) -> None:
        """This node's first rank stands for all, since they take their steps together, unless it takes none."""
        page = self._page or pages[0]
        if not page.page.calls and (other := next((each for each in pages if each.page.calls), None)):
            self._stepless_since = self._stepless_since or time.monotonic()
            page = other if is_last or time.monotonic() - self._stepless_since > _STEPLESS_S else page
        self._page = page
        steps = page.new_steps(is_last)
        if steps and steps[-1].loss is None and math.isfinite(loss := float(self._loss or "nan")):
            steps[-1] = replace(steps[-1], loss=loss)  # in a pipeline, only the last stage has one
        self.ledger.stepped(steps, ending_at)
        for index, phase in enumerate(CHECKPOINT_PHASES):
            if (done := page.page.phases_done[index]) > self._checkpoints.get(phase, 0):
                self._checkpoints[phase] = done
                step = page.page.phase_steps[index]
                if self._is_kept(phase):
                    self._new.append(
                        Checkpointed(time.time(), self.attempt, phase, step if step >= 0 else None)
                    )

    def saw_loss(self, step: int, loss: float) -> None:
        """The job's, up to which step all ranks have come."""
        self._loss = str(loss)
        if self.on_trial and step >= self.on_trial[0] and math.isfinite(loss):
            self.judged(self.on_trial[1])
            self.on_trial = None

    def judged(self, verdict: HostVerdict) -> None:
        self._say(formatting.verdict(verdict))
        self._new.append(Judged(time.time(), self.attempt, verdict))

    def report(self, event: Event) -> None:
        """A detector's finding, which node 0 repeats for a while."""
        if (key := (type(event), event.time)) in self._reported:
            return
        self._reported.add(key)
        match event:
            case Stalled(incident=found):
                text, lost_s = (
                    f"{formatting.stall(found)}\n{found.stack}\nthe job is left running",
                    self._idle_s,
                )
            case Diverged(incident=found):
                text, lost_s = (
                    f"{formatting.culprit(found.rank, found.host)} " * (found.rank is not None)
                    + found.message,
                    0.0,
                )
            case Straggled(straggler=slow):
                text, lost_s = formatting.straggler(slow), slow.lost_s
                found = Incident(event.time, "straggler", text, slow.rank, slow.host)
        if self._is_kept(found.kind):
            self._say(text)
            self._new.append(event)
            if self._node == 0:
                self._notify(found, lost_s)

    def update(self, pause_reason: str, idle_s: float, stall_s: float) -> None:
        now, self._idle_s = time.monotonic(), idle_s
        if not self._new and now - self._written_at < _LIVE_S:
            return
        totals = self.totals()
        if now - self._began_at > self._summary_due_s:
            self._summary_due_s = 2 * (now - self._began_at)
            brief = replace(totals, slices=[merged(totals.slices)])
            self._new.append(Progressed(time.time(), self.attempt, brief))
        usual = "starting" if not totals.steps else "stalled" if idle_s > stall_s else "training"
        state = usual if pause_reason == "evaluating" and totals.steps < 2 else pause_reason or usual
        self._write(totals, state, idle_s, is_running=True)

    def totals(self, outcome: str = "running") -> AttemptTotals:
        now = time.monotonic()
        if self._page is None:
            return AttemptTotals(self.ledger.slices(StepTime(now), outcome), launched_s=self._launched_s)
        page = self._page.page
        return AttemptTotals(
            self.ledger.slices(self._page.step_time(now, with_open_phase=outcome != "failed"), outcome),
            page.resumed_after if page.is_numbered else None,
            page.step if page.calls or page.is_numbered else None,
            self.ledger.step_time_s,
            dict(self._checkpoints),
            self.stragglers,
            page.may_have_resumed,
            page.has_timed_device,
            round(self._launched_s, 4),
            round(self.ledger.late_s, 4),
            self._loss,
        )

    def end(self, ended: Ended, verdicts: Sequence[HostVerdict], has_decided: bool) -> None:
        self._new += [*(Judged(ended.time, self.attempt, each) for each in verdicts), ended]
        self._write(ended.account, ended.outcome, 0.0, is_running=False, even_if_shared=has_decided)

    def _is_kept(self, kind: str) -> bool:
        self._counts[kind] += 1
        return self._counts[kind] <= _ALL_UP_TO or self._counts[kind].bit_count() == 1

    def _write(
        self, totals: AttemptTotals, state: str, idle_s: float, is_running: bool, even_if_shared: bool = False
    ) -> None:
        now, started = time.time(), self._started
        live = Live(
            attempt=self.attempt,
            running=is_running,
            updated_at=now,
            alive_at=now - idle_s,
            node=self._node,
            nodes=started.nodes,
            host=socket.gethostname(),
            pid=os.getpid(),
            program=started.program,
            log_dir=self._log_dir,
            restarts=started.restarts,
            step=totals.step,
            state=state,
            account=totals,
            ranks=[LiveRank(rank.rank, rank.host, rank.pid, rank.step, rank.state) for rank in self.ranks],
        )
        self.writer.write(live, self._new, even_if_shared)
        self._new, self._written_at = [], time.monotonic()
