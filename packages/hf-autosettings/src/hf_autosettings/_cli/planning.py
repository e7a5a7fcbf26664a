"""The commands that take a job: search, explain and profile."""

from argparse import Namespace
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import hf_autosettings as api
from hf_autosettings._cli import given, run_text, sizes, text
from hf_autosettings._cli.output import Output
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.notes import cautions_in
from hf_autosettings._search.comparison import no_answer, size_from
from hf_autosettings._search.failures import assumptions
from hf_autosettings._search.job import Job
from hf_autosettings._search.pins import read_pins
from hf_autosettings._search.results import Plan
from hf_autosettings._search.size_choice import OutOfReach
from hf_autosettings._search.whole_run import Run
from hf_autosettings._trials.settings import Trials

if TYPE_CHECKING:
    from hf_autosettings._frameworks.base import Rewriter
    from hf_autosettings._frameworks.setup import Setup


def search(args: Namespace) -> Output:
    names = given.device_names(args)
    runs = given.runs_of(args, len(names))
    if args.type == "white" and given.trials_of(args) != Trials(command=[]):
        raise InputError(
            "a white search runs no trials. Add --type mixed or --type black, or drop the trial options."
        )
    if given.chooses_size(args):
        limit = "--max-cost" if args.deadline_days is None else "--deadline-days"
        given.refuse_together(args, f"{limit}, which chooses the count,", "devices", "type", "dist_train")
    if len(names) > 1 or len(args.devices or ()) > 1:
        mode = "a list of devices" if len(names) > 1 else "a list of device counts"
        given.refuse_together(args, mode, "type", "emit", "dist_train")
        return sizes.compare(args, names, runs)

    job, setup = given.job_of(args, names[0])
    pins = given.search_pins(args, job, setup)
    if args.dist_train:
        return _split(args, job, setup, pins)
    if args.emit and not _rewriter(setup, job):  # Before a search, which may take trials.
        from hf_autosettings._frameworks.emit import statement_of

        statement_of(job, any(read_pins(pins).get("lora_rank", ())))
    if args.type == "white":
        try:
            plan = sizes.plan_for(args, setup, runs[0], job)
        except OutOfReach as error:
            return Output(no_answer(job, None, error), "", f"hf-autosettings: {error}", 1)
    else:
        plan = api.measured_search(job, given.trials_of(args), type=args.type, top=args.top, **pins)
        if args.node_rank:
            return Output(plan.to_json(), "The search has ended. Node 0 has the result.")
    return _plan_output(args, plan, setup, runs[0])


def _rewriter(setup: "Setup | None", job: Job) -> "Rewriter | None":
    if not setup:
        return None
    from hf_autosettings._frameworks.reading import reader_of

    return reader_of(setup).rewriter(setup, job)


def _split(args: Namespace, job: Job, setup: "Setup | None", pins: dict[str, Any]) -> Output:
    given.refuse_together(args, "--dist-train", "type", "emit", "report", "tokens", "device_mtbf_hours")
    split = api.search_dist_train(job, top=args.top, **pins)
    split = replace(split, notes=(*split.notes, *(setup.notes if setup else ())))
    found = bool(split.splits or split.together)
    return Output(
        split.to_json(), text.with_notes(text.split_text(split), split.notes), status=int(not found)
    )


def _plan_output(args: Namespace, plan: Plan, setup: "Setup | None", run: Run) -> Output:
    best = next(iter(plan.layouts), None)
    size, parts, notes = size_from(plan, run), text.plan_text(plan, run.budget), list(plan.notes)
    document = dict(size.document)
    if best and run.failures:
        parts += run_text.failures_text(document["layouts"][0]["failures"])
        notes += assumptions(run.failures, plan.job)
        if best.layout.lora_rank:
            notes.append(
                "The checkpoint counts the frozen weights too. One of the adapters alone is far smaller."
            )
    if size.limits:
        parts.append(run_text.answer_text(size))
    yours, changes = None, list[str]()
    if setup:
        from hf_autosettings._frameworks import advice  # Only a script needs it, and it is slow to import.

        yours, changes, of_script = advice.advise(setup, plan, given.chooses_size(args))
        document |= {"yours": yours.to_json(), "changes": changes}
        parts += text.comparison_text(yours, best, changes)
        notes += of_script
    if args.report:
        from hf_autosettings._report.page import write_page  # It is slow to import.

        inputs = [sizes.inputs_of(args, args.device)]
        write_page([size], args.report, run.failures, inputs, notes, yours, changes)
        parts.append(f"Wrote {args.report}.")
    document |= {"notes": notes, "warnings": cautions_in(notes)}

    failure = str(plan.shortfall or "")
    if args.type != "white" and not (failure or (best and best.measured)):
        failure = "No trial gave a step time."
    if args.emit and best:
        if yours and (rewrite := _rewriter(setup, plan.job)):
            from hf_autosettings._frameworks.emit import emit_script

            emitted, to_add = emit_script(rewrite, plan.job, yours.layout, best.layout), ""
        else:
            emitted = api.emit(plan.job, best)
            to_add = "Add your data, tokenizer and learning rate to the command."
        nodes = " Run the command on every node, with MASTER_ADDR set to the first." * (
            "MASTER_ADDR" in emitted.command
        )
        aside = text.with_notes([*parts, failure], dict.fromkeys([*notes, *emitted.notes]))
        aside = f"{aside}\n\n{(to_add + nodes).strip()}".rstrip()
        return Output(
            document | {"emit": asdict(emitted) | {"warnings": cautions_in(emitted.notes)}},
            emitted.command,
            failure if args.json else aside,
            bool(failure),
        )
    if args.emit and not args.json:  # The output is headed for a script, where prose has no place.
        return Output(document, "", text.with_notes([*parts, failure], notes), 1)
    return Output(document, text.with_notes(parts, notes), failure, bool(failure))


def explain(args: Namespace) -> Output:
    job, setup = given.job_of(args, *given.device_names(args))
    pins = given.pins_of(args)
    from hf_autosettings._frameworks import advice

    explanation = advice.explain_script(setup, job, pins) if setup else api.explain(job, **pins)
    return Output(
        explanation.to_json(), text.with_notes(text.explanation_text(job, explanation), explanation.notes)
    )


def profile(args: Namespace) -> Output:
    job, setup = given.job_of(args, *given.device_names(args))
    fitted = api.measure_profile(
        job, given.trials_of(args), layers=args.layers, **given.search_pins(args, job, setup)
    )
    if args.node_rank:
        return Output({"profile": None}, "The trials have ended. Node 0 has the profile.")
    fitted.save(args.output)
    return Output({"profile": args.output}, f"Wrote {args.output}. Plan with --profile {args.output}.")
