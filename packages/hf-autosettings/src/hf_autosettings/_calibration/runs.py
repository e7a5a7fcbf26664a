"""Measured runs, from tables or from training logs."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hf_autosettings._calibration.table import Batch, Table, read_table
from hf_autosettings._input.csv import Sheet
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike
from hf_autosettings._logs.log import is_log, read_log
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.rules import impossibilities
from hf_autosettings._spec.device import Device

log = logging.getLogger("hf_autosettings")


def read_runs(
    paths: Sequence[PathLike], device: Device | PathLike | None, devices_per_node: int | None = None
) -> list[Table]:
    return [_table_of(path, device, devices_per_node) if is_log(path) else read_table(path) for path in paths]


def _table_of(path: PathLike, device: Device | PathLike | None, devices_per_node: int | None) -> Table:
    """A log is a table of one row."""
    if device is None:
        raise InputError(f"{path} is a log, which does not say what it ran on. Give --device.")
    run = read_log(path)
    problem = Problem.of(run.job(device, devices_per_node=devices_per_node))
    job, rows = problem.job, problem.rows(run.setup.layout)
    for wrong, why in impossibilities(job.model, rows):
        if np.any(wrong):
            raise InputError(f"{path}: {why}. Check its arguments.")
    for note in run.setup.notes:
        log.warning("%s: %s", path, note)
    memory = (run.allocated_gib, run.reserved_gib) if run.is_memory_steady else (None, None)
    figures = zip(
        ("step_time_s", "peak_allocated_gib", "reported_memory_gb"), (run.step_time_s, *memory), strict=True
    )
    # A fit reads the job's columns row by row.
    rows = rows.with_columns(**{name: np.atleast_1d(column) for name, column in vars(rows).items()})
    return Table(
        Path(path).stem,
        Sheet(["run"], [[Path(path).stem]], [1], ","),
        [Batch(job.model, job.device, problem.framework, np.array([0]), rows)],
        group=np.array([0]),
        status=np.array(["ok" if run.step_time_s else "oom"]),
        measured={name: np.array([value or np.nan]) for name, value in figures},
        problems={},
        notes={},
        left_open={},
    )
