"""Measured runs, from tables or from training logs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hf_autosettings._calibration.table import Batch, Table, read_table
from hf_autosettings._input.csv import Sheet
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import PathLike
from hf_autosettings._logs.causes import shown_faults
from hf_autosettings._logs.log import is_log, read_log
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.rules import impossibilities
from hf_autosettings._spec.device import Device

log = logging.getLogger("hf_autosettings")


def read_runs(paths: Sequence[PathLike], device: Device | PathLike | None, **given: Any) -> list[Table]:
    """`given` has keywords of `diagnose`. Of those, only the size of a node also fills a table's blanks."""
    are_logs, per_node = list(map(is_log, paths)), given.get("devices_per_node")
    unused = [name for name, value in given.items() if value and name != "devices_per_node"]
    if unused and not any(are_logs):
        raise InputError(
            f"{', '.join(unused)} can be given only for logs. State that in the table's columns."
        )
    if per_node is not None:
        per_node = Fields(given, "the runs").integer("devices_per_node")
    return [
        _table_of(path, device, **given) if is_one else read_table(path, devices_per_node=per_node)
        for path, is_one in zip(paths, are_logs, strict=True)
    ]


def _table_of(path: PathLike, device: Device | PathLike | None, **given: Any) -> Table:
    """A log is a table of one row."""
    run = read_log(
        path, **{name: given.pop(name, None) for name in ("values", "devices", "model", "seq_len")}
    )
    problem = Problem.of(run.job(device, **given))
    job, rows = problem.job, problem.rows(run.setup.layout)
    for wrong, why in impossibilities(job.model, rows):
        if np.any(wrong):
            raise InputError(f"{path}: {why}. Check its arguments.")
    for note in run.setup.notes:
        log.warning("%s: %s", path, note)
    memory = (run.allocated_gib, run.reserved_gib) if run.is_memory_steady else (None, None)
    time_s = run.step_time_s and run.step_time_s / run.refill_factor(problem)
    figures = zip(("step_time_s", "peak_allocated_gib", "reported_memory_gb"), (time_s, *memory), strict=True)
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
        faulty=shown_faults(run.hardware, job),
    )
