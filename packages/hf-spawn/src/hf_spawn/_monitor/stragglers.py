"""Names a rank that the others keep waiting for.

All ranks of a synchronous job take the same time for a step. What differs is their own share of it: the
time in which they do not wait. Each step gives each rank the logarithm of its share over the median rank's,
so a step that is long for everybody cancels out. A rank is named once the mean of these is both large and
far beyond what the job's own noise could produce.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hf_spawn._history.events import Straggler
from hf_spawn._protocol.status import RankStatus

_WINDOWS = (20, 26, 60, 120)  # steps; noisier jobs need the longer ones
_LEAST_SLOWDOWN = math.log(1.15)
_RECOVERED = math.log(1.07)
_LONGEST_RATIO = math.log(1.5)  # so that one long step begins no spell
_STANDARD_ERRORS = 5.5  # once in 50 million tries by chance
_LEAST_EXCESS_S = 0.002
_LEAST_SHARE = 0.05
_MOST_PENDING = 256
_MOST_NAMED = 32


@dataclass
class _Spell:
    """A rank's slow steps, by a cumulative sum: from where that left 0, up to its peak."""

    first_call: int
    last_call: int = 0
    lost_s: float = 0.0
    _sum: float = 0.0
    _peak: float = 0.0
    _excess_s: float = 0.0

    def add(self, call: int, ratio: float, excess_s: float) -> bool:
        """Whether the spell goes on."""
        self._sum += min(ratio, _LONGEST_RATIO) - _RECOVERED
        self._excess_s += excess_s
        if self._sum > self._peak:
            self._peak, self.last_call, self.lost_s = self._sum, call, self._excess_s
        return self._sum > 0


class Stragglers:
    def __init__(self) -> None:
        self.named: dict[int, Straggler] = {}
        self._pending: dict[int, dict[int, float]] = defaultdict(dict)
        self._done = 1  # the first step includes the start
        self._ratios: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOWS[-1]))
        self._spells: dict[int, _Spell] = {}
        self._earlier: dict[int, Straggler] = {}  # as of each rank's last recovery
        self._trend: dict[int, float] = defaultdict(float)
        self._typical_s: deque[float] = deque(maxlen=_WINDOWS[0])
        self._changes: deque[float] = deque(maxlen=_WINDOWS[-1])

    def observe(self, ranks: Sequence[RankStatus], step_time_s: float | None) -> list[Straggler]:
        """Those that have just become stragglers."""
        stepping = [rank for rank in ranks if rank.calls]
        for rank in stepping:
            for call, own_s in enumerate(rank.own_s, rank.timed - len(rank.own_s) + 1):
                if call > self._done and own_s is not None:
                    self._pending[call][rank.rank] = max(own_s, 1e-6)
        calls = [rank.timed for rank in stepping] or [0]
        self._done = max(self._done, min(calls), max(calls) - _MOST_PENDING)
        complete = [(call, self._pending.pop(call)) for call in sorted(self._pending) if call <= self._done]
        complete = [(call, step) for call, step in complete if len(step) > 1]
        for call, step in complete:
            self._add(call, step)
        if not complete or not step_time_s:
            return []
        # A running mean picks the few ranks that are worth the full test.
        suspects = [r for r in stepping if self._trend[r.rank] > _RECOVERED or r.rank in self.named]
        return [new for rank in suspects if (new := self._judge(rank, step_time_s))]

    def _add(self, call: int, own_s: dict[int, float]) -> None:
        ordered = sorted(own_s.values())
        middle = (len(ordered) - 1) // 2
        self._typical_s.append(ordered[middle])
        changes = []
        for rank, each_s in own_s.items():
            # The median of the other ranks: leaving this one out moves those above it down a place.
            others = [ordered[at + (each_s <= ordered[at])] for at in (len(ordered) // 2 - 1, middle)]
            ratio = math.log(each_s / statistics.fmean(others))
            spell = self._spells.setdefault(rank, _Spell(call))
            is_named = rank in self.named and self.named[rank].is_current
            if not spell.add(call, ratio, each_s - statistics.fmean(others)) and not is_named:
                del self._spells[rank]
            if ratios := self._ratios[rank]:
                changes.append(abs(ratio - ratios[-1]))
            ratios.append(ratio)
            self._trend[rank] += (ratio - self._trend[rank]) / 10
        if changes:
            self._changes.append(statistics.fmean(changes))

    def _judge(self, rank: RankStatus, step_time_s: float) -> Straggler | None:
        ratios = list(self._ratios[rank.rank])
        known = self.named.get(rank.rank)
        if known and known.is_current:
            if _trimmed_mean(ratios[-_WINDOWS[0] :]) < _RECOVERED:
                over = replace(self._with_cost(known, rank), is_current=False)
                self.named[rank.rank] = self._earlier[rank.rank] = over
                self._spells.pop(rank.rank, None)
                self._ratios[rank.rank].clear()
            else:
                since = _WINDOWS[0] + max((rank.step or 0) - known.step, 0)
                now = self._describe(rank, statistics.median(ratios[-since:]), step_time_s)
                self.named[rank.rank] = replace(now, step=known.step)
            return None
        # From step to step, so that a rank's steady lag does not count as noise. 1.128 is 2 / sqrt(pi).
        noise = _trimmed_mean(self._changes) / 1.128 if self._changes else math.inf
        for steps in (steps for steps in _WINDOWS if steps <= len(ratios)):
            mean = _trimmed_mean(ratios[-steps:])
            is_steady = statistics.median(ratios[-steps:]) > _RECOVERED
            if is_steady and mean > max(_LEAST_SLOWDOWN, _STANDARD_ERRORS * 1.1 * noise / math.sqrt(steps)):
                new = self._describe(rank, max(mean, statistics.median(ratios[-steps:])), step_time_s)
                matters = new.lost_share >= max(_LEAST_SHARE, _LEAST_EXCESS_S / step_time_s)
                if matters and (known or len(self.named) < _MOST_NAMED):
                    self.named[rank.rank] = new
                    return new
        return None

    def _describe(self, rank: RankStatus, ratio: float, step_time_s: float) -> Straggler:
        excess_s = math.expm1(ratio) * statistics.median(self._typical_s)
        share = min(excess_s / step_time_s, -math.expm1(-ratio))
        found = Straggler(rank.rank, rank.host, round(math.exp(ratio), 2), round(share, 3), rank.step or 0)
        return self._with_cost(found, rank)

    def _with_cost(self, found: Straggler, rank: RankStatus) -> Straggler:
        spell, earlier = self._spells.get(rank.rank), self._earlier.get(rank.rank)
        if not spell:
            return found
        offset = (rank.step or 0) - rank.calls
        return replace(
            found,
            first_step=earlier.first_step if earlier else spell.first_call + offset,
            last_step=spell.last_call + offset,
            lost_s=round(spell.lost_s + (earlier.lost_s if earlier else 0.0), 3),
        )


def _trimmed_mean(values: Sequence[float]) -> float:
    """Without the highest and the lowest tenth: a save or a collection in one step says nothing."""
    cut = len(values) // 10
    return statistics.fmean(sorted(values)[cut : len(values) - cut])
