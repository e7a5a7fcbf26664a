"""Finds the step at which a job's loss stopped being finite, and who had that first. Pure."""

import math
from collections.abc import Sequence

from hf_spawn._protocol.status import RankStatus

_PATIENCE_S = 3.0  # for ranks that have yet to give their loss of that step


class Divergence:
    def __init__(self) -> None:
        self._told_up_to = -1
        self._waited_s = 0.0

    def observe(self, ranks: Sequence[RankStatus], elapsed_s: float) -> tuple[int, list[RankStatus]] | None:
        """The step and its ranks, once for each run of such steps. `elapsed_s` is infinite at the last look."""
        ranks = [rank for rank in ranks if rank.loss_step >= 0 or rank.calls <= 1]  # a stage may have no loss
        new = [rank for rank in ranks if rank.diverged_step > self._told_up_to]
        goes_on = any(not math.isfinite(rank.loss) for rank in ranks if rank not in new)
        if not new or goes_on:  # in which case it has only spread
            self._told_up_to = max([self._told_up_to, *(rank.diverged_step for rank in new)])
            return None
        step = min(rank.diverged_step for rank in new)
        self._waited_s += elapsed_s
        if self._waited_s < _PATIENCE_S and any(rank.loss_step < step for rank in ranks):
            return None
        self._told_up_to, self._waited_s = max(rank.diverged_step for rank in new), 0.0
        return step, [rank for rank in new if rank.diverged_step == step]
