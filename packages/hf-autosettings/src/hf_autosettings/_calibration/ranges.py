"""How far off a prediction may be: on a cluster that no fit has seen, and on the user's own."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hf_autosettings._calibration.scores import contenders
from hf_autosettings._calibration.table import Batch, Table
from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._spec.columns import Array
from hf_autosettings._spec.profile import ANY, Profile, error_key

_COVERAGE, _MOST_COVERAGE = 0.8, 0.95
_LEAST_ERROR = 0.05
# A fit flatters itself on its own few runs, so the range of an unseen cluster counts as this many more.
_UNSEEN_RUNS = 2


class Misses(NamedTuple):
    """Of one batch's contenders."""

    table: Table
    batch: Batch
    errors: Array  # The least range that holds each.
    on_one_node: Array

    @property
    def case(self) -> tuple[str, str, bool]:
        return self.batch.device.name, self.batch.framework.name, bool(self.batch.model.experts)


def misses_of(tables: Sequence[Table], estimates: Sequence[Estimates]) -> Iterator[Misses]:
    for table, predicted in zip(tables, estimates, strict=True):
        errors = np.expm1(np.abs(np.log(predicted.step_time_s / table.measured["step_time_s"])))
        close = contenders(table)
        for batch in table.batches:
            if (kept := close[batch.rows]).any():
                yield Misses(table, batch, errors[batch.rows[kept]], _on_one_node(batch)[kept])


def expected_errors(batch: Batch, profile: Profile) -> Array:
    """For each row, what a search would state."""
    case = batch.device, batch.framework.name, bool(batch.model.experts)
    on_one, on_more = (profile.time_error(*case, narrowly)[0] for narrowly in (True, False))
    return np.where(_on_one_node(batch), on_one, on_more)


def _on_one_node(batch: Batch) -> Array:
    return np.asarray(batch.layouts.devices <= batch.layouts.devices_per_node)


def unseen_ranges(misses: Sequence[Misses]) -> dict[str, float]:
    """From fits that left each table out. All cases share them, since one source says nothing of the next."""
    # The next source may be worse than all of these (hierarchical conformal prediction).
    coverage = min(_COVERAGE * (1 + 1 / len({id(each.table) for each in misses})), _MOST_COVERAGE)
    ranges: dict[str, float] = {}
    error = _LEAST_ERROR
    for has_experts in (False, True):  # Experts get no less than dense models.
        if alike := [each for each in misses if each.case[2] == has_experts]:
            error = max(error, _quantile(_joined(alike, [id(each.table) for each in alike]), coverage))
            cases = {(ANY, ANY, has_experts), *(each.case for each in alike)}
            ranges |= {error_key(*case): error for case in cases}
    return ranges


def own_ranges(
    misses: Sequence[Misses], before: Profile, unexplained: Sequence[Misses], *, is_guess: bool
) -> Iterator[tuple[str, float, float]]:
    """For each case: its key, its range, and the error on the runs, which a fit has seen.

    With too few runs to tell causes apart, the fit is a guess. Then the `unexplained` misses from before it
    still count, and a range that an earlier guess has widened stays as wide.
    """
    for case in dict.fromkeys(each.case for each in misses):
        own = [each for each in misses if each.case == case]
        by_model = _joined(own, [each.batch.model for each in own])
        seen = _quantile(by_model, _COVERAGE)
        runs = sum(np.sqrt(len(errors)) for errors in by_model)  # A model's runs are far from independent.
        unseen = before.unseen_error(own[0].batch.device, case[2])
        doubt = max([seen, *(each.errors.max() for each in unexplained if each.case == case)])
        error = float(np.sqrt((_UNSEEN_RUNS * unseen**2 + runs * doubt**2) / (_UNSEEN_RUNS + runs)))
        key = error_key(*case, on_one_node=all(each.on_one_node.all() for each in own))
        if is_guess and before.errors.get(key, 0) > unseen:
            error = max(error, before.errors[key])
        yield key, max(error, _LEAST_ERROR), seen


def _joined(misses: Sequence[Misses], owners: Sequence[object]) -> list[Array]:
    groups: dict[object, list[Array]] = {}
    for each, owner in zip(misses, owners, strict=True):
        groups.setdefault(owner, []).append(each.errors)
    return [np.concatenate(group) for group in groups.values()]


def _quantile(groups: Sequence[Array], share: float) -> float:
    """Each group counts alike, however many runs it has."""
    errors, weights = np.array(sorted((error, 1 / len(each)) for each in groups for error in each)).T
    return float(errors[np.searchsorted(weights.cumsum(), share * weights.sum())])
