"""Where an attempt's time went, from one rank's steps, in a bounded number of slices."""

import copy
import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hf_spawn._history.events import Slice

_MOST_SLICES = 100
_FIRST_WIDTH_S = 0.25
_STEPS_TO_LEARN = 8  # the first steps are booked only once the usual step time is known
_SHORTEST_STALL_S = 1.0
_STALL_FACTOR = 3
# In the order of `Page.phases_s`. A snapshot is a save, and an evaluation is useful work.
_PHASE_CAUSES = ("saving", "restoring", "saving", "training")
_ACTIVITY_CAUSES = {
    "saving": "saving",
    "snapshotting": "saving",
    "restoring": "restoring",
    "compiling": "starting",
    "debugging": "waiting",
    "paused": "waiting",
    "rendezvous": "waiting",
}


@dataclass(frozen=True)
class StepTime:
    """A moment, with the steps and the seconds in each kind of phase up to it."""

    at: float
    steps: int = 0
    phases_s: Sequence[float] = (0.0,) * len(_PHASE_CAUSES)
    lag_s: float = 0.0  # of the device behind its host
    loss: float | None = None


@dataclass(frozen=True)
class _Interval:
    steps: int
    net_s: float  # without phases
    phases_s: Mapping[str, float]
    seen_s: Mapping[str, float]  # what the job was seen to do meanwhile, by cause
    is_first: bool
    loss: float | None


class Ledger:
    def __init__(self, began_at: float) -> None:
        self.longest_s = 0.0  # between two steps, without phases
        self.late_s = 0.0
        self._last = StepTime(began_at)
        self._seen: list[tuple[float, float, str]] = []
        self._recent_s: deque[float] = deque(maxlen=33)
        self._unbooked: list[_Interval] = []
        self._slices: list[Slice] = []
        self._width_s = _FIRST_WIDTH_S

    @property
    def step_time_s(self) -> float | None:
        return statistics.median_low(self._recent_s) if self._recent_s else None

    def saw(self, activity: str, since: float, until: float) -> None:
        """Something outside the rank's own phases explains this time."""
        cause = _ACTIVITY_CAUSES.get(activity, "training")
        if self._seen and self._seen[-1][1:] == (since, cause):
            since = self._seen.pop()[0]
        self._seen.append((since, until, cause))

    def stepped(self, step_times: Iterable[StepTime], ending_at: float = math.inf) -> None:
        """`ending_at` is when something began to end the attempt, which can set a hung rank free."""
        for end in step_times:
            interval = self._until(end)
            if end.at > ending_at and not interval.is_first:
                useful_s = interval.steps * (self.step_time_s or 0.0) + interval.phases_s["training"]
                self.late_s += max(end.at - self._last.at - useful_s, 0.0)
            self._last = end
            self._seen = [span for span in self._seen if span[1] > end.at]
            self._unbooked.append(interval)
            if not interval.is_first and end.at <= ending_at:
                self._recent_s.append(interval.net_s / interval.steps)
                if not interval.seen_s.keys() - {"training"}:
                    others_s = (interval.steps - 1) * (self.step_time_s or 0.0)
                    # A host that has run ahead takes no step until its device has caught up.
                    self.longest_s = max(self.longest_s, interval.net_s - others_s + end.lag_s)
        if len(self._recent_s) >= _STEPS_TO_LEARN:
            self._book()

    def slices(self, now: StepTime, outcome: str = "running") -> list[Slice]:
        """All of the time up to `now`. What the time since the last step was depends on how it ended."""
        ledger = copy.copy(self)
        ledger._slices, ledger._unbooked = list(self._slices), list(self._unbooked)
        ledger._book()
        tail = self._until(now)
        if tail.is_first:
            cause = "starting"
        elif outcome == "running":
            cause = "stalled" if _is_stall(tail.net_s, self.step_time_s or tail.net_s) else "training"
        else:
            cause = "stalled" if outcome == "failed" else "waiting"
        time_s = defaultdict(float, tail.phases_s)
        # What the job was busy with when it failed came to nothing.
        seen_s = {c: s for c, s in tail.seen_s.items() if outcome != "failed" or c == "waiting"}
        time_s[cause] += _explain(tail.net_s, seen_s, time_s)
        return [_rounded(each) for each in (*ledger._slices, Slice(time_s))]

    def _until(self, end: StepTime) -> _Interval:
        last = self._last
        phases_s: dict[str, float] = defaultdict(float)
        for cause, now_s, before_s in zip(_PHASE_CAUSES, end.phases_s, last.phases_s, strict=True):
            phases_s[cause] += max(now_s - before_s, 0.0)
        seen_s: dict[str, float] = defaultdict(float)
        for since, until, cause in self._seen:
            if (overlap_s := min(until, end.at) - max(since, last.at)) > 0:
                seen_s[cause] += overlap_s
        net_s = max(end.at - last.at - sum(phases_s.values()), 0.0)
        return _Interval(end.steps - last.steps, net_s, phases_s, seen_s, last.steps == 0, end.loss)

    def _book(self) -> None:
        step_time_s = self.step_time_s or 0.0
        for interval in self._unbooked:
            time_s = defaultdict(float, interval.phases_s)
            steps_s = min(interval.net_s, step_time_s * interval.steps)
            excess_s = interval.net_s - steps_s
            # The launcher begins to look only once a step is late, so it sees less than there was.
            scales = not interval.is_first and sum(interval.seen_s.values()) > excess_s / 2
            rest_s = _explain(excess_s, interval.seen_s, time_s, scales)
            if interval.is_first:
                time_s["starting"] += rest_s
            elif _is_stall(steps_s + rest_s, steps_s):
                time_s["stalled"] += rest_s
            else:
                steps_s += rest_s
            if interval.is_first or rest_s + steps_s < interval.net_s - self._width_s or time_s["stalled"]:
                self._append(Slice(time_s))  # apart from the step, so that the timeline shows the order
                time_s = defaultdict(float)
            time_s["training"] += steps_s
            self._append(Slice(time_s, interval.steps, steps_s, interval.loss))
        self._unbooked.clear()

    def _append(self, new: Slice) -> None:
        _add(self._slices, new, self._width_s)
        while len(self._slices) > _MOST_SLICES:
            self._width_s *= 1.5
            earlier, self._slices = self._slices, []
            for each in earlier:
                _add(self._slices, each, self._width_s)


def _is_stall(took_s: float, usual_s: float) -> bool:
    return took_s > max(_STALL_FACTOR * usual_s, usual_s + _SHORTEST_STALL_S)


def _explain(
    total_s: float, seen_s: Mapping[str, float], time_s: dict[str, float], scales: bool = False
) -> float:
    """Books as much of `total_s` as was seen, or all of it if it `scales`. Returns the rest."""
    all_seen_s = sum(seen_s.values())
    explained_s = total_s if scales else min(total_s, all_seen_s)
    for cause, each_s in seen_s.items():
        time_s[cause] += explained_s * each_s / all_seen_s
    return total_s - explained_s


def _add(slices: list[Slice], new: Slice, width_s: float) -> None:
    if slices and sum(slices[-1].time_s.values()) + sum(new.time_s.values()) <= width_s:
        new = merged([slices.pop(), new])
    slices.append(new)


def merged(slices: Sequence[Slice]) -> Slice:
    time_s: dict[str, float] = {}
    for each in slices:
        for cause, each_s in each.time_s.items():
            time_s[cause] = time_s.get(cause, 0.0) + each_s
    loss = next((each.loss for each in reversed(slices) if each.loss is not None), None)
    return Slice(time_s, sum(each.steps for each in slices), sum(each.steps_s for each in slices), loss)


def _rounded(each: Slice) -> Slice:
    time_s = {cause: round(each_s, 4) for cause, each_s in each.time_s.items() if each_s >= 5e-5}
    return Slice(time_s, each.steps, round(each.steps_s, 4), each.loss)
