"""Searches over several device counts or types, and for a count that is not given."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import hf_autosettings as api
from hf_autosettings._cli import given, run_text, text
from hf_autosettings._cli.output import Output
from hf_autosettings._input.notes import cautions_in
from hf_autosettings._search.comparison import notes_on, size_of, winners
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Plan
from hf_autosettings._search.size_choice import Limits, cheapest_within, plan_within
from hf_autosettings._search.whole_run import Run

if TYPE_CHECKING:
    from hf_autosettings._frameworks.setup import Setup


def plan_for(args: Namespace, setup: "Setup | None", run: Run, job: Job) -> Plan:
    """A white search: on the job's devices, or on as many as the limits call for."""

    def search(sized: Job) -> Plan:
        return api.search(sized, top=args.top, **given.search_pins(args, sized, setup))

    if not (run.budget and given.chooses_size(args)):
        return search(job)
    limits = Limits(run.budget, args.deadline_days, args.max_cost, run.failures)
    compares_costs = args.deadline_days and len(args.price_per_device_hour or ()) > 1
    return (cheapest_within if compares_costs else plan_within)(
        limits, job, given.search_pins(args, job, setup), search
    )


def inputs_of(args: Namespace, device: str) -> dict[str, list[str]]:
    """The flags that name where a job came from, which the job itself does not know."""
    named = {"model": args.model, "from-script": args.from_script, "device": device, "profile": args.profile}
    values = {"set": [f"{name}={value}" for name, value in args.set]}
    return {flag: [value] if value else [] for flag, value in named.items()} | values


def compare(args: Namespace, names: list[str], runs: list[Run]) -> Output:
    jobs, sizes = [], []
    for name, run in zip(names, runs, strict=True):
        job, setup = given.job_of(args, name)
        jobs.append(job)
        for devices in args.devices or [job.devices]:
            sizes.append(size_of(replace(job, devices=devices), run, partial(plan_for, args, setup, run)))
    of_script = list(setup.notes) if setup else []
    document = {
        "model": {"name": job.model.name, "parameters": job.model.parameters},
        "sizes": [size.document for size in sizes],
        **winners(sizes),
        **({"notes": of_script, "warnings": cautions_in(of_script)} if of_script else {}),
    }
    parts = run_text.sizes_text(sizes)
    if args.report:
        from hf_autosettings._report.page import write_page  # It is slow to import.

        inputs = [inputs_of(args, name) for name in names for _ in args.devices or [None]]
        write_page(sizes, args.report, runs[0].failures, inputs, of_script)
        parts.append(f"Wrote {args.report}.")
    notes = dict.fromkeys([*notes_on(jobs, sizes, runs[0].failures), *of_script])
    return Output(document, text.with_notes(parts, notes), status=int(not any(size.best for size in sizes)))
