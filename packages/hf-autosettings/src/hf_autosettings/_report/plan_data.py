"""One plan as the page's data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hf_autosettings._input.errors import InputError
from hf_autosettings._report import columns
from hf_autosettings._report.columns import Pool, short
from hf_autosettings._report.filters import AVOIDABLE, MAIN, avoidable, extras, groups
from hf_autosettings._report.listing import MOST_LISTED, Listing, listing
from hf_autosettings._report.search_command import flag_of, text_of, word_of
from hf_autosettings._search.choice import complications
from hf_autosettings._search.explain import MEAN_CAUSES, Explanation, at_the_peak, mean_times_of
from hf_autosettings._search.failures import Failures, savings, state_bytes
from hf_autosettings._search.problem import SURVIVED_IMBALANCE, TIGHT_SHARE, Problem
from hf_autosettings._search.results import Candidate, Plan, pins_of, time_error
from hf_autosettings._spec.columns import Layouts
from hf_autosettings._spec.layout import decode

# Writing a command takes a millisecond or two. For other layouts, the page gives the search that prints it.
_COMMANDS_OF_FASTEST, _COMMANDS_OF_KINDS = 2000, 600


def data_of(plan: Plan, failures: Failures | None, yours: Explanation | None, share: float) -> dict[str, Any]:
    """`share` is the plan's part of the room on the page."""
    job, pins, listed, pool = plan.job, pins_of(plan), listing(plan, math.ceil(share * MOST_LISTED)), Pool()
    problem, layouts, _, _ = listed.space
    detailed, memory_kinds = columns.details(problem, layouts, pool)
    rows = _figures(listed) | detailed
    commands = columns.commands(problem, layouts, _with_commands(listed, share), pool)
    if yours and yours.candidate:
        layouts = layouts.followed_by(problem.rows(yours.layout))
        for name, value in _your_row(yours, yours.candidate, pool).items():
            rows[name].append(value)
    timelines, rows["timeline"] = columns.timelines(problem, layouts)
    rows["extras"] = extras(layouts).tolist()
    rows["complications"] = np.broadcast_to(complications(layouts), len(layouts)).tolist()
    pinned = {name: [decode(name, code) for code in codes] for name, codes in pins.items()}
    return {
        **replace(plan, layouts=()).to_json(),
        "evaluated": listed.evaluated,
        "fitting": listed.fitting,
        "complete_below_s": listed.complete_below_s if math.isfinite(listed.complete_below_s) else None,
        "pins": {name: ",".join(map(text_of, values)) for name, values in pinned.items()},
        "pinned": {
            flag_of(name): ",".join(word_of(name, each) for each in values) for name, values in pinned.items()
        },
        "avoidable": [
            {"name": what, "pins": {flag_of(name): word_of(name, decode(name, code)) for name, code in each}}
            if what in avoidable(pins)
            else None
            for what, each in AVOIDABLE.items()
        ],
        "min_free_gib": job.min_free_gib,
        "tie_share": problem.tie_share,
        "memory_gib": job.device.memory_gib,
        "tight_gib": TIGHT_SHARE * job.device.memory_gib,
        "imbalance": SURVIVED_IMBALANCE,
        "error": time_error(job)[0],
        "unchecked": time_error(job)[1],
        "emits": any(each["lines"] for each in commands.values()),
        "job_mtbf_hours": failures and failures.device_mtbf_hours / job.devices,
        "verdict": yours and yours.verdict,
        "causes": list(MEAN_CAUSES.values()),
        "memory_kinds": memory_kinds,
        "directions": [each.value for each in columns.DIRECTIONS],
        "dimensions": columns.dimensions(problem, layouts, pins),
        "rows": rows | columns.work(problem, layouts) | _losses(problem, layouts, rows["step_s"], failures),
        "commands": commands,
        "timelines": timelines,
        "pool": pool.values(),
    }


def _figures(listed: Listing) -> dict[str, list[Any]]:
    problem, layouts, estimates, _ = listed.space
    memory_gib = problem.job.device.memory_gib
    survives = problem.leaving(0, SURVIVED_IMBALANCE).cost.is_safe(layouts)
    rows: dict[str, list[Any]] = {
        "number": listed.numbers,
        "kind": listed.kinds,
        "step_s": short(estimates.step_time_s.tolist(), 9),
        "peak_gib": estimates.allocated_gib.round(2).tolist(),
        # Down, so that a layout that is just too big stays so.
        "free_gib": (np.floor((memory_gib - estimates.needed_gib) * 1000) / 1000).tolist(),
        "survives": survives.astype(int).tolist(),
        "safe": estimates.safe.astype(int).tolist(),
        "measured": [None] * len(layouts),
        "failed": [f"trial: {trial}" if isinstance(trial, str) else None for trial in listed.trials],
    }
    for row, trial in enumerate(listed.trials):
        if isinstance(trial, Candidate):
            rows["measured"][row] = {"range_s": trial.step_time_range_s, "memory": trial.memory_measured}
            rows["step_s"][row], rows["peak_gib"][row] = trial.step_time_s, trial.peak_allocated_gib
            rows["free_gib"][row] = trial.headroom_gib
    return rows


def _your_row(yours: Explanation, candidate: Candidate, pool: Pool) -> dict[str, Any]:
    """From the explanation, which may be under another framework than the plan's."""
    by_stage = np.array(
        [[each.layers, each.micro_batch_s, *at_the_peak(each.memory_gib).values()] for each in yours.stages]
    )
    layers, micro_batch_s, *memory_gib = by_stage.T[:, :, None]
    return {
        "number": "yours",
        "kind": -1,
        "step_s": candidate.step_time_s,
        "peak_gib": candidate.peak_allocated_gib,
        "free_gib": candidate.headroom_gib,
        "survives": 1,
        "safe": 0,
        "measured": None,
        "failed": "illegal" if yours.problems else None,
        "causes": short(mean_times_of(yours).values(), 3),
        "stages": columns.stages(pool, layers, micro_batch_s, memory_gib)[0],
    }


def _with_commands(listed: Listing, share: float) -> list[int]:
    _, layouts, estimates, _ = listed.space
    fits, safe = estimates.fits, np.flatnonzero(estimates.safe)
    of_kinds = np.sort(safe[groups(layouts.take(safe), *MAIN)[0]]).tolist() if len(safe) else []
    fastest = range(len(fits))[: math.ceil(share * _COMMANDS_OF_FASTEST)]
    wanted = {*fastest, *of_kinds[: math.ceil(share * _COMMANDS_OF_KINDS)]}
    return sorted(row for row in wanted if fits[row] or isinstance(listed.trials[row], Candidate))


def _losses(
    problem: Problem, layouts: Layouts, step_s: list[float], failures: Failures | None
) -> dict[str, list[Any]]:
    if not failures:
        return {}
    whole, held = (each.tolist() for each in state_bytes(problem, layouts))
    losses: list[Any] = []
    for figures in zip(step_s, whole, held, strict=True):
        try:
            ways = savings(failures, problem.job, *figures).values()
            losses.append([[way.interval_steps, *short([1 / (1 - way.lost_share)], 8)] for way in ways])
        except InputError:  # So slow that it would never end.
            losses.append(None)
    return {"checkpoint_gb": short((size / 1e9 for size in whole), 4), "losses": losses}
