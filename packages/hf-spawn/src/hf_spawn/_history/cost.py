"""Charges each lost second to the incident that caused it.

An incident costs the time from its attempt's last step to that attempt's end, the wait for the next attempt and its
start, and the steps that it threw away, whenever they are taken again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from hf_spawn._history.events import AttemptTotals, Incident, Slice
from hf_spawn._history.ledger import merged

_START = ("waiting", "starting", "restoring")


class Run(NamedTuple):
    account: AttemptTotals
    gap_s: float  # since the attempt before
    incident: Incident | None


def lost_at_end_s(account: AttemptTotals) -> float:
    tail = account.slices[-1].time_s if account.slices else {}
    return account.late_s + sum(each_s for cause, each_s in tail.items() if cause != "training")


def charge(runs: Sequence[Run]) -> tuple[list[list[Slice]], list[float]]:
    """Each attempt's slices, with the gap before it and redone steps marked; and what its end has cost."""
    laid_out, lost_s = [], [0.0] * len(runs)
    taken: list[tuple[int, int]] = []  # attempts and the last step of each, the latest first; the steps rise
    for index, (account, gap_s, incident) in enumerate(runs):
        slices = list(account.slices)
        if account.steps:
            start_s, lost_s[index] = _start_s(account), lost_at_end_s(account)
            if account.place is None:
                taken = []
            if account.resumed_after is not None:
                slices = list(_redo(slices, account.resumed_after, taken, lost_s))
                last = account.resumed_after + account.steps
                taken = [(index, last), *(each for each in taken if each[1] > last)]
        else:  # what went beyond a usual start is not the last incident's doing
            whole_s = sum(merged(slices).time_s.values())
            usual_s = _usual_start_s([*runs[index:], *reversed(runs[:index])])
            start_s = min(whole_s, account.launched_s + (usual_s or 0.0))
            if usual_s is not None and not incident:
                start_s = whole_s
            lost_s[index] = whole_s - start_s
            if incident and (usual_s is not None or incident.kind == "hang"):
                slices = _stalled_at_end(slices, lost_s[index])
        if index:
            lost_s[index - 1] += gap_s + start_s
        laid_out.append([Slice({"waiting": gap_s}), *slices] if gap_s else slices)
    return laid_out, lost_s


def _start_s(account: AttemptTotals) -> float:
    first = next(index for index, each in enumerate(account.slices) if each.steps)
    time_s = merged(account.slices[: first + 1]).time_s
    return sum(time_s.get(cause, 0.0) for cause in _START)


def _usual_start_s(runs: Sequence[Run]) -> float | None:
    """From the start of the ranks, in the first of these that took a step."""
    starts = (_start_s(run.account) - run.account.launched_s for run in runs if run.account.steps)
    return next((max(each_s, 0.0) for each_s in starts), None)


def _stalled_at_end(slices: list[Slice], stalled_s: float) -> list[Slice]:
    time_s = merged(slices).time_s
    stalled_s = min(stalled_s, starting_s := time_s.get("starting", 0.0))
    return [Slice({**time_s, "starting": starting_s - stalled_s}), Slice({"stalled": stalled_s})]


def _redo(
    slices: list[Slice], step: int, taken: list[tuple[int, int]], lost_s: list[float]
) -> Iterator[Slice]:
    """A step that is taken again, with its save, is charged to the last attempt that had got that far."""
    for each in slices:
        steps, repeats = max(each.steps, 1), 0  # a slice without steps has the long save before the next
        training_s = each.time_s.get("training", 0.0) if each.steps else 0.0
        for owner, last in taken if each.steps or each is not slices[-1] else ():
            count = max(min(last - step, steps) - repeats, 0)
            lost_s[owner] += (training_s + each.time_s.get("saving", 0.0)) * count / steps
            repeats += count
        step += each.steps
        if not (repeats and each.steps):
            yield each
            continue
        share = repeats / steps
        time_s = {**each.time_s, "training": training_s * (1 - share), "redone": training_s * share}
        yield replace(each, time_s=time_s, steps=steps - repeats, steps_s=each.steps_s * (1 - share))
