"""What the page can filter by, and the layouts that it needs for a filter to find what a pinned search does."""

from functools import reduce
from operator import and_

import numpy as np

from hf_autosettings._search.choice import IDENTITY
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.results import Space
from hf_autosettings._spec.columns import Array, Layouts, distinct
from hf_autosettings._spec.layout import DIMENSIONS, encode

Filter = tuple[tuple[str, int], ...]  # The pins that it stands for.
MAIN = (*IDENTITY, "dp", "recompute")
# A search takes up each of these only where it helps, so a filter can rule one out but not ask for it.
AVOIDABLE: dict[str, Filter] = {
    what: tuple((name, encode(name, DIMENSIONS[name].default)) for name in names)
    for what, *names in (
        ("interleaving", "vpp"),
        ("uneven stages", "first_stage_layers", "last_stage_layers", "pipeline_layout"),
        ("a pipeline string", "pipeline_layout"),
        ("a named schedule", "schedule"),
        ("a separate etp", "etp"),
        ("another dispatcher", "moe_dispatcher"),
        ("EP overlap", "ep_overlap"),
        ("recomputed modules", "recompute_modules"),
        ("CUDA graphs", "cuda_graphs"),
        ("hybrid sharding", "zero_group"),
    )
}


def by_value(pins: Pins) -> list[str]:
    """The dimensions whose values can be ticked. A search tries each of those values."""
    listed = {name for name, codes in pins.items() if len(codes) > 1} - {"pipeline_layout"}
    return [name for name in DIMENSIONS if name in MAIN or name in listed]


def avoidable(pins: Pins) -> dict[str, Filter]:
    """What the user has pinned stays."""
    return {what: each for what, each in AVOIDABLE.items() if not pins.keys() & dict(each)}


def single_filters(layouts: Layouts, pins: Pins) -> set[Filter]:
    """Each box that a page of these layouts can have."""
    values = {((name, int(code)),) for name in by_value(pins) for code in np.unique(getattr(layouts, name))}
    return values | {*avoidable(pins).values()}


def passes(layouts: Layouts, which: Filter) -> Array:
    return np.broadcast_to(
        reduce(and_, (getattr(layouts, name) == code for name, code in which)), len(layouts)
    )


def extras(layouts: Layouts) -> Array:
    """For each layout, a bit for each of AVOIDABLE that it has."""
    return np.asarray(sum(~passes(layouts, each) * (1 << at) for at, each in enumerate(AVOIDABLE.values())))


def groups(layouts: Layouts, *names: str) -> tuple[Array, Array]:
    return distinct([layouts.tp, *(getattr(layouts, name) for name in names)])


def needed(space: Space, pins: Pins) -> Array:
    """The rows that are the fastest under some choice of filters."""
    return np.union1d(unbeaten(space), _fastest_of_each(space, pins))


def unbeaten(space: Space) -> Array:
    """The rows that fit, and that no other of their kind and recompute beats in both time and memory."""
    rows, estimates = np.flatnonzero(space.estimates.fits), space.estimates
    if not len(rows):
        return rows
    kinds = groups(space.layouts.take(rows), *MAIN)[1]
    order = np.lexsort((estimates.needed_gib[rows], estimates.step_time_s[rows], kinds))
    # Each kind lies below those before it, so one running minimum serves all.
    needed = np.unique(estimates.needed_gib[rows], return_inverse=True)[1][order] - kinds[order] * len(rows)
    return np.asarray(rows[order][needed < np.minimum.accumulate(np.concatenate([[len(rows)], needed[:-1]]))])


def _fastest_of_each(space: Space, pins: Pins) -> Array:
    """Of the rows that agree in all that can be ticked, those that lose only to one with an extra or a risk more."""
    rows, estimates = np.flatnonzero(space.estimates.fits), space.estimates
    if not len(rows):
        return rows
    rows = rows[np.lexsort((estimates.needed_gib[rows], estimates.step_time_s[rows]))]
    layouts, places = space.layouts.take(rows), np.arange(len(rows))
    cells = groups(layouts, *by_value(pins))[1]
    drawbacks = 2 * extras(layouts) + ~estimates.safe[rows]
    is_needed = np.zeros(len(rows), dtype=bool)
    for allowed in np.unique(drawbacks):
        passing = places[drawbacks & ~allowed == 0]
        is_needed[passing[np.unique(cells[passing], return_index=True)[1]]] = True
    return np.asarray(rows[is_needed])
