"""The cost model's front door: time and memory for any number of layouts."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hf_autosettings._cost.memory import memory_of
from hf_autosettings._cost.step_time import step_time_of
from hf_autosettings._cost.workload import Workload
from hf_autosettings._model.model import Model
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import Framework

# Enough rows to hide Python's overhead, and few enough to stay in the processor's cache.
_ROWS_AT_ONCE = 32_768
_LARGE_BLOCK_BYTES = 30 * 2**20


@dataclass(frozen=True)
class Estimates:
    step_time_s: Array
    allocated_gib: Array
    needed_gib: Array
    fits: Array
    safe: Array  # It fits, with the cost model's margins.


@dataclass(frozen=True)
class CostModel:
    model: Model
    device: Device
    framework: Framework
    constants: Constants
    free_gib: float = 0.0  # What a safe layout leaves.
    imbalance: float = 1.0  # Of the routing, at which a safe layout still fits.

    def workload(self, layouts: Layouts, every_stage: bool = False) -> Workload:
        return Workload(self.model, self.device, self.framework, layouts, every_stage)

    def estimate(self, layouts: Layouts) -> Estimates:
        time_s, allocated_gib, needed_gib = np.empty((3, len(layouts)))
        safe = np.empty(len(layouts), dtype=bool)
        for rows, load in self._batches(layouts):
            memory = memory_of(load, self.constants)
            allocated_gib[rows], needed_gib[rows] = memory.allocated_gib, memory.needed_gib
            safe[rows] = self._is_safe(memory.needed_gib, load.routed_unevenly(self.imbalance))
            time_s[rows] = step_time_of(load, self.constants).total_s
        return Estimates(time_s, allocated_gib, needed_gib, needed_gib <= self.device.memory_gib, safe)

    def is_safe(self, layouts: Layouts) -> Array:
        safe = np.empty(len(layouts), dtype=bool)
        for rows, load in self._batches(layouts):
            needed_gib = memory_of(load, self.constants).needed_gib
            safe[rows] = self._is_safe(needed_gib, load.routed_unevenly(self.imbalance))
        return safe

    def fewest_recomputed(self, layouts: Layouts, enough: Array, safely: Array) -> Array:
        """The fewest recomputed layers of a chunk with which each layout fits, or is safe, given enough."""
        fewest = enough.copy()
        for rows, load in self._batches(layouts):
            too_few, uneven = np.full_like(fewest[rows], -1), load.routed_unevenly(self.imbalance)
            while np.any(is_open := fewest[rows] - too_few > 1):
                middle = (too_few + fewest[rows] + 1) // 2
                needed_gib = memory_of(load.recomputing(middle), self.constants).needed_gib
                safe = self._is_safe(needed_gib, uneven and uneven.recomputing(middle))
                will_do = np.where(safely[rows], safe, needed_gib <= self.device.memory_gib) | ~is_open
                fewest[rows], too_few = (
                    np.where(will_do, middle, fewest[rows]),
                    np.where(will_do, too_few, middle),
                )
        return fewest

    def _is_safe(self, needed_gib: Array, uneven: Workload | None) -> Array:
        safe = needed_gib + self.free_gib <= self.device.memory_gib
        if uneven and safe.any():
            safe &= memory_of(uneven, self.constants).needed_gib <= self.device.memory_gib
        return safe

    def _batches(self, layouts: Layouts) -> Iterator[tuple[slice, Workload]]:
        # Freeing one large block makes glibc keep freed memory, instead of faulting in every temporary anew.
        np.empty(_LARGE_BLOCK_BYTES, dtype=np.uint8)
        for start in range(0, len(layouts), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield rows, self.workload(layouts.take(rows))
