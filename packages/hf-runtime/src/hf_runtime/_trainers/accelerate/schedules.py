"""Accelerate advances a prepared scheduler once for each rank, so its count depends on their number."""

import math
from collections.abc import Callable
from typing import Any

from hf_runtime._trainers.patch import around
from hf_runtime._trainers.schedules import Schedule


class PacedScheduler:
    def __init__(self, prepared: Any, ranks: int) -> None:
        self._schedule = Schedule.of(getattr(prepared, "scheduler", None))
        self._prepared = prepared
        self._usual = self._pace = 1.0 if getattr(prepared, "split_batches", True) else float(ranks)
        self._owed = 0.0
        if not getattr(prepared, "step_with_optimizer", False):
            self._schedule = None
        if self._schedule:
            around(prepared, "step", self._step)

    def state(self) -> dict[str, Any]:
        return {
            "schedule": self._schedule and self._schedule.fingerprint,
            "pace": self._pace,
            "owed": self._owed,
        }

    def load(
        self, state: dict[str, Any], ranks: int, growth: float | None, warn: Callable[..., None]
    ) -> None:
        """`growth` is that of the samples in a step, or None if ranks and batches are as they were."""
        if self._schedule is None:
            return
        then = state.get("pace", 1 if self._prepared.split_batches else ranks)
        self._pace, self._owed = then, state.get("owed", 0.0)
        if growth is None:
            return
        count = self._schedule.scheduler.last_epoch
        if state.get("schedule") == self._schedule.fingerprint:
            self._pace = then * growth
            warn(
                "The learning-rate schedule advanced by %g in a step, and now by %g, which is as much for each sample.",
                then,
                self._pace,
            )
        else:
            same_step = count * self._usual / then
            counts = [same_step, same_step / growth, count]
            self._pace, self._owed = self._usual, 0.0
            self._schedule.carry_over(counts if "schedule" in state else counts[::-1], warn)

    def _step(self, original: Any, *args: Any, **kwargs: Any) -> None:
        prepared = self._prepared
        if math.isclose(self._pace, self._usual) or not prepared.gradient_state.sync_gradients:
            original(*args, **kwargs)
            return
        ticks, self._owed = divmod(self._owed + self._pace, 1)
        setting, prepared.split_batches = prepared.split_batches, True  # one tick for each call
        try:
            for _ in range(int(ticks)):
                if prepared.scheduler.last_epoch < getattr(prepared.scheduler, "total_steps", math.inf):
                    original(*args, **kwargs)
        finally:
            prepared.split_batches = setting
