"""How good predictions are. docs/reference/cost-model.md defines the scores."""

from dataclasses import dataclass

import numpy as np

from hf_autosettings._calibration.table import Table
from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._spec.columns import Array

_LEAST_RUNS_TO_RANK = 4


@dataclass(frozen=True)
class Scores:
    """Shares, from 0 to 1. None where the table has no rows to score."""

    table: str
    runs: int
    time_error: float | None
    memory_error: float | None
    fit: float | None
    regret_at_1: float | None
    regret_at_5: float | None
    refused: int = 0  # Rows that could not be predicted, and are in no score.


def timed(table: Table) -> Array:
    return np.asarray((table.status == "ok") & ~np.isnan(table.measured["step_time_s"]))


def contenders(table: Table) -> Array:
    """The runs within twice their group's fastest."""
    time_s = np.where(timed(table), table.measured["step_time_s"], np.inf)
    fastest = np.full(len(table), np.inf)
    np.minimum.at(fastest, table.group, time_s)
    return np.asarray(timed(table) & (time_s <= 2 * fastest[table.group]))


def time_errors(table: Table, predicted: Estimates) -> Array:
    return np.asarray(np.abs(predicted.step_time_s / table.measured["step_time_s"] - 1))


def score(table: Table, predicted: Estimates) -> Scores:
    close = contenders(table)
    sized = close | ((table.status == "ok") & ~timed(table))
    memory = np.abs(predicted.allocated_gib / table.measured["peak_allocated_gib"] - 1)[sized]
    judged = np.isin(table.status, ("ok", "oom"))
    right = (predicted.fits == (table.status == "ok"))[judged]
    return Scores(
        table.name,
        len(table),
        time_error=_median(time_errors(table, predicted)[close]),
        memory_error=_median(memory[~np.isnan(memory)]),
        fit=float(right.mean()) if len(right) else None,
        regret_at_1=_regret(table, predicted, 1),
        regret_at_5=_regret(table, predicted, 5),
        refused=len(table.problems),
    )


def _median(values: Array) -> float | None:
    return float(np.median(values)) if len(values) else None


def _regret(table: Table, predicted: Estimates, k: int) -> float | None:
    time_s = np.where(timed(table), table.measured["step_time_s"], np.inf)
    order = np.lexsort((predicted.step_time_s, ~predicted.fits, table.group))
    order = order[(timed(table) | (table.status == "oom"))[order]]
    regrets = [
        1 - time_s[rows].min() / time_s[rows[:k]].min()
        for rows in np.split(order, np.flatnonzero(np.diff(table.group[order])) + 1)
        if np.isfinite(time_s[rows]).sum() >= _LEAST_RUNS_TO_RANK
    ]
    return float(np.mean(regrets)) if regrets else None
