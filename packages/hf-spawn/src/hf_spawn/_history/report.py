"""From a history to the answer: where the time went, and what each incident cost."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_spawn._history import cost, files
from hf_spawn._history.events import (
    CAUSES,
    AttemptTotals,
    Checkpointed,
    Diverged,
    Ended,
    HostVerdict,
    Incident,
    Judged,
    Progressed,
    Slice,
    Stalled,
    Started,
    Straggled,
    Straggler,
    without_particulars,
)
from hf_spawn._history.files import History
from hf_spawn._history.ledger import merged

REPORT_VERSION = 1
_COUNTS = {"saves": "saving", "snapshots": "snapshotting", "restores": "restoring"}
_FROM_OUTSIDE = ("signal", "stop", "lost")
_DOUBTFUL = ("suspect", "cleared")
_LONGEST_ERROR = 160


@dataclass
class _Attempt:
    started: Started
    account: AttemptTotals = field(default_factory=AttemptTotals)
    ended: Ended | None = None
    stalls: dict[float, Incident] = field(default_factory=dict)
    divergences: dict[float, Incident] = field(default_factory=dict)
    verdicts: list[HostVerdict] = field(default_factory=list)
    stragglers: list[Straggler] = field(default_factory=list)
    checkpoints: dict[tuple[str, int | None], float] = field(default_factory=dict)
    slices: list[Slice] = field(default_factory=list)  # with the gap before it, and redone steps marked

    @property
    def outcome(self) -> str:
        return self.ended.outcome if self.ended else "running"

    @property
    def start(self) -> float:
        """By the clock of the node that decided the end, so that all nodes' logs agree."""
        return self.ended.time - self._length_s if self.ended else self.started.time

    @property
    def end(self) -> float:
        return self.start + self._length_s

    @property
    def open_stall(self) -> Incident | None:
        """One after which it took no step by itself."""
        since = self.end - (cost.lost_at_end_s(self.account) if self.account.steps else self._length_s)
        return next((each for each in reversed(self.stalls.values()) if each.time >= since), None)

    @property
    def incident(self) -> Incident | None:
        ending = self.ended.incident if self.ended else None
        if ending and ending.kind in _FROM_OUTSIDE and (stall := self.open_stall):
            return replace(
                stall, kind="hang", message=f"{stall.message}\nit was then ended: {ending.message}"
            )
        return ending

    @property
    def _length_s(self) -> float:
        return sum(merged(self.account.slices).time_s.values())


def read_report(log_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """The document of `hf-watch report --json`. Raises FileNotFoundError where a folder has no history."""
    return report(files.read_history(Path(log_dir)))


def report(history: History) -> dict[str, Any]:
    everything = _attempts(history)
    attempts = _last_job(everything)
    lost_s = _lay_out(attempts)
    incidents = _incidents(attempts, lost_s)
    total = merged([each for attempt in attempts for each in attempt.slices])
    time_s = {cause: round(total.time_s.get(cause, 0.0), 4) for cause in CAUSES}
    wall_s = sum(time_s.values())
    verdicts = {each.host: each for attempt in attempts for each in attempt.verdicts}
    return {
        "version": REPORT_VERSION,
        "program": attempts[-1].started.program if attempts else None,
        "outcome": attempts[-1].outcome if attempts else None,
        "wall_s": wall_s,
        "goodput": time_s["training"] / wall_s if wall_s else 0.0,
        "steps": total.steps,
        "time_s": time_s,
        "restarts": sum(attempt.outcome in ("failed", "killed") for attempt in attempts[:-1]),
        "suspends": sum(attempt.outcome == "suspended" for attempt in attempts),
        **{key: sum(a.account.checkpoints.get(phase, 0) for a in attempts) for key, phase in _COUNTS.items()},
        "incidents": incidents,
        "summary": _summary(incidents),
        "hosts": list(map(asdict, sorted(verdicts.values(), key=lambda each: each.state in _DOUBTFUL))),
        "now": _now(attempts[-1], history) if attempts else None,
        "stalls": [asdict(stall) for attempt in attempts for stall in attempt.stalls.values()],
        "stragglers": list(map(asdict, _stragglers(attempts))),
        "attempts": [_describe(attempt) for attempt in attempts],
        "timeline": _timeline(attempts),
        "notes": _notes(attempts, len(everything) - len(attempts), history.damaged_lines),
    }


def _attempts(history: History) -> list[_Attempt]:
    """Nodes that share a folder may each have written an event. The first of each holds."""
    found: dict[str, _Attempt] = {}
    for event in history.events:
        if isinstance(event, Started):
            found.setdefault(event.attempt, _Attempt(event))
        elif attempt := found.get(event.attempt):
            match event:
                case Progressed() if not attempt.ended:
                    attempt.account = event.account
                case Ended() if attempt.outcome in ("running", "killed"):
                    attempt.account, attempt.ended = event.account, event
                case Stalled():
                    attempt.stalls[event.time] = event.incident
                case Diverged():
                    attempt.divergences[event.time] = event.incident
                case Judged():
                    attempt.verdicts.append(event.verdict)
                case Straggled():
                    attempt.stragglers.append(event.straggler)
                case Checkpointed():
                    attempt.checkpoints[event.phase, event.step] = event.time
    live = history.live
    for name, attempt in found.items():
        if not attempt.ended and live and live.attempt == name:
            attempt.account = live.account
            attempt.ended = None if history.is_running else files.killed(live)
        elif not attempt.ended:
            incident = Incident(attempt.end, "lost", "the log does not say how this attempt ended")
            attempt.ended = Ended(attempt.end, name, "killed", attempt.account, incident)
    return list(found.values())


def _last_job(attempts: list[_Attempt]) -> list[_Attempt]:
    """A run that starts afresh is another job if the last one had succeeded, or ran another program."""
    for index in range(len(attempts) - 1, 0, -1):
        earlier, attempt = attempts[index - 1 : index + 1]
        is_over = earlier.outcome == "succeeded" or earlier.started.program != attempt.started.program
        if is_over and (attempt.account.resumed_after or 0) <= 0:
            return attempts[index:]
    return attempts


def _lay_out(attempts: list[_Attempt]) -> list[float]:
    """Fills in each attempt's slices, and returns what its end has cost."""
    runs = [
        cost.Run(each.account, max(each.start - earlier.end, 0.0) if earlier else 0.0, each.incident)
        for earlier, each in zip([None, *attempts], attempts, strict=False)
    ]
    slices, lost_s = cost.charge(runs)
    for attempt, own in zip(attempts, slices, strict=True):
        attempt.slices = own
    return lost_s


def _incidents(attempts: list[_Attempt], lost_s: list[float]) -> list[dict[str, Any]]:
    found = []
    for attempt, each_s in zip(attempts, lost_s, strict=True):
        found += [{**asdict(each), "lost_s": 0.0} for each in attempt.divergences.values()]
        if incident := attempt.incident:
            found.append({**asdict(incident), "lost_s": round(each_s, 4)})
    return found


def _summary(incidents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """By host, rank and error, the costliest first. Errors that differ only in their particulars are one."""
    rows: dict[object, dict[str, Any]] = {}
    for number, each in enumerate(incidents, 1):
        error = each["message"].partition("\n")[0][:_LONGEST_ERROR]
        who = {key: each[key] for key in ("host", "rank", "kind")}
        new = {**who, "error": error, "count": 0, "lost_s": 0.0, "first_incident": number}
        row = rows.setdefault((*who.values(), without_particulars(error)), new)
        row.update(count=row["count"] + 1, lost_s=round(row["lost_s"] + each["lost_s"], 4))
    return sorted(rows.values(), key=lambda row: -row["lost_s"])


def _stragglers(attempts: list[_Attempt]) -> list[Straggler]:
    found: dict[tuple[int, str], Straggler] = {}
    for attempt in attempts:
        for key, each in {
            (s.rank, s.host): s for s in (*attempt.stragglers, *attempt.account.stragglers)
        }.items():
            earlier = found.get(key, replace(each, lost_s=0.0))
            found[key] = replace(
                each,
                is_current=each.is_current and attempt is attempts[-1],
                first_step=earlier.first_step,
                lost_s=round(earlier.lost_s + each.lost_s, 3),
            )
    return sorted(found.values(), key=lambda each: (-each.lost_s, -each.slowdown))


def _now(attempt: _Attempt, history: History) -> dict[str, Any]:
    """The last attempt, as of its latest word."""
    account, live = attempt.account, None if attempt.ended else history.live
    stall = attempt.open_stall if live else None
    return {
        "time": attempt.end,
        "state": "hanging"
        if stall and live and live.state in ("stalled", "starting")
        else live.state
        if live
        else attempt.outcome,
        "stalled_s": account.slices[-1].time_s.get("stalled", 0.0) if live and account.slices else 0.0,
        "stall": stall and asdict(stall),
        "step": account.step,
        "step_time_s": account.step_time_s,
        "loss": account.loss or None,
    }


def _describe(attempt: _Attempt) -> dict[str, Any]:
    account = attempt.account
    return {
        "start": attempt.start,
        "end": attempt.end,
        "outcome": attempt.outcome,
        "nodes": attempt.started.nodes,
        "ranks": attempt.started.ranks,
        "first_step": account.resumed_after + 1
        if account.steps and account.resumed_after is not None
        else None,
        "last_step": account.step,
        "step_time_s": account.step_time_s,
        "checkpoints": [
            {"time": at, "phase": phase, "step": step} for (phase, step), at in attempt.checkpoints.items()
        ],
    }


def _timeline(attempts: list[_Attempt]) -> list[dict[str, Any]]:
    spans = []
    for attempt in attempts:
        at = attempt.end - sum(merged(attempt.slices).time_s.values())
        for each in attempt.slices:
            end = at + sum(each.time_s.values())
            step_time_s = each.steps_s / each.steps if each.steps and each.steps_s else None
            spans.append(
                {
                    "start": at,
                    "end": end,
                    "time_s": each.time_s,
                    "step_time_s": step_time_s,
                    "loss": each.loss,
                }
            )
            at = end
    return spans


def _notes(attempts: list[_Attempt], earlier_attempts: int, damaged_lines: int) -> list[str]:
    """Every way in which the figures may mislead."""
    stepped = [attempt for attempt in attempts if attempt.account.steps]
    overlaps = any(b.start < a.end - 5 for a, b in zip(attempts, attempts[1:], strict=False))  # noqa: RUF007
    notes = {
        "No step was counted, so goodput is unknown and the time counts as starting. If the script has no torch optimizer, "
        "or runs behind --no-python, call hf_spawn.progress() after each step.": attempts and not stepped,
        "The script's steps have no known numbers, so steps that a restart repeated count as training, not "
        "as redone. Call hf_spawn.progress(step).": len(stepped) > 1
        and any(each.account.place is None for each in stepped[stepped[0].account.may_have_resumed :]),
        "No wait for other ranks was timed on the device, so a straggler may have gone unnamed.": any(
            each.started.device != "cpu" and each.started.ranks > 1 and not each.account.has_timed_device
            for each in stepped
        ),
        "Some attempts overlap, and their times are added up. Give each job a --log-dir of its own.": overlaps,
        f"{earlier_attempts} attempts of earlier jobs in this folder are left out.": earlier_attempts,
        f"{damaged_lines} lines of {files.EVENTS_FILE} are damaged, and were skipped.": damaged_lines,
    }
    return [note for note, applies in notes.items() if applies]
