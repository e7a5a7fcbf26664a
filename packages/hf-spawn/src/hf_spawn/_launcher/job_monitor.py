"""Watches one attempt's progress. Each node reads its ranks' pages; node 0 runs the detectors for all."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from hf_spawn._diagnosis.hang import odd_rank
from hf_spawn._diagnosis.stacks import format_groups, groups_to_json, name_all
from hf_spawn._history.events import (
    Diverged,
    Event,
    Incident,
    Stalled,
    Straggled,
    Straggler,
    event_from_json,
    event_to_json,
    from_json,
)
from hf_spawn._history.render import formatting
from hf_spawn._launcher import heartbeat
from hf_spawn._launcher.recorder import HistoryRecorder
from hf_spawn._monitor.divergence import Divergence
from hf_spawn._monitor.pages import RankPage
from hf_spawn._monitor.stragglers import Stragglers
from hf_spawn._monitor.supervisor import Supervisor
from hf_spawn._monitor.watchdog import Limits, Pace, Watchdog
from hf_spawn._os.loop import Loop, Timer
from hf_spawn._protocol.results import StackSample
from hf_spawn._protocol.status import RankStatus
from hf_spawn._rendezvous.base import Nodes, RendezvousResult
from hf_spawn._rendezvous.clock import TICK_S

_LOOK_S = 0.2
_LOOK_PER_RANK_S = 1e-4  # so that node 0 keeps up with a large job
_LONGEST_REST_S = 1.5
_PAUSE_S = 1.5  # a look that comes this late means that we were frozen, and so were the ranks
_STACKS_WAIT_S = 15.0
_EVENTS_KEPT_S = 10.0
_HALTED_S = 6.0


class JobMonitor:
    def __init__(
        self,
        loop: Loop,
        nodes: Nodes,
        joined: RendezvousResult,
        supervisor: Supervisor,
        history: HistoryRecorder,
        limits: Limits,
        pace: Pace,
        on_hang: Callable[[str], None],
    ) -> None:
        """`pace` is what earlier attempts have learnt."""
        self.pages: list[RankPage] = []
        self.watchdog = Watchdog(limits, 3 * TICK_S if joined.nodes > 1 else 0.0)
        self._loop = loop
        self._nodes = nodes
        self._joined = joined
        self._supervisor = supervisor
        self._history = history
        self._earlier_pace = pace
        self._on_hang = on_hang
        self._stragglers = Stragglers()
        self._divergence = Divergence()
        self._halted_s = 0.0
        self._period_s = max(_LOOK_S, joined.world_size * _LOOK_PER_RANK_S)
        self._timer: Timer | None = None
        # Until a first step, nothing is due.
        self._may_rest = limits == Limits() and joined.nodes == 1 and not heartbeat.is_awaited()
        self._started_at = self._looked_at = self._due_at = time.monotonic()
        self._outputs = self._job_outputs = 0
        self._events: list[Event] = []
        self._round: _StackRound | None = None
        self._own_stacks: tuple[str, list[dict[str, Any]]] | None = None
        self._answer: dict[str, Any] | None = None
        self._answered_at = 0.0

    @property
    def pace(self) -> Pace:
        ledger, earlier = self._history.ledger, self._earlier_pace
        return Pace(ledger.step_time_s or earlier.usual_s, max(ledger.longest_s, earlier.longest_s))

    @property
    def _halts(self) -> bool:
        return any(each.page.halts_at_divergence for each in self.pages)

    def saw_output(self) -> None:
        self._outputs += 1

    def start(self) -> None:
        self._looked_at = self._due_at = time.monotonic()
        self._look()

    def stop(self) -> None:
        self._loop.cancel(self._timer)
        history = self._history
        history.ranks = ranks = self._read(time.monotonic(), is_last=True)
        if self._joined.node_rank == 0:  # the last steps' losses
            others = [
                RankStatus(*rank) for each in self._nodes.summaries().values() for rank in each["ranks"]
            ]
            self._watch_loss([*ranks, *others], math.inf)
            for event in self._events:
                history.report(event)
            if loss := _job_loss([*ranks, *others]):
                history.saw_loss(*loss)

    def _look(self) -> None:
        now, history = time.monotonic(), self._history
        if now - self._due_at > _PAUSE_S and self._supervisor.running:
            history.ledger.saw("paused", self._looked_at, now)
            self._looked_at = now
        history.ranks = ranks = self._read(now)
        if self._joined.node_rank == 0:
            view = self._lead(ranks, now - self._looked_at)
            self._nodes.publish(view)
        else:
            self._nodes.share(self._summary(ranks))
            view = self._nodes.view() or {}
            if self._halts and any(rank.diverged_step >= 0 for rank in ranks):
                self._halted_s += now - self._looked_at
                if self._halted_s > _HALTED_S:  # node 0's ranks may have finished
                    self._stop_diverged()
        if (pause_reason := view.get("excuse")) and ranks and not ranks[0].phase:
            history.ledger.saw(pause_reason, self._looked_at, now)
        self._supervisor.job_is_saving = view.get("is_saving", False)
        self._follow(view)
        self._looked_at = time.monotonic()  # taking stacks is no pause
        delay_s = self._period_s
        if self._may_rest and not any(rank.calls or rank.phase for rank in ranks):
            delay_s = min(max(delay_s, (now - self._started_at) / 2), _LONGEST_REST_S)
        self._due_at = self._looked_at + delay_s
        self._timer = self._loop.call_later(delay_s, self._look)

    def _read(self, now: float, is_last: bool = False) -> list[RankStatus]:
        if self.pages:
            self._history.read_steps(self.pages, is_last, self._supervisor.ending_at)
        ranks = zip(self.pages, self._supervisor.ranks, strict=False)
        return [page.status(rank.who, rank.exited, now) for page, rank in ranks]

    def _summary(self, ranks: list[RankStatus]) -> dict[str, Any]:
        request = self._history.writer.stacks_request()
        return {"ranks": ranks, "outputs": self._outputs, "request": request, "stacks": self._own_stacks}

    def _lead(self, own: list[RankStatus], elapsed_s: float) -> dict[str, Any]:
        """Node 0's view of the job. Every node reads it, so its size does not grow with the job."""
        history = self._history
        summaries = [self._summary(own), *(each for _, each in sorted(self._nodes.summaries().items()))]
        history.ranks = ranks = [RankStatus(*rank) for summary in summaries for rank in summary["ranks"]]
        outputs = sum(summary["outputs"] for summary in summaries)
        printed, self._job_outputs = outputs != self._job_outputs, outputs
        is_running = bool(ranks) and self._supervisor.running  # else the grace periods apply, and no limit
        finding = self.watchdog.observe(ranks, elapsed_s, printed, self.pace) if ranks else None
        if is_running and finding:
            if finding.is_hang:
                self._on_hang(finding.reason)
            else:
                self._round = _StackRound(f"stall-{time.time()}", finding.reason)
        for straggler in self._stragglers.observe(ranks, history.ledger.step_time_s):
            self._events.append(Straggled(time.time(), history.attempt, straggler))
        self._watch_loss(ranks, elapsed_s)
        self._gather_stacks(summaries)
        self._events = [event for event in self._events if time.time() - event.time < _EVENTS_KEPT_S]
        return {
            "excuse": self.watchdog.pause_reason if is_running else "",
            "is_saving": self.watchdog.pause_reason == "saving",
            "idle_s": self.watchdog.idle_s if is_running else 0.0,
            "loss": _job_loss(ranks),
            "news": list(map(event_to_json, self._events)),
            "stragglers": list(map(asdict, self._stragglers.named.values())),
            "wanted": self._round and self._round.name,
            "answer": self._answer if time.monotonic() - self._answered_at < _EVENTS_KEPT_S else None,
        }

    def _watch_loss(self, ranks: list[RankStatus], elapsed_s: float) -> None:
        if not (found := self._divergence.observe(ranks, elapsed_s)):
            return
        if not self._halts:
            step, (first, *others) = found
            message = formatting.divergence(step, first.loss if not math.isfinite(first.loss) else math.nan)
            incident = Incident(time.time(), "divergence", message, first.rank, first.host)
            if others:
                incident = Incident(
                    incident.time, incident.kind, f"{name_all(r.rank for r in found[1])} {message}"
                )
            self._events.append(Diverged(incident.time, self._history.attempt, incident))
        else:
            self._stop_diverged()

    def _stop_diverged(self) -> None:
        if self._supervisor.running:
            self._nodes.announce("failed")
            self._supervisor.stop()

    def _gather_stacks(self, summaries: list[dict[str, Any]]) -> None:
        answered = self._answer and self._answer["request"]
        request = next(
            (each["request"] for each in summaries if each["request"] not in (None, answered)), None
        )
        stacks = self._round = self._round or (_StackRound(request) if request else None)
        if stacks is None:
            return
        answers = [
            each["stacks"][1] for each in summaries if each["stacks"] and each["stacks"][0] == stacks.name
        ]
        if len(answers) < self._joined.nodes and time.monotonic() < stacks.deadline:
            return
        self._round = None
        samples = [StackSample.from_json(each) for answer in answers for each in answer]
        by_rank = {sample.who.rank: sample.stack for sample in samples}
        missing = self._joined.nodes - len(answers)
        text = format_groups(by_rank) + (f"\n{missing} nodes did not answer" if missing else "")
        if stacks.stall is None:
            self._answer = {"request": stacks.name, "text": text, "stacks": groups_to_json(by_rank)}
            self._answered_at = time.monotonic()
        elif samples:
            odd, evidence = odd_rank(samples) if not missing else (None, "some nodes are silent")
            rank, host = (odd.who.rank, odd.who.host) if odd else (None, None)
            incident = Incident(time.time(), "stall", f"{stacks.stall}; {evidence}", rank, host, text)
            self._events.append(Stalled(incident.time, self._history.attempt, incident))

    def _follow(self, view: dict[str, Any]) -> None:
        history = self._history
        if not (wanted := view.get("wanted")):
            self._own_stacks = None
        elif not self._own_stacks or self._own_stacks[0] != wanted:
            self._own_stacks = (wanted, [sample.to_json() for sample in self._supervisor.samples()])
        if view.get("answer"):
            history.writer.answer_stacks(view["answer"])
        if view.get("loss"):
            history.saw_loss(*view["loss"])
        history.stragglers = [from_json(Straggler, each) for each in view.get("stragglers", ())]
        for event in filter(None, map(event_from_json, view.get("news", ()))):
            history.report(event)
        heartbeat.beat(view.get("idle_s", 0.0))
        history.update(view.get("excuse", ""), view.get("idle_s", 0.0), self.pace.stall_s)


def _job_loss(ranks: list[RankStatus]) -> tuple[int, float] | None:
    """The step that all have reached, and the mean of their latest losses."""
    known = [rank for rank in ranks if rank.loss_step >= 0]
    return (min(r.loss_step for r in known), sum(r.loss for r in known) / len(known)) if known else None


class _StackRound:
    """One request for all stacks: because of a stall, or else for `hf-watch stacks`."""

    def __init__(self, name: str, stall: str | None = None) -> None:
        self.name = name
        self.stall = stall
        self.deadline = time.monotonic() + _STACKS_WAIT_S
