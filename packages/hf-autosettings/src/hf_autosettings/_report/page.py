"""Puts the answer, the sizes that it was chosen from and their plans into one HTML file."""

import base64
import gzip
import html
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike, write_text
from hf_autosettings._report.plan_data import data_of
from hf_autosettings._report.search_command import Inputs, job_flags
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.comparison import Size, answer_of, size_from, verdict_of, winners
from hf_autosettings._search.explain import Explanation
from hf_autosettings._search.failures import Failures, assumptions
from hf_autosettings._search.results import Plan, tried_of
from hf_autosettings._search.size_choice import sizing_of
from hf_autosettings._search.whole_run import Run

_HERE = Path(__file__).parent


def write_report(
    plan: Plan,
    path: PathLike,
    *,
    budget: Budget | None = None,
    failures: Failures | None = None,
    yours: Explanation | None = None,
    changes: Sequence[str] = (),
) -> None:
    """One page that works offline. `yours` is shown beside the best, with the `changes` that lead there.

    A plan from `choose_size` brings its own limits, budget and failures.
    """
    if not isinstance(plan, Plan):
        raise InputError(f"a report shows one Plan, as `search` returns it, not a {type(plan).__name__}.")
    if sizing := sizing_of(plan):
        budget, failures = budget or sizing.limits.budget, failures or sizing.limits.failures
    write_page([size_from(plan, Run(budget, failures))], path, failures, [None], (), yours, changes)


def write_page(
    sizes: Sequence[Size],
    path: PathLike,
    failures: Failures | None,
    inputs: Sequence[Inputs | None],
    notes: Sequence[str],
    yours: Explanation | None = None,
    changes: Sequence[str] = (),
) -> None:
    """`inputs` has one for each size. `notes` and `yours` go with those that were asked for."""
    _, answer = answer_of(sizes) or ("", next((size for size in sizes if size.plan), sizes[0]))
    sizing, job = answer.plan and sizing_of(answer.plan), answer.job
    shown = [(size, given, notes, yours) for size, given in zip(sizes, inputs, strict=True)]
    if len(sizes) == 1 and sizing and sizing.cheaper:  # Or pages for two types could point to the dearer.
        shown.append((size_from(sizing.cheaper, Run(answer.budget, failures)), inputs[0], (), None))
    share, titles = (
        1 / max(sum(bool(size.plan) for size, *_ in shown), 1),
        winners([size for size, *_ in shown]),
    )
    data = {
        "model": {"name": job.model.name, "parameters": job.model.parameters},
        "global_batch": job.global_batch,
        "seq_len": job.seq_len,
        "tokens": answer.budget and answer.budget.tokens,
        "deadline_days": answer.limits and answer.limits.deadline_days,
        "max_cost": answer.limits and answer.limits.max_cost,
        "has_failures": bool(failures),
        "answer": [size is answer for size in sizes].index(True),
        "reasons": [*map(str, filter(None, [verdict_of(sizes)])), *(sizing.notes if sizing else ())],
        "changes": list(changes),
        "sizes": [
            _summary(size, titles)
            | {
                "search": job_flags(size.job, given),
                "plan": size.plan and data_of(_noted(size.plan, more, failures), failures, script, share),
            }
            for size, given, more, script in shown
        ],
    }
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), 6, mtime=0)
    parts = {
        "title": html.escape(f"{job.model.name} on {_name(answer)}"),
        "answer": html.escape(_first_line(answer, sizes)),
        "data": base64.b64encode(packed).decode(),
    }
    page = (_HERE / "report.html").read_text("utf-8")
    write_text(
        path,
        re.sub(r"\{\{([\w.]+)\}\}", lambda m: parts.get(m[1]) or (_HERE / m[1]).read_text("utf-8"), page),
    )


def _name(size: Size) -> str:
    return size.name.replace(" x ", " \u00d7 ", bool(size.document["devices"]))


def _first_line(answer: Size, sizes: Sequence[Size]) -> str:
    if not (answer.plan and answer.best):
        return "None of these sizes will do" if sizes[1:] else f"{_name(answer)}: no layout fits"
    if isinstance(tried_of(answer.plan).get(answer.best.layout), str):
        return f"{_name(answer)}: no trial gave a step time"
    return f"{_name(answer)}: {answer.outcome}"


def _summary(size: Size, titles: dict[str, Any]) -> dict[str, Any]:
    which = {"device": size.job.device.name, "devices": size.job.devices}
    return {
        "name": _name(size),
        "titles": [title for title, winner in titles.items() if winner == which],
        "price": size.budget and size.budget.price_per_device_hour,
        "why_none": size.why_none,
        "best": size.best
        and {key: size.figures.get(key) for key in ("step_time_s", "days", "days_range", "cost")},
    }


def _noted(plan: Plan, more: Sequence[str], failures: Failures | None) -> Plan:
    assumed = assumptions(failures, plan.job) if failures and plan.layouts else []
    return replace(plan, notes=tuple(dict.fromkeys([*plan.notes, *more, *assumed])))
