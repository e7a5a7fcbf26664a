"""Black and mixed search: the cost model orders the layouts, and trials decide."""

from dataclasses import replace
from typing import Any

import numpy as np

from hf_autosettings._input.errors import unknown_name
from hf_autosettings._search.choice import ranking
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate, Plan, Space, throughput
from hf_autosettings._search.search import plain_search, whole_space
from hf_autosettings._spec.columns import Array
from hf_autosettings._spec.layout import Layout
from hf_autosettings._trials.campaign import campaign_for
from hf_autosettings._trials.runner import Outcome
from hf_autosettings._trials.settings import Trials

_MIXED_TRIALS = 5
_COULD_FIT = 1.1  # Times the device's memory: the model may be that far out.


def measured_search(
    job: Job, trials: Trials | None = None, *, type: str = "mixed", top: int = 3, **pins: Any
) -> Plan:
    """Measures the cost model's best five (`mixed`), or every layout that could fit (`black`).

    Nodes other than the first run its trials, and return a plan without layouts.
    """
    if type not in ("black", "mixed"):
        raise unknown_name("measured search type", type, ("black", "mixed"))
    white = plain_search(job, top, pins)
    space = whole_space(white)
    order = _most_promising_first(space, with_variants=type == "black")
    planned = len(order) if type == "black" else min(max(_MIXED_TRIALS, top), len(order))

    with campaign_for(job, trials or Trials()) as campaign:
        if campaign is None:
            return replace(white, layouts=(), shortfall=None)
        measured: list[Candidate] = []
        tried: dict[Layout, Outcome] = {}
        # Where trials fail, mixed search looks further down for enough layouts that run, but not forever.
        for position, row in enumerate(order[: 2 * planned]):
            if position >= planned and (
                len(measured) >= top or not any(o.status in ("ok", "oom") for o in tried.values())
            ):
                break
            candidate = space.candidate(row)
            best_s = min((each.step_time_s for each in measured), default=float("inf"))
            outcome = campaign.measure(job, candidate.layout, planned, best_s)
            if outcome is None:
                break
            tried[candidate.layout] = outcome
            if outcome.step_time_s:
                measured.append(_as_measured(job, candidate, outcome.step_time_s, outcome))

    notes = [*job.model.assumptions, *filter(None, [campaign.ended_by])]
    if failed := [outcome.status for outcome in tried.values() if outcome.status != "ok"]:
        kinds = ", ".join(f"{failed.count(status)} {status}" for status in dict.fromkeys(failed))
        notes.append(
            f"{len(failed)} of {len(tried)} trials did not run ({kinds}): see {campaign.store.path}."
        )
    untried = [candidate for candidate in white.layouts if candidate.layout not in tried]
    best = [*sorted(measured, key=lambda candidate: candidate.step_time_s), *untried][:top]
    shortfall = None if best else white.shortfall
    results: dict[Layout, Candidate | str] = {layout: outcome.status for layout, outcome in tried.items()}
    results |= {each.layout: each for each in measured}
    return replace(
        white, layouts=tuple(best), notes=tuple(notes), shortfall=shortfall, trials=len(tried), _tried=results
    )


def _most_promising_first(space: Space, with_variants: bool) -> Array:
    estimates = space.estimates
    could_fit = estimates.needed_gib <= _COULD_FIT * space.problem.job.device.memory_gib
    first = ranking(space, next(filter(np.any, (estimates.safe, estimates.fits)), could_fit))
    if not with_variants:
        return first
    could_fit[first] = False
    rest = np.flatnonzero(could_fit)
    return np.concatenate([first, rest[np.argsort(estimates.step_time_s[rest], kind="stable")]])


def _as_measured(job: Job, predicted: Candidate, step_time_s: float, outcome: Outcome) -> Candidate:
    peak_gib = outcome.peak_allocated_gib or predicted.peak_allocated_gib
    return replace(
        predicted,
        step_time_s=step_time_s,
        step_time_range_s=(outcome.fastest_step_s or step_time_s, outcome.slowest_step_s or step_time_s),
        peak_allocated_gib=peak_gib,
        headroom_gib=max(predicted.headroom_gib + predicted.peak_allocated_gib - peak_gib, 0.0),
        measured=True,
        memory_measured=outcome.peak_allocated_gib is not None,
        **throughput(job, predicted.layout, step_time_s),
    )
