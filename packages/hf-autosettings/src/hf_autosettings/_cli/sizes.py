"""Searches over several device counts or types, and for a count that is not given."""

from argparse import Namespace
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import hf_autosettings as api
from hf_autosettings._cli import given, run_text, text
from hf_autosettings._cli.output import Output
from hf_autosettings._cli.run_text import Size
from hf_autosettings._input.notes import cautions_in
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.failures import assumptions
from hf_autosettings._search.job import Job
from hf_autosettings._search.notes import notes_of
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Plan
from hf_autosettings._search.size_choice import Limits, OutOfReach, cheapest_within, plan_within

if TYPE_CHECKING:
    from hf_autosettings._frameworks.setup import Setup


def white_search(args: Namespace, job: Job, setup: "Setup | None") -> Plan:
    return api.search(job, top=args.top, **given.search_pins(args, job, setup))


def chosen(args: Namespace, job: Job, setup: "Setup | None", run: given.Run) -> Plan:
    assert run.budget
    limits = Limits(run.budget, args.deadline_days, args.max_cost, run.failures)
    pins = given.search_pins(args, job, setup)
    compares_costs = args.deadline_days and len(args.price_per_device_hour or ()) > 1
    return (cheapest_within if compares_costs else plan_within)(
        limits, job, pins, lambda sized: white_search(args, sized, setup)
    )


def document_of(plan: Plan, run: given.Run) -> dict[str, Any]:
    document = plan.to_json()
    for entry, candidate in zip(document["layouts"], plan.layouts, strict=True):
        entry.update(run.figures(plan.job, candidate))
    return document


def compare(args: Namespace, names: list[str], runs: list[given.Run]) -> Output:
    sizes, notes, of_script = [], list[str](), []
    for name, run in zip(names, runs, strict=True):
        job, setup = given.job_of(args, name)
        of_script = list(setup.notes) if setup else []
        notes += notes_of(Problem.of(job))
        for devices in args.devices or [job.devices]:
            sizes.append(_size(args, replace(job, devices=devices), setup, run))
    notes += [note for size in sizes for note in size.notes]
    if failures := runs[0].failures:
        notes += assumptions(failures, max((size.job for size in sizes), key=lambda job: job.devices))
    document = {
        "model": {"name": job.model.name, "parameters": job.model.parameters},
        "sizes": [size.document for size in sizes],
        **run_text.winners(sizes),
        **({"notes": of_script, "warnings": cautions_in(of_script)} if of_script else {}),
    }
    # Under a limit on the cost alone, each type spends about all of it.
    judged_by = (
        "days" if not args.price_per_device_hour or (args.max_cost and not args.deadline_days) else "cost"
    )
    shown = text.with_notes(run_text.sizes_text(sizes, judged_by), dict.fromkeys([*notes, *of_script]))
    return Output(document, shown, status=int(not any(size.best for size in sizes)))


def _size(args: Namespace, job: Job, setup: "Setup | None", run: given.Run) -> Size:
    try:
        plan = chosen(args, job, setup, run) if given.chooses_size(args) else white_search(args, job, setup)
    except (NoLegalLayout, OutOfReach) as error:
        devices = None if isinstance(error, OutOfReach) else job.devices
        return Size(job, run.budget, no_answer(job, devices, error), None, str(error))
    best = next(iter(plan.layouts), None)
    return Size(plan.job, run.budget, document_of(plan, run), best, str(plan.shortfall or ""), _notes(plan))


def no_answer(job: Job, devices: int | None, error: Exception) -> dict[str, Any]:
    return {"device": job.device.name, "devices": devices, "layouts": [], "notes": [str(error)]}


def _notes(plan: Plan) -> list[str]:
    """Those on its best layout, under its size's name. The plan's own number layouts that a list does not show."""
    problem, job = Problem.of(plan.job), plan.job
    usual, general = notes_of(problem, plan.layouts, plan.fastest), notes_of(problem)
    of_best = [note for note in notes_of(problem, plan.layouts[:1]) if note not in general]
    return [note for note in plan.notes if note not in usual] + [
        type(note)(f"{job.devices} x {job.device.name}: {note}") for note in of_best
    ]
