"""Whether what a log measured rules out that the job ran in some other way than it says."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from hf_autosettings._cost.memory import memory_of
from hf_autosettings._logs.log import Log
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.device import GIB
from hf_autosettings._spec.layout import Layout

_TOLERANCE = 1.25
_CLEARLY_WORSE = 1.1


@dataclass(frozen=True)
class MemoryEvidence:
    run: Log
    problem: Problem

    @property
    def is_exact(self) -> bool:
        return bool(self.run.memory_gib and self.run.is_memory_steady)

    def allows(self, layout: Layout) -> bool:
        """A layout must agree with the logged memory nearly as well as the stated one, and must have fitted."""
        stated = self.run.setup.layout
        if self._range_gib(layout) == self._range_gib(stated):
            return True
        if self.run.memory_gib and self._miss(layout) > min(_TOLERANCE, _CLEARLY_WORSE * self._miss(stated)):
            return False
        peak_gib = float(self.problem.cost.estimate(self.problem.rows(layout)).allocated_gib[0])
        return self.is_exact or peak_gib < self.problem.job.device.memory_gib

    def _miss(self, layout: Layout) -> float:
        """The factor by which the logged memory lies outside what this layout would log."""
        (least, most), logged = self._range_gib(layout), self.run.memory_gib or 1
        return max(least / logged, logged / most, 1)

    def _range_gib(self, layout: Layout) -> tuple[float, float]:
        """A log may be of any stage, and of the first step, when the optimiser has no state yet."""
        cost = self.problem.cost
        kinds = memory_of(cost.workload(self.problem.rows(layout), every_stage=True), cost.constants).by_kind
        counted = [size for kind, size in kinds.items() if kind != "headroom" or self.run.is_memory_reserved]
        whole = reduce(np.add, counted)
        least = whole - kinds["optimizer"] * (not self.run.is_past_first_step)
        return float(least.min()) / GIB, float(whole.max()) / GIB
