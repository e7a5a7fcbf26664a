"""From a history to the answer: where the time went, and what each incident cost."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from hf_spawn._history import files
from hf_spawn._history.events import (
    CAUSES,
    AttemptTotals,
    Checkpointed,
    Ended,
    Incident,
    Progressed,
    Slice,
    Stalled,
    Started,
    Straggled,
    Straggler,
)
from hf_spawn._history.files import History
from hf_spawn._history.ledger import merged

REPORT_VERSION = 1
_COUNTS = {"saves": "saving", "snapshots": "snapshotting", "restores": "restoring"}


@dataclass
class _Attempt:
    started: Started
    account: AttemptTotals = field(default_factory=AttemptTotals)
    ended: Ended | None = None
    stalls: dict[float, Incident] = field(default_factory=dict)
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
    def _length_s(self) -> float:
        return sum(merged(self.account.slices).time_s.values())


def read_report(log_dir: str | os.PathLike[str]) -> dict[str, Any]:
    """The document of `hf-watch report --json`. Raises FileNotFoundError where a folder has no history."""
    return report(files.read_history(Path(log_dir)))


def report(history: History) -> dict[str, Any]:
    everything = _attempts(history)
    attempts = _last_job(everything)
    _lay_out(attempts)
    total = merged([each for attempt in attempts for each in attempt.slices])
    time_s = {cause: round(total.time_s.get(cause, 0.0), 4) for cause in CAUSES}
    wall_s = sum(time_s.values())
    stragglers = {(s.rank, s.host): s for a in attempts for s in (*a.stragglers, *a.account.stragglers)}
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
        "incidents": _incidents(attempts),
        "stalls": [asdict(stall) for attempt in attempts for stall in attempt.stalls.values()],
        "stragglers": [asdict(each) for each in sorted(stragglers.values(), key=lambda s: -s.slowdown)],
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


def _lay_out(attempts: list[_Attempt]) -> None:
    reached = -math.inf
    for earlier, attempt in zip([None, *attempts], attempts, strict=False):
        if earlier and (gap_s := attempt.start - earlier.end) > 0:
            attempt.slices.append(Slice({"waiting": gap_s}))
        first = attempt.account.resumed_after
        if attempt.account.steps and attempt.account.place is None:
            reached = -math.inf
        repeats = 0 if first is None else int(max(reached - first, 0))
        for each in attempt.account.slices:
            attempt.slices.append(_mark_redone(each, min(repeats, each.steps)))
            repeats = max(repeats - each.steps, 0)
        if attempt.account.steps and first is not None:
            reached = max(reached, first + attempt.account.steps)


def _mark_redone(each: Slice, repeats: int) -> Slice:
    if not repeats:
        return each
    share = repeats / each.steps
    training_s = each.time_s.get("training", 0.0)
    time_s = {**each.time_s, "training": training_s * (1 - share), "redone": training_s * share}
    return replace(each, time_s=time_s, steps=each.steps - repeats, steps_s=each.steps_s * (1 - share))


def _incidents(attempts: list[_Attempt]) -> list[dict[str, Any]]:
    """Each costs the time since its attempt's last step, and all that the next needs to get that far again."""
    incidents = []
    for attempt, later in zip(attempts, [*attempts[1:], None], strict=False):
        if attempt.ended and attempt.ended.incident:
            tail = attempt.slices[-1].time_s if attempt.slices and attempt.account.steps else {}
            lost_s = sum(each_s for cause, each_s in tail.items() if cause != "training")
            if attempt is attempts[0] and not attempt.account.steps:
                lost_s = attempt.end - attempt.start
            lost_s += _catching_up_s(later) if later else 0.0
            incidents.append({**asdict(attempt.ended.incident), "lost_s": round(lost_s, 4)})
    return incidents


def _catching_up_s(attempt: _Attempt) -> float:
    lost_s, has_stepped = 0.0, False
    for each in attempt.slices:
        causes = ("redone",) if has_stepped else ("redone", "waiting", "starting", "restoring")
        lost_s += sum(each.time_s.get(cause, 0.0) for cause in causes)
        has_stepped = has_stepped or bool(each.steps or "redone" in each.time_s)
    return lost_s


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
            spans.append({"start": at, "end": end, "time_s": each.time_s, "step_time_s": step_time_s})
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
