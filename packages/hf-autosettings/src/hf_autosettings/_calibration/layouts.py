"""The layouts that a runs table's rows state."""

import logging
from typing import Any

import numpy as np

from hf_autosettings._calibration.cells import Cells
from hf_autosettings._cost.pipelines import all_schedules
from hf_autosettings._frameworks.mindspeed.table_flags import SETS, read_flags
from hf_autosettings._input.csv import is_blank, plain_decimal, plain_integer
from hf_autosettings._input.errors import InputError
from hf_autosettings._model.model import Model
from hf_autosettings._spec.columns import Array, Layouts
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import (
    BITSANDBYTES_OPTIMIZERS,
    DIMENSIONS,
    FP4,
    FP8,
    LAYOUT_COLUMNS,
    MAX_DEVICES,
    NONE,
    OPTIONAL,
    decode,
    encode,
    is_any,
)
from hf_autosettings._spec.network import BLANK, cluster_of
from hf_autosettings._spec.pipeline_layout import read_chunks
from hf_autosettings._spec.stacks import is_eager
from hf_autosettings._spec.values import Words

log = logging.getLogger("hf_autosettings")

REQUIRED_DIMENSIONS = ("micro_batch", "tp", "pp", "dp")


def count(cell: str, most: int = 2**24) -> int:
    if not (cell.isascii() and cell.isdigit() and len(cell) < 10 and 1 <= int(cell) <= most):
        raise InputError(f"it must be a whole number from 1 to the limit of {most:,}, not {cell!r}.")
    return int(cell)


def open_dimensions(cells: Cells) -> dict[int, list[str]]:
    """By row, the blank dimensions that its `unknown` column names."""
    found = {}
    for row, cell in enumerate(cells.of("unknown")):
        if strange := cell and [
            word for word in cell.lower().replace(",", " ").split() if word not in DIMENSIONS
        ]:
            cells.note([row], f"Not stated, and taken as usual: {' '.join(strange)}.")
        named = (
            (name for name in cell.lower().replace(",", " ").split() if name in DIMENSIONS) if cell else ()
        )
        if blank := [
            name for name in named if name not in ("tp", "pp", "dp") and is_blank(cells.of(name)[row])
        ]:
            found[row] = blank
    return found


def read_columns(cells: Cells, comma: bool, left_open: dict[int, list[str]]) -> dict[str, Array]:
    """BLANK stands where the default depends on the device or the framework."""
    values = {name: _dimension(cells, name, comma) for name in LAYOUT_COLUMNS}
    for name in REQUIRED_DIMENSIONS:
        blank = [
            row
            for row in np.flatnonzero(values[name] == BLANK).tolist()
            if name not in left_open.get(row, ())
        ]
        cells.refuse(blank, f"column {name!r}: it is blank. Fill it in.")
        values[name] = np.maximum(values[name], 1)
    for name, blank_value in {
        "seq_len": None,
        "global_batch": None,
        "devices_per_node": BLANK,
        "nvlink_domain": BLANK,
    }.items():
        values[name] = np.array(cells.read(name, count, blank_value, plain_integer), dtype=np.int64)

    total = np.array(cells.read("devices", lambda cell: count(cell, MAX_DEVICES), None, plain_integer))
    product = values["tp"].astype(float) * values["pp"] * values["cp"] * values["dp"]
    for row in np.flatnonzero(product != total).tolist():
        cells.refuse(
            [row], f"tp * pp * cp * dp is {product[row]:.0f}, but must equal devices ({total[row]})."
        )
    batch, at_once = values["global_batch"], values["dp"] * values["micro_batch"]
    for row in np.flatnonzero(at_once > batch).tolist():
        cells.refuse([row], f"dp * micro_batch exceeds global_batch ({batch[row]}). Lower it.")
    rounded = [row for row in np.flatnonzero(batch % at_once).tolist() if row not in cells.problems]
    cells.note(rounded, remark := "dp * micro_batch does not divide global_batch; rounding up.")
    if rounded:
        log.warning("%s", cells.about(rounded[0], remark))
    return values


def _dimension(cells: Cells, name: str, comma: bool) -> Array:
    about = DIMENSIONS[name]
    follows_row = name in ("dtype", "grad_dtype", "dp_overlap", "vpp", *REQUIRED_DIMENSIONS)
    blank = BLANK if follows_row else encode(name, about.default)
    if name not in cells.sheet.header:
        return np.array(blank)

    def spelt(cell: str) -> str:
        if about.values.cell_type is int:
            return str(encode(name, plain_integer(cell)))
        if about.values.cell_type is float:
            return plain_decimal(cell, comma)
        if name in OPTIONAL:
            return plain_integer(cell) if name == "offload_layers" else cell
        return str(decode(name, encode(name, cell)))

    if name not in OPTIONAL:
        return np.array(cells.read(name, lambda cell: encode(name, cell), blank, spelt), dtype=np.int64)

    def sort_out(cell: str) -> tuple[str, str]:
        """The part that is understood, and the part that gets only a note.

        Frameworks keep adding words, and a table of version 1 may have a column of the user's own by such a name.
        """
        if isinstance(about.values, Words):
            return about.values.sort_out(cell)
        try:
            value = decode(name, encode(name, spelt(cell)))
        except InputError:
            return "", cell
        return ("", cell) if name == "schedule" and value not in all_schedules() else (spelt(cell), "")

    column = cells.read(
        name,
        lambda cell: encode(name, known) if (known := sort_out(cell)[0]) else blank,
        blank,
        lambda cell: cell if isinstance(about.values, Words) else sort_out(cell)[0] or cell,
    )
    for cell in filter(None, dict.fromkeys(cells.of(name))):
        if strange := sort_out(cell)[1]:
            rows = (row for row, each in enumerate(cells.of(name)) if each == cell)
            cells.note(rows, f"Not modelled: {name} {strange}.")
    return np.array(column, dtype=np.int64)


def layouts_of(
    cells: Cells, columns: dict[str, Array], rows: Array, model: Model, device: Device, framework: Framework
) -> Layouts:
    """These rows, which share a model, a device and a framework, with their blanks filled in."""
    values = vars(Layouts(columns).take(rows))
    usual: dict[str, Any] = {
        "grad_dtype": encode("grad_dtype", framework.grad_dtype),
        "dp_overlap": framework.dp_overlap[0],
        "vpp": np.where(is_any("schedule", values["schedule"], "zb-v", "dualpipev"), 2, 1),
        "dtype": np.where(
            is_any("fp8_recipe", values["fp8_recipe"], "nvfp4"),
            FP4,
            np.where(values["fp8_recipe"], FP8, encode("dtype", "bf16")),
        ),
    }
    if values["pipeline_layout"].any():
        chunks = [
            len(read_chunks(decode("pipeline_layout", code)).layers) if code else 1
            for code in values["pipeline_layout"]
        ]
        usual["vpp"] = np.where(
            values["pipeline_layout"], np.maximum(chunks // values["pp"], 1), usual["vpp"]
        )
    values |= {
        name: np.where(values[name] == BLANK, default, values[name]) for name, default in usual.items()
    }
    values["fused_loss"] = np.where(
        values["fused_loss"], values["fused_loss"], encode("fused_loss", framework.tabled_loss)
    )
    cluster = cluster_of(
        device, values["devices_per_node"], values["node_network_gbps"], values["nvlink_domain"]
    )
    too_small = (values["nvlink_domain"] != BLANK) & (values["nvlink_domain"] < cluster.devices_per_node)
    cells.refuse(rows[too_small], "nvlink_domain is less than the devices of a node. Raise it.")
    values |= cluster._asdict()
    has_no_use = (values["fp8_recipe"] > 0) & (values["dtype"] != FP8) & (values["dtype"] != FP4)
    cells.note(rows[np.broadcast_to(has_no_use, len(rows))], "fp8_recipe has no effect in this dtype.")
    is_unmeasured = is_any("lengths", values["lengths"], "packed-documents") & (
        values["mean_document_len"] == 0
    )
    cells.note(
        rows[np.broadcast_to(is_unmeasured, len(rows))],
        "Without mean_document_len, attention is costed over whole sequences.",
    )
    _note_what_needs_a_stack(cells, Layouts(values), rows, framework)
    if "other_flags" in cells.sheet.header:
        _apply_flags(cells, values, rows, model.layers)
    return Layouts(values)


def _note_what_needs_a_stack(cells: Cells, layouts: Layouts, rows: Array, framework: Framework) -> None:
    of_kernels = encode("options", "fused-lora flash-attention-3")
    is_stated = {
        "options": layouts.options & ~of_kernels > 0,
        "optimizer": is_any("optimizer", layouts.optimizer, *BITSANDBYTES_OPTIMIZERS),
    }
    for name, marks in is_stated.items():
        for row in rows[np.broadcast_to(marks & ~is_eager(framework, layouts), len(rows))]:
            cells.note([row], f"Not modelled under {framework.name}: {name} {cells.of(name)[row]}.")


def _apply_flags(cells: Cells, values: dict[str, Any], rows: Array, layers: int) -> None:
    flags = cells.of("other_flags")
    for at, row in enumerate(rows):
        if is_blank(flags[row]):
            continue
        try:
            pp, vpp = (int(np.broadcast_to(values[name], len(rows))[at]) for name in ("pp", "vpp"))
            stated, left = read_flags(flags[row], layers, pp, vpp)
            if "recompute_modules" in stated and np.broadcast_to(values["recompute"], len(rows))[at] == NONE:
                stated["recompute"] = "selective"
            for name, value in stated.items():
                if not values[name].ndim:
                    values[name] = np.full(len(rows), values[name])
                values[name][at] = encode(name, value) | (values[name][at] if name in SETS else 0)
        except InputError as error:
            cells.refuse([row], f"column 'other_flags': {error}")
        else:
            cells.note([row] * bool(left), f"Not modelled: {' '.join(left)}.")
