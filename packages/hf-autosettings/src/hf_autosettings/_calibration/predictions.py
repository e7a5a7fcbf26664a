"""The cost model's answer for each row of a runs table."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

import numpy as np

from hf_autosettings._calibration.table import Batch, Table
from hf_autosettings._cost.estimate import CostModel, Estimates
from hf_autosettings._input.errors import InputError
from hf_autosettings._search.evaluate import evaluate_best
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Space
from hf_autosettings._spec.columns import JOB_COLUMNS
from hf_autosettings._spec.layout import encode
from hf_autosettings._spec.profile import Profile

_MOST_SEARCHES = 1000  # For one table. Each takes up to a tenth of a second.


@dataclass(frozen=True)
class Predictions(Estimates):
    """NaN, and no fit, where a row is refused."""

    choices: dict[int, str]  # By row: what was taken for the dimensions that it leaves open.


def estimate_table(table: Table, profile_of: Callable[[Batch], Profile]) -> Predictions:
    time_s, allocated_gib, needed_gib = np.full((3, len(table)), np.nan)
    fits, safe = np.zeros((2, len(table)), dtype=bool)
    whole = Predictions(time_s, allocated_gib, needed_gib, fits, safe, {})

    def fill(rows: object, part: Estimates) -> None:
        for name, column in vars(part).items():
            getattr(whole, name)[rows] = column

    for batch in table.batches:
        profile = profile_of(batch)
        constants = profile.constants(batch.device, batch.framework)
        fill(
            batch.rows,
            CostModel(batch.model, batch.device, batch.framework, constants).estimate(batch.layouts),
        )
        for at in np.flatnonzero(np.isin(batch.rows, list(table.left_open))).tolist():
            row = int(batch.rows[at])
            names, layout = table.left_open[row], batch.layouts.row(at)
            best = (
                _best_completion(batch, at, names, profile) if len(whole.choices) < _MOST_SEARCHES else None
            )
            if best:
                fill([row], best.estimates)
                layout = best.layouts.row(0)
            values = " ".join(f"{name}={getattr(layout, name)}" for name in names)
            whole.choices[row] = (
                f"Not stated, so taken {'as a search would' if best else 'as the defaults'}: {values}."
            )
    return whole


def _best_completion(batch: Batch, at: int, names: list[str], profile: Profile) -> Space | None:
    one = batch.layouts.take(np.array([at]))
    columns = {name: getattr(one, name).item() for name in JOB_COLUMNS}
    pins = {name: [encode(name, value)] for name, value in asdict(one.row(0)).items() if name not in names}
    if "recompute" in names:
        pins = {name: pin for name, pin in pins.items() if not name.startswith("recompute") or any(pin)}
    try:
        job = Job(
            batch.model,
            device=batch.device,
            devices=one.devices.item(),
            framework=batch.framework.name,
            profile=profile,
            min_free_gib=0,  # Published runs are tuned to the edge.
            **columns,
        )
        best = evaluate_best(Problem.of(job), pins, top=1)
    except InputError:
        return None
    return best.picks if best else None
