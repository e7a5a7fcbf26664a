"""`predict`, `validate` and `calibrate`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hf_autosettings._calibration.fit import Evidence, fit, fits_without
from hf_autosettings._calibration.predictions import estimate_table
from hf_autosettings._calibration.ranges import Misses, expected_errors, misses_of, own_ranges, unseen_ranges
from hf_autosettings._calibration.runs import read_runs
from hf_autosettings._calibration.scores import Scores, score, timed
from hf_autosettings._calibration.table import NUMERIC, Batch, Table, read_table
from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._input.errors import InputError, unknown_name
from hf_autosettings._input.files import PathLike
from hf_autosettings._spec.columns import Array
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.profile import Profile, load_profile, time_range_s

log = logging.getLogger("hf_autosettings")

PREDICTED: dict[str, type] = {
    "predicted_step_time_s": float,
    "predicted_peak_allocated_gib": float,
    "predicted_fits": int,
    "predicted_note": str,
    "predicted_step_time_low_s": float,
    "predicted_step_time_high_s": float,
}
HOLD_OUTS: dict[str, Callable[[Table, Batch], object]] = {
    "model": lambda table, batch: batch.model,
    "table": lambda table, batch: id(table),
}
_POOR_FIT = 0.5
_TELLING_LAYOUTS = 3  # Fewer cannot tell one cause of a gap from another.


def predicted_rows(
    path: PathLike, profile: Profile | PathLike | None
) -> tuple[list[str], Iterator[tuple[str, ...]]]:
    """The header and the rows. Predictions already in the table are replaced."""
    table, loaded = read_table(path), load_profile(profile)
    estimates = estimate_table(table, lambda _: loaded)
    kept = [at for at, name in enumerate(table.sheet.header) if name.lower() not in PREDICTED]
    bounds = time_range_s(estimates.step_time_s, _expected_errors(table, loaded))
    figures = (estimates.step_time_s, estimates.allocated_gib, estimates.fits, *bounds)
    texts, notes = [list(map("{:.6g}".format, each.tolist())) for each in figures], [""] * len(table)
    for row in table.notes.keys() | estimates.choices.keys():
        notes[row] = " ".join([*table.notes.get(row, ()), estimates.choices.get(row, "")]).strip()
    for row, problem in table.problems.items():
        notes[row] = f"Not predicted: {problem}"
        for column in texts:
            column[row] = ""
    columns = [*(table.sheet.columns[at] for at in kept), *texts[:3], notes, *texts[3:]]
    return [*(table.sheet.header[at] for at in kept), *PREDICTED], zip(*columns, strict=True)


def _expected_errors(table: Table, profile: Profile) -> Array:
    errors = np.zeros(len(table))
    for batch in table.batches:
        errors[batch.rows] = expected_errors(batch, profile)
    return errors


def predict(table: PathLike, *, profile: Profile | PathLike | None = None) -> list[dict[str, Any]]:
    """The table's rows, each with its predictions and a note added. Known numeric columns are numbers, or None if blank.

    A row that cannot be predicted has None for them, and the note says why.
    """
    return list(typed_rows(*predicted_rows(table, profile)))


def typed_rows(header: list[str], rows: Iterable[tuple[str, ...]]) -> Iterator[dict[str, Any]]:
    numeric = NUMERIC | {name: kind for name, kind in PREDICTED.items() if kind is not str}

    def value(name: str, cell: str) -> object:
        try:
            return cell if name not in numeric else numeric[name](cell) if cell else None
        except ValueError:  # The row's note says so.
            return cell

    return ({name: value(name, cell) for name, cell in zip(header, row, strict=True)} for row in rows)


def held_out_profiles(tables: Sequence[Table], hold_out: str) -> Callable[[Batch], Profile]:
    """For each batch, a fit from scratch that never saw its model, or its table."""
    if hold_out not in HOLD_OUTS:
        raise unknown_name("hold-out", hold_out, HOLD_OUTS)
    evidence = [Evidence(table, batch) for table in tables for batch in table.batches]
    fold_of = {id(each.batch): HOLD_OUTS[hold_out](each.table, each.batch) for each in evidence}
    folds = list(dict.fromkeys(fold_of.values()))
    left_out = [[fold_of[id(each.batch)] == fold for each in evidence] for fold in folds]
    profiles = dict(zip(folds, fits_without(evidence, left_out), strict=True))
    return lambda batch: profiles[fold_of[id(batch)]]


def held_out_estimates(tables: Sequence[Table], hold_out: str) -> list[Estimates]:
    profile_of = held_out_profiles(tables, hold_out)
    return [estimate_table(table, profile_of) for table in tables]


def validate(
    *tables: PathLike,
    profile: Profile | PathLike | None = None,
    hold_out: str | None = None,
    device: Device | PathLike | None = None,
    **logs: Any,
) -> list[Scores]:
    """Scores a profile on each table. With `hold_out` ("model" or "table"), it scores the method instead.

    A training log counts as a table of one run on `device`. Other keywords are as for `diagnose`.
    """
    if hold_out and profile is not None:
        raise InputError("a hold-out fits its own profiles from scratch. Leave out the profile.")
    read, loaded = read_runs(tables, device, **logs), load_profile(profile)
    for table in read:
        if not timed(table).any():
            log.warning("%s has no time to score: no row has status ok and a step_time_s.", table.name)
    estimates = (
        held_out_estimates(read, hold_out)
        if hold_out
        else [estimate_table(t, lambda _: loaded) for t in read]
    )
    return [score(table, predicted) for table, predicted in zip(read, estimates, strict=True)]


def _as_installed(batch: Batch) -> Device:
    """Efficiencies are shares of the line rate that the user states, which need not be the device's usual."""
    rows = batch.layouts
    return replace(
        batch.device,
        devices_per_node=int(rows.devices_per_node[-1]),
        node_network_gbps=float(rows.node_network_gbps[-1]),
        nvlink_domain=int(rows.nvlink_domain[-1]),
    )


def calibrate(
    *tables: PathLike,
    profile: Profile | PathLike | None = None,
    network: Sequence[PathLike] = (),
    from_scratch: bool = False,
    device: Device | PathLike | None = None,
    **logs: Any,
) -> Profile:
    """Refits the constants of the tables' devices and frameworks, starting from `profile` or the shipped one.

    `network` names results of `hf-dist-npu bench`, which fix the link constants. `from_scratch` starts from
    the priors, fits the shared values too, and takes the error ranges from fits that leave each table out.
    A training log counts as a table of one run on `device`. Other keywords are as for `diagnose`.
    """
    from hf_autosettings._calibration.network import with_measured_network

    if from_scratch and profile is not None:
        raise InputError("a fit from scratch starts from no profile. Leave out one of the two.")
    read = read_runs(tables, device, **logs)
    if not any(timed(table).any() for table in read):
        raise InputError(
            "there is nothing to fit: no row has status ok and a step_time_s. Add measured runs."
        )
    evidence = [Evidence(table, batch) for table in read for batch in table.batches]
    base = Profile() if from_scratch else load_profile(profile)
    devices = {each.batch.device.name: each.batch.device for each in evidence}
    if network and len(devices) > 1:
        raise InputError(
            f"a network benchmark belongs to one device, but the tables have {', '.join(devices)}."
        )
    base, measured = with_measured_network(base, _as_installed(evidence[-1].batch), network)
    if not from_scratch:
        return refitted(read, base, measured)
    ranges = unseen_ranges(list(misses_of(read, held_out_estimates(read, "table"))))
    return replace(fit(evidence, base, True, frozen=measured), errors=ranges)


def refitted(tables: Sequence[Table], base: Profile, frozen: Sequence[str] = ()) -> Profile:
    """To a user's own runs, which also narrow the ranges of their cases."""
    evidence = [Evidence(table, batch) for table in tables for batch in table.batches]
    fitted, ranges = fit(evidence, base, False, frozen), {}
    # A layout that was filled in is not the one that ran.
    stated = [
        replace(t, status=np.where(np.isin(range(len(t)), list(t.left_open)), "", t.status)) for t in tables
    ]
    misses = misses_of(stated, [estimate_table(table, lambda _: fitted) for table in tables])
    before = [estimate_table(table, lambda _: base) for table in stated]
    # Runs of one layout have one prediction.
    times_s = [each.step_time_s[timed(table)] for table, each in zip(stated, before, strict=True)]
    is_guess = len(set(np.concatenate(times_s).tolist())) < _TELLING_LAYOUTS
    unexplained = _unexplained(misses_of(stated, before), base) if is_guess else []
    for key, error, seen in own_ranges(list(misses), base, unexplained, is_guess=is_guess):
        ranges[key] = error
        if seen > _POOR_FIT:
            log.warning(
                "The fit is poor for %s: errors reach %.0f%%. Check that times are in seconds, and that the table "
                "states zero, sequence_parallel and recompute as they were run.",
                key,
                100 * seen,
            )
    return replace(fitted, errors={**fitted.errors, **ranges})


def _unexplained(misses: Iterable[Misses], base: Profile) -> list[Misses]:
    """Of runs that are too few to say why, those that lie outside the range of an unseen cluster.

    One whose log shows a fault counts as missing by that range, so that it does not narrow it.
    """
    far, shown = [], []
    for each in misses:
        unseen = base.unseen_error(each.batch.device, each.case[2])
        if each.table.faulty:
            shown.append(each._replace(errors=np.array([unseen])))
        elif each.errors.max() > unseen:
            far.append(each)
    if far:
        log.warning(
            "%s: the step time is off the prediction by a factor of %.1f, and so few layouts cannot say why. "
            "The fitted cause is a guess, so the range is wider. Rule out a fault with `diagnose`, "
            "and give runs of %d layouts or more.",
            ", ".join(dict.fromkeys(each.table.name for each in far)),
            1 + max(each.errors.max() for each in far),
            _TELLING_LAYOUTS,
        )
    return [*far, *shown]
