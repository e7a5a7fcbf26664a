"""Which layouts the page lists, in what order and under which numbers."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from hf_autosettings._input.errors import InputError
from hf_autosettings._search.choice import IDENTITY
from hf_autosettings._search.evaluate import evaluate_best, evaluate_space, joined, rows_of
from hf_autosettings._search.problem import OF_THE_COMMAND
from hf_autosettings._search.results import Candidate, Plan, Space, pins_of, space_of, tried_of
from hf_autosettings._search.search import whole_space
from hf_autosettings._spec.columns import Array, Layouts, distinct
from hf_autosettings._spec.layout import LAYOUT_COLUMNS

MOST_LISTED = 30_000  # Keeps the page under 5 MB.
_SMALL_SPACE = 50_000  # Options multiply a space by up to twenty.
_KINDS_WITH_OPTIONS = 30
_LEANEST = 20


@dataclass(frozen=True)
class Listing:
    space: Space  # One row for each listed layout.
    numbers: list[str]  # 3 is the terminal's #3, and 3.2 another of its kind.
    kinds: list[int]
    trials: list[Candidate | str | None]
    evaluated: int
    fitting: int
    caveats: list[str]


def listing(plan: Plan) -> Listing:
    usual = whole_space(plan)
    space, caveats = _widest(plan, usual)
    problem, tried = space.problem, tried_of(plan)
    if space.estimates.fits.any():
        # An option may need a library that is not installed, so it displaces no layout that does without.
        found = joined([rows_of(each, unbeaten(each)) for each in (space, usual)])
        found = rows_of(found, np.lexsort((found.estimates.needed_gib, found.estimates.step_time_s)))
    else:
        found = rows_of(space, np.argsort(space.estimates.needed_gib, kind="stable")[:_LEANEST])
    measured = sorted(
        (each for each in tried.values() if isinstance(each, Candidate)), key=lambda c: c.step_time_s
    )
    leading = list(dict.fromkeys(each.layout for each in (*plan.layouts, *measured)))
    if leading:
        rows = problem.rows(*leading)
        found = joined([Space(problem, rows, problem.cost.estimate(rows)), found])
    found = rows_of(found, np.sort(_groups(found.layouts, *LAYOUT_COLUMNS)[0]))
    if len(found.layouts) > MOST_LISTED:
        caveats.append(f"Only the fastest {MOST_LISTED:,} of {len(found.layouts):,} layouts are listed.")
        found = rows_of(found, np.arange(MOST_LISTED))
    kinds = _groups(found.layouts, *IDENTITY)[1].tolist()
    once = _groups(space.layouts, *LAYOUT_COLUMNS)[0]
    return Listing(
        found,
        _numbers(kinds, len(leading)),
        kinds,
        _trials(found, plan),
        len(once),
        int(space.estimates.fits[once].sum()),
        caveats,
    )


def _widest(plan: Plan, usual: Space) -> tuple[Space, list[str]]:
    problem, pins = space_of(plan).problem, pins_of(plan)
    options = [name for name in problem.framework.searched if name not in (*pins, *OF_THE_COMMAND)]
    if not options or not plan.layouts:
        return usual, []
    if len(usual.layouts) <= _SMALL_SPACE:
        with suppress(InputError):  # There are too many.
            return joined([usual, evaluate_space(problem, pins)]), []
    best = evaluate_best(problem, pins, _KINDS_WITH_OPTIONS)
    caveat = f"Only the fastest {_KINDS_WITH_OPTIONS} kinds were tried with {', '.join(options)}. Pin a kind to try them on it."
    return joined([usual, *(best or ())]), [caveat]


def _groups(layouts: Layouts, *names: str) -> tuple[Array, Array]:
    return distinct([layouts.tp, *(getattr(layouts, name) for name in names)])


def unbeaten(space: Space) -> Array:
    """The rows that fit, and that no other of their kind and recompute beats in both time and memory."""
    rows, estimates = np.flatnonzero(space.estimates.fits), space.estimates
    if not len(rows):
        return rows
    kinds = _groups(space.layouts.take(rows), *IDENTITY, "recompute")[1]
    order = np.lexsort((estimates.needed_gib[rows], estimates.step_time_s[rows], kinds))
    # Each kind lies below those before it, so one running minimum serves all.
    needed = np.unique(estimates.needed_gib[rows], return_inverse=True)[1][order] - kinds[order] * len(rows)
    return np.asarray(rows[order][needed < np.minimum.accumulate(np.concatenate([[len(rows)], needed[:-1]]))])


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
