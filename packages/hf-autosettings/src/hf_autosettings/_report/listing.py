"""Which layouts the page lists, in what order and under which numbers."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from hf_autosettings._input.errors import InputError
from hf_autosettings._report.filters import Filter, groups, needed, passes, single_filters
from hf_autosettings._search.choice import IDENTITY
from hf_autosettings._search.evaluate import Survey, evaluate_best, joined, rows_of, survey
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate, Plan, Space, pins_of, space_of, tried_of
from hf_autosettings._search.search import whole_space
from hf_autosettings._spec.layout import LAYOUT_COLUMNS, Layout

MOST_LISTED = 30_000  # Keeps the page under 5 MB.
_SURE_KINDS = 30  # However early a survey must stop.
_LEANEST = 20


@dataclass(frozen=True)
class Listing:
    space: Space  # One row for each listed layout.
    numbers: list[str]  # 3 is the terminal's #3, and 3.2 another of its kind.
    kinds: list[int]
    trials: list[Candidate | str | None]
    evaluated: int
    fitting: int
    complete_below_s: float  # No filters miss a layout with a shorter step. One alone misses none at all.


def listing(plan: Plan, most: int = MOST_LISTED) -> Listing:
    problem, pins = space_of(plan).problem, pins_of(plan)
    parts, evaluated, fitting, complete_below_s = _surveyed(plan)
    found = joined(parts)
    if fitting:
        found = _by_time(rows_of(found, needed(found, pins)))
    else:
        found = rows_of(found, np.argsort(found.estimates.needed_gib, kind="stable")[:_LEANEST])
    measured = sorted(
        (each for each in tried_of(plan).values() if isinstance(each, Candidate)), key=lambda c: c.step_time_s
    )
    leading = list(dict.fromkeys(each.layout for each in (*plan.layouts, *measured)))
    failed = [layout for layout, trial in tried_of(plan).items() if isinstance(trial, str)]
    found = joined([*_costed(problem, leading), found, *_costed(problem, failed)])
    found = _once(found)
    filters = single_filters(found.layouts, pins)
    if len(found.layouts) > most:  # A slow kind keeps its fastest, so that the chart still has it.
        is_variant = np.ones(len(found.layouts), dtype=bool)
        is_variant[groups(found.layouts, *IDENTITY)[0][: most // 2]] = is_variant[: len(leading)] = False
        kept, cut = np.split(np.argsort(is_variant, kind="stable"), [most])
        complete_below_s = min(complete_below_s, float(found.estimates.step_time_s[cut].min()))
        found = rows_of(found, np.sort(kept))
    if plan.layouts and complete_below_s < math.inf:
        found = _with_pinned_picks(found, pins, filters, complete_below_s)
        rest = _by_time(rows_of(found, np.arange(len(leading), len(found.layouts))))
        found = _once(joined([*_costed(problem, leading), rest]))
    kinds = groups(found.layouts, *IDENTITY)[1].tolist()
    numbers = _numbers(kinds, len(leading))
    return Listing(found, numbers, kinds, _trials(found, plan), evaluated, fitting, complete_below_s)


def _surveyed(plan: Plan) -> Survey:
    problem, pins = space_of(plan).problem, pins_of(plan)
    found = Survey([], 0, 0, 0.0)
    if plan.layouts:
        with suppress(InputError):  # There are too many.
            found = survey(problem, pins, partial(needed, pins=pins))
    if found.complete_below_s == math.inf:
        return found
    rest = whole_space(plan)
    best = evaluate_best(problem, pins, _SURE_KINDS) if plan.layouts else None
    return Survey(
        [*found.parts, rest, *(best or ())],
        max(found.evaluated, len(rest.layouts)),
        max(found.fitting, int(rest.estimates.fits.sum())),
        found.complete_below_s,
    )


def _with_pinned_picks(found: Space, pins: Pins, filters: set[Filter], complete_below_s: float) -> Space:
    """With what a search picks under each single filter, where the rows so far may lack that."""
    problem, done = found.problem, set[Filter]()
    while filters:
        picks = []
        is_sure = found.estimates.safe & (
            found.estimates.step_time_s * (1 + problem.tie_share) < complete_below_s
        )
        for each in sorted(filters):
            if not (is_sure & passes(found.layouts, each)).any():
                with suppress(InputError):  # Nothing is legal with it.
                    best = evaluate_best(problem, {**pins, **{name: [code] for name, code in each}}, 1)
                    picks += [best.picks.layouts.row(0)] if best else []
        found, done = joined([found, *_costed(problem, picks)]), done | filters
        filters = single_filters(found.layouts, pins) - done  # A pick may bring a new value.
    return found


def _by_time(space: Space) -> Space:
    return rows_of(space, np.lexsort((space.estimates.needed_gib, space.estimates.step_time_s)))


def _once(space: Space) -> Space:
    return rows_of(space, np.sort(groups(space.layouts, *LAYOUT_COLUMNS)[0]))


def _costed(problem: Problem, layouts: list[Layout]) -> list[Space]:
    return [Space(problem, rows := problem.rows(*layouts), problem.cost.estimate(rows))] if layouts else []


def _numbers(kinds: list[int], leading: int) -> list[str]:
    numbers, of_kind, seen = [], dict[int, int](), Counter[int]()
    last = 0
    for row, kind in enumerate(kinds):
        if row < leading or kind not in of_kind:
            last += 1
            of_kind.setdefault(kind, last)
            numbers.append(str(last))
        else:
            seen[kind] += 1
            numbers.append(f"{of_kind[kind]}.{seen[kind] + 1}")
    return numbers


def _trials(space: Space, plan: Plan) -> list[Candidate | str | None]:
    tried, rows = tried_of(plan), range(len(space.layouts))
    return [tried.get(space.layouts.row(row)) if tried else None for row in rows]
