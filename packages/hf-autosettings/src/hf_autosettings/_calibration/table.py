"""The runs table: one row for each measured, or to be predicted, run."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hf_autosettings._calibration.cells import Cells
from hf_autosettings._calibration.layouts import (
    REQUIRED_DIMENSIONS,
    count,
    layouts_of,
    open_dimensions,
    read_columns,
)
from hf_autosettings._input.csv import (
    Sheet,
    plain_decimal,
    plain_integer,
    read_sheet,
    uses_decimal_comma,
)
from hf_autosettings._input.errors import InputError, suggestion, unknown_name
from hf_autosettings._input.files import PathLike, check_version
from hf_autosettings._model.load import load_model
from hf_autosettings._model.model import Model
from hf_autosettings._search.rules import impossibilities
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.device import Device, load_device
from hf_autosettings._spec.framework import Framework, default_framework, load_framework
from hf_autosettings._spec.layout import DIMENSIONS, FP4, FP8, LAYOUT_COLUMNS
from hf_autosettings._spec.network import BLANK

log = logging.getLogger("hf_autosettings")

FORMAT_VERSION = 4
STATUSES = ("ok", "oom", "failed", "hang", "unsupported")
MEASURED = ("step_time_s", "peak_allocated_gib", "reported_memory_gb")
_REQUIRED = ("model", "device", "devices", "seq_len", "global_batch", *REQUIRED_DIMENSIONS)
_DECIMALS = (*MEASURED, "node_network_gbps")
_RATIOS = tuple(name for name, about in DIMENSIONS.items() if about.values.cell_type is float)
_COUNTS = ("devices", "devices_per_node", "nvlink_domain", "seq_len", "global_batch")
_INTEGERS = (
    "format_version",
    *_COUNTS,
    *(name for name in LAYOUT_COLUMNS if DIMENSIONS[name].values.cell_type is int),
)
NUMERIC: dict[str, type] = dict.fromkeys(_INTEGERS, int) | dict.fromkeys((*_DECIMALS, *_RATIOS), float)
KNOWN = frozenset(
    {
        "format_version",
        "run",
        "group",
        "framework",
        "status",
        "unknown",
        "other_flags",
        *_REQUIRED,
        *_COUNTS,
        *_DECIMALS,
        *LAYOUT_COLUMNS,
    }
)


@dataclass(frozen=True)
class Batch:
    """The rows that one call of the cost model can take."""

    model: Model
    device: Device
    framework: Framework
    rows: Array
    layouts: Layouts


@dataclass(frozen=True)
class Table:
    name: str
    sheet: Sheet  # With the known columns' cells in their plain spelling.
    batches: list[Batch]
    group: Array
    status: Array
    measured: dict[str, Array]  # NaN where blank.
    problems: dict[int, str]  # By row: why it is in no batch.
    notes: dict[int, list[str]]  # By row: what its prediction leaves out.
    left_open: dict[int, list[str]]  # By row: the dimensions that its source does not state.
    faulty: frozenset[str] = frozenset()  # The constants of the links that its log shows to be slow.

    def __len__(self) -> int:
        return len(self.sheet)


def read_table(path: PathLike, strict: bool = False, devices_per_node: int | None = None) -> Table:
    """A row that cannot be costed is left out with a warning. It is an error if `strict`, or if no row is left."""
    sheet = read_sheet(path, KNOWN)
    _point_out_near_misses(path, sheet.header)
    if missing := [name for name in _REQUIRED if name not in sheet.header]:
        raise InputError(
            f"{path} has no column {', '.join(map(repr, missing))}. Add it to the header and each row."
        )
    cells = Cells(path, sheet)
    versions = cells.read("format_version", count, 1, plain_integer)
    if (newest := max(versions, default=1)) > FORMAT_VERSION:
        check_version(newest, FORMAT_VERSION, cells.about(versions.index(newest), "it"))
    cells.problems |= sheet.overlong
    owners = _owners(cells, Path(path).parent)
    comma = uses_decimal_comma(
        {cell for name in (*_DECIMALS, *_RATIOS) for cell in cells.of(name)}, sheet.separator, path
    )
    decimals = {
        name: np.array(cells.read(name, float, np.nan, lambda cell: plain_decimal(cell, comma)))
        for name in _DECIMALS
    }
    left_open = open_dimensions(cells)
    columns = read_columns(cells, comma, left_open)
    columns["node_network_gbps"] = np.nan_to_num(decimals.pop("node_network_gbps"), nan=BLANK)
    if devices_per_node:
        columns["devices_per_node"][columns["devices_per_node"] == BLANK] = devices_per_node
    status = np.array(cells.read("status", _status, "", str.lower), dtype="U11")
    status[(status == "") & ~np.isnan(decimals["step_time_s"])] = "ok"

    members: dict[tuple[int, ...], list[int]] = {}
    for row, owner in enumerate(owners):
        if row not in cells.problems:
            members.setdefault(tuple(map(id, owner)), []).append(row)
    batches = [_batch(cells, columns, np.array(rows), *owners[rows[0]]) for rows in members.values()]
    _report(cells, is_fatal=strict or len(cells.problems) == len(sheet))
    status[list(cells.problems)] = ""

    jobs = zip(*map(cells.of, ("model", "device", "devices", "seq_len", "global_batch")), strict=True)
    numbers: dict[object, int] = {}
    group = [
        numbers.setdefault(name or job, len(numbers))
        for name, job in zip(cells.of("group"), jobs, strict=True)
    ]
    batches = [batch for batch in batches if len(batch.rows)]
    return Table(
        Path(path).stem,
        sheet,
        batches,
        np.array(group, dtype=int),
        status,
        decimals,
        cells.problems,
        cells.notes,
        left_open,
    )


def _owners(cells: Cells, folder: Path) -> list[tuple[Model, Device, Framework]]:
    """Each row's. They mean nothing where the row is refused."""
    models = cells.read("model", lambda cell: load_model(_beside(folder, cell)))
    devices = cells.read("device", lambda cell: load_device(_beside(folder, cell)), spoilt=load_device("cpu"))
    named = cells.read("framework", load_framework, False, str.lower)
    return [
        (model, device, framework or load_framework(default_framework(device.kind)))
        for model, device, framework in zip(models, devices, named, strict=True)
    ]


def _batch(
    cells: Cells, columns: dict[str, Array], rows: Array, model: Model, device: Device, framework: Framework
) -> Batch:
    layouts = layouts_of(cells, columns, rows, model, device, framework)
    for wrong, problem in impossibilities(model, layouts):
        cells.refuse(rows[np.broadcast_to(wrong, len(rows))], f"{problem}. Correct the row or its model.")
    for code, name, peak in ((FP8, "fp8", device.fp8_tflops), (FP4, "fp4", device.fp4_tflops)):
        lacking = np.broadcast_to((layouts.dtype == code) & (not peak), len(rows))
        cells.note(rows[lacking], f"{device.name} has no {name}, so the matmuls are costed in 16 bits.")
    kept = np.flatnonzero(~np.isin(rows, list(cells.problems)))
    return Batch(model, device, framework, rows[kept], layouts.take(kept))


def _report(cells: Cells, is_fatal: bool) -> None:
    if not cells.problems:
        return
    first = min(cells.problems)
    if is_fatal:
        raise InputError(cells.about(first, cells.problems[first]))
    others = f", as are {len(cells.problems) - 1:,} more" if len(cells.problems) > 1 else ""
    log.warning("%s The row is left out%s.", cells.about(first, cells.problems[first]), others)


def _point_out_near_misses(path: PathLike, header: list[str]) -> None:
    """Users keep columns of their own here, so only one that resembles an absent column gets a warning."""
    absent = sorted(KNOWN.difference(header))
    for name in header:
        if name not in KNOWN:
            first_word = re.split(r"[\W_]", name.lower())[0]  # As in zero_stage or "CP size".
            dimensions = [each for each in absent if each in LAYOUT_COLUMNS]
            if hint := suggestion(name, absent, cutoff=0.75) or suggestion(first_word, dimensions, cutoff=1):
                log.warning("%s: ignoring the unknown column %r.%s", path, name, hint)


def _beside(folder: Path, cell: str) -> PathLike:
    """A path relative to the table, or else a name."""
    path = folder / cell.replace("\\", "/")
    return path if os.path.exists(path) or cell.lower().endswith(".json") else cell


def _status(cell: str) -> str:
    if cell not in STATUSES:
        raise unknown_name("status", cell, STATUSES)
    return cell
