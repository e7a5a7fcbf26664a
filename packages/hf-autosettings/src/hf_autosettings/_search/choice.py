"""Which of the costed layouts are proposed, and in what order."""

from typing import Any

import numpy as np

from hf_autosettings._search.results import Space
from hf_autosettings._spec.columns import Array, Layouts, distinct
from hf_autosettings._spec.layout import DIMENSIONS

# Layouts that agree on these are variants of one another, and only the best of them is proposed.
IDENTITY = [name for name, about in DIMENSIONS.items() if about.identifies]
_USUAL_VARIANTS = 500


def ranking(space: Space, eligible: Array, most: int | None = None) -> Array:
    """The eligible rows, fastest first, with one variant of each layout. Ties go to the leaner."""
    rows, estimates = np.flatnonzero(eligible), space.estimates
    if not len(rows):
        return rows
    if most and len(rows) > most * _USUAL_VARIANTS:  # Sorting only the fastest is mostly enough.
        slowest_s = np.partition(estimates.step_time_s[rows], most * _USUAL_VARIANTS)[most * _USUAL_VARIANTS]
        fastest = ranking(space, eligible & (estimates.step_time_s <= slowest_s))
        if len(fastest) >= most:
            return fastest[:most]
    return _first_of_each(*_by_time(space, rows))[:most]


def picks(space: Space, most: int) -> Array:
    """Safe rows, each of another kind. Those that tie with the fastest come first, the plainest ahead."""
    if not len(rows := np.flatnonzero(space.estimates.safe)):
        return rows
    rows, kinds = _by_time(space, rows)
    times_s = space.estimates.step_time_s[rows]
    is_tied = times_s < times_s[0] * (1 + space.problem.tie_share)
    order = np.argsort(np.where(is_tied, complications(space.layouts.take(rows)), np.inf), kind="stable")
    return _first_of_each(rows[order], kinds[order])[:most]


def complications(x: Layouts) -> Array:
    """How many things each layout has that can go wrong, or that tie a checkpoint to it."""
    has: list[Any] = [
        *(size > 1 for size in (x.tp, x.pp, x.cp, x.vpp)),
        x.first_stage_layers + x.last_stage_layers + x.pipeline_layout,
        x.pipeline_layout,  # Uneven stages, and a string to state them.
        *(x.schedule, x.moe_dispatcher, x.ep_overlap, x.recompute_modules, x.cuda_graphs),
    ]
    return np.asarray(sum(np.asarray(each > 0, dtype=int) for each in has))


def _by_time(space: Space, rows: Array) -> tuple[Array, Array]:
    """The rows in order, and the kind of each."""
    estimates = space.estimates
    rows = rows[np.lexsort((estimates.needed_gib[rows], estimates.step_time_s[rows]))]
    return rows, distinct(list(vars(space.layouts.only(*IDENTITY).take(rows)).values()))[1]


def _first_of_each(rows: Array, kinds: Array) -> Array:
    return np.asarray(rows[np.sort(np.unique(kinds, return_index=True)[1])])
