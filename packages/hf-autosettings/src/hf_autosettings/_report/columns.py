"""The listed layouts as columns for the page. What many layouts have in common is stored once."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from hf_autosettings._cost.pipelines import schedule_of
from hf_autosettings._cost.schedules.base import Direction
from hf_autosettings._frameworks.emit import emit_legal, statement_of
from hf_autosettings._frameworks.registry import adapter_names
from hf_autosettings._input.errors import InputError
from hf_autosettings._report.filters import MAIN, by_value
from hf_autosettings._report.search_command import flag_of, text_of, word_of
from hf_autosettings._report.timeline import timeline
from hf_autosettings._search.explain import at_the_peak, breakdowns
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import throughput
from hf_autosettings._spec.columns import Array, Layouts, distinct
from hf_autosettings._spec.layout import DIMENSIONS, Layout, decode, encode

_ROWS_AT_ONCE = 2000
_TICKS = 12  # Of one micro-batch through one chunk. Its passes take thirds of that.
DIRECTIONS = list(Direction)


class Pool:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def values(self) -> list[Any]:
        return list(self._numbers)


def short(values: Iterable[float], digits: int = 5) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]


def dimensions(problem: Problem, layouts: Layouts, pins: Pins) -> list[dict[str, Any]]:
    """Those that tell layouts apart, or that a search must be given to find one of them again."""
    listed = []
    for name, about in DIMENSIONS.items():
        codes, column = np.unique(np.broadcast_to(getattr(layouts, name), len(layouts)), return_inverse=True)
        is_usual = codes.tolist() == [encode(name, about.default)]
        if is_usual and not (about.heading or name in ("dtype", *pins, *problem.framework.searched)):
            continue
        values = [_value(name, decode(name, code)) for code in codes.tolist()]
        listed.append(
            {
                "name": name,
                "heading": about.heading,
                "identifies": about.identifies,
                "flag": flag_of(name),
                "filter": "main" if name in MAIN else "more" if name in by_value(pins) else None,
                "values": values,
                "column": column.tolist(),
            }
        )
    return listed


def _value(name: str, value: Any) -> dict[str, Any]:
    about, text = DIMENSIONS[name], text_of(value)
    return {
        "text": text,
        "named": about.always_named or value != about.default,
        "tag": about.tags.get(value) or (name if value is True else f"{name} {text}"),
        "word": word_of(name, value),
    }


def _by_group(layouts: Layouts, *names: str) -> tuple[list[Layout], Array]:
    firsts, group = distinct([np.broadcast_to(getattr(layouts, name), len(layouts)) for name in names])
    return [layouts.row(row) for row in firsts], group


def work(problem: Problem, layouts: Layouts) -> dict[str, list[float]]:
    """MFU and TFLOP/s at one step a second."""
    examples, group = _by_group(layouts, "tp", "dtype", "mtp_layers", "lora_rank", "mean_document_len")
    rates = [throughput(problem.job, layout, 1.0) for layout in examples]
    return {
        name: np.array(short(each[name] for each in rates))[group].tolist()
        for name in ("mfu", "tflops_per_device")
    }


def stages(pool: Pool, layers: Array, micro_batch_s: Array, memory_gib: Iterable[Array]) -> list[list[int]]:
    """For each layout: its layers, times, totals and each kind of memory, by stage."""
    sizes = list(memory_gib)
    series = [
        layers.astype(int),
        micro_batch_s.round(4),
        *(size.round(1) for size in (np.sum(sizes, axis=0), *sizes)),
    ]
    return [
        [pool(tuple(each)) for each in row] for row in zip(*(each.T.tolist() for each in series), strict=True)
    ]


def details(problem: Problem, layouts: Layouts, pool: Pool) -> tuple[dict[str, list[Any]], list[str]]:
    """Time by cause and memory by stage, and the kinds of memory."""
    causes: list[Any] = [None] * len(layouts)
    by_stage, depths = list(causes), np.broadcast_to(layouts.pp, len(layouts))
    for depth in np.unique(depths):
        alike = np.flatnonzero(depths == depth)
        for rows in np.array_split(alike, len(alike) // _ROWS_AT_ONCE + 1):
            found = breakdowns(problem, layouts.take(rows))
            times = np.column_stack(list(found.mean_time_s.values())).tolist()
            sizes = at_the_peak(found.memory_gib)
            staged = stages(pool, found.layers, found.micro_batch_s, sizes.values())
            for row, seconds, series in zip(rows.tolist(), times, staged, strict=True):
                causes[row], by_stage[row] = short(seconds, 3), series
    return {"causes": causes, "stages": by_stage}, list(sizes)


def timelines(problem: Problem, layouts: Layouts) -> tuple[list[dict[str, Any]], list[int]]:
    """Each distinct schedule, played out with equal stages, and each layout's."""
    batches = problem.job.global_batch // (layouts.dp * layouts.micro_batch)
    # The ramps are what there is to see.
    drawn = np.broadcast_to(np.minimum(batches, np.maximum(2 * layouts.pp, 4)), len(layouts))
    rows = layouts.with_columns(drawn=drawn)
    examples, group = _by_group(rows, "pp", "vpp", "schedule", "drawn")
    played = []
    for at, layout in enumerate(examples):
        count, schedule = int(drawn[np.argmax(group == at)]), schedule_of(problem.framework, layout)
        passes: list[list[int]] = [[] for _ in range(layout.pp)]
        ends = [0] * layout.pp
        for stage, direction, start, end in timeline(
            schedule, [_TICKS * layout.vpp] * layout.pp, layout.vpp, count
        ):
            passes[stage] += [
                DIRECTIONS.index(direction),
                round(start) - ends[stage],
                round(end) - round(start),
            ]
            ends[stage] = round(end)
        played.append({"schedule": schedule.name, "drawn": count, "span": max(ends), "passes": passes})
    return played, group.tolist()


def commands(
    problem: Problem,
    layouts: Layouts,
    rows: Sequence[int],
    pool: Pool,
) -> dict[int, dict[str, list[int]]]:
    """The lines and the notes for these rows."""
    written, stated = {}, cache(partial(statement_of, problem.job))
    for row in rows if problem.job.framework in adapter_names() else ():
        layout = layouts.row(row)
        try:
            launch = emit_legal(problem, layout, stated(bool(layout.lora_rank)))
        except InputError as error:  # Not every model has flags.
            written[row] = {"lines": [], "notes": [pool(f"There is no command: {error}")]}
        else:
            written[row] = {
                "lines": list(map(pool, launch.command.split("\n"))),
                "notes": list(map(pool, launch.notes)),
            }
    return written
