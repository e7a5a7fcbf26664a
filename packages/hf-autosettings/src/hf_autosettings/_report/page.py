"""Puts a plan's data and the page into one HTML file."""

import base64
import gzip
import html
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_autosettings._frameworks.registry import adapter_names
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike, write_text
from hf_autosettings._report import columns
from hf_autosettings._report.columns import Pool, short
from hf_autosettings._report.listing import Listing, listing
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.explain import CAUSES, Explanation, at_the_peak
from hf_autosettings._search.failures import Failures, savings, state_bytes
from hf_autosettings._search.problem import SURVIVED_IMBALANCE, TIGHT_SHARE, Problem
from hf_autosettings._search.results import Candidate, Plan, pins_of, time_error
from hf_autosettings._spec.columns import Layouts
from hf_autosettings._spec.layout import decode

_HERE = Path(__file__).parent
# Writing a command takes a millisecond or two. For other layouts, the page gives the pins that print it.
_COMMANDS_OF_FASTEST, _COMMANDS_OF_KINDS = 2000, 300


def write_report(
    plan: Plan,
    path: PathLike,
    *,
    budget: Budget | None = None,
    failures: Failures | None = None,
    yours: Explanation | None = None,
    changes: Sequence[str] = (),
) -> None:
    """One page that works offline. `yours` is shown beside the best, with the `changes` that lead there."""
    if not isinstance(plan, Plan):
        raise InputError(f"a report shows one Plan, as `search` returns it, not a {type(plan).__name__}.")
    job = plan.job
    data = data_of(plan, failures, yours) | {"budget": budget and vars(budget), "changes": list(changes)}
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    parts = {
        "title": html.escape(f"{job.model.name} on {job.devices:,} \u00d7 {job.device.name}"),
        "data": base64.b64encode(packed).decode(),
    }
    page = (_HERE / "report.html").read_text("utf-8")
    write_text(
        path,
        re.sub(r"\{\{([\w.]+)\}\}", lambda m: parts.get(m[1]) or (_HERE / m[1]).read_text("utf-8"), page),
    )


def data_of(plan: Plan, failures: Failures | None = None, yours: Explanation | None = None) -> dict[str, Any]:
    job, listed, pool = plan.job, listing(plan), Pool()
    problem, layouts, _, _ = listed.space
    detailed, memory_kinds = columns.details(problem, layouts, pool)
    rows = _figures(listed) | detailed
    commands = columns.commands(problem, layouts, _with_commands(listed), pool)
    if yours and yours.candidate:
        layouts = layouts.followed_by(problem.rows(yours.layout))
        for name, value in _your_row(yours, yours.candidate, pool).items():
            rows[name].append(value)
    timelines, rows["timeline"] = columns.timelines(problem, layouts)
    return {
        **replace(plan, layouts=()).to_json(),
        "evaluated": listed.evaluated,
        "fitting": listed.fitting,
        "caveats": listed.caveats,
        "shortfall": str(plan.shortfall or ""),
        "pins": {name: [decode(name, code) for code in codes] for name, codes in pins_of(plan).items()},
        "memory_gib": job.device.memory_gib,
        "tight_gib": TIGHT_SHARE * job.device.memory_gib,
        "imbalance": SURVIVED_IMBALANCE,
        "error": time_error(job)[0],
        "unchecked": time_error(job)[1],
        "emits": job.framework in adapter_names(),
        "job_mtbf_hours": failures and failures.device_mtbf_hours / job.devices,
        "verdict": yours and yours.verdict,
        "causes": list(CAUSES.values()),
        "memory_kinds": memory_kinds,
        "directions": [each.value for each in columns.DIRECTIONS],
        "dimensions": columns.dimensions(problem, layouts),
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
        "measured": [None] * len(layouts),
        "failed": [trial if isinstance(trial, str) else None for trial in listed.trials],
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
        "measured": None,
        "failed": None,
        "causes": short(yours.time_s.values(), 3),
        "stages": columns.stages(pool, layers, micro_batch_s, memory_gib)[0],
    }


def _with_commands(listed: Listing) -> list[int]:
    fits = listed.space.estimates.fits
    of_kinds = [row for row, number in enumerate(listed.numbers) if "." not in number][:_COMMANDS_OF_KINDS]
    wanted = {*range(min(len(fits), _COMMANDS_OF_FASTEST)), *of_kinds}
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
