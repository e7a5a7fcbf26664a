"""Planning that starts from a user's script."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.reading import framework_of, reader_of
from hf_autosettings._frameworks.registry import find_adapter
from hf_autosettings._frameworks.setup import Editing, Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._search.explain import Explanation, explain
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Plan
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import kept_choices, options_of

_TRAINED = ("optimizer", "mtp_layers", "lora_rank", "lora_targets")


def settings_of(setup: Setup, device: Device, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `Job`: those given, and the script's for the rest."""
    settings = {name: getattr(setup, name) if value is None else value for name, value in given.items()}
    return settings | {"model": setup.model, "framework": given["framework"] or framework_of(setup, device)}


def pins_of(setup: Setup, job: Job) -> dict[str, Any]:
    """The script's numerics and kernels stay. Another framework keeps only what is trained, if it has that."""
    if (adapter := find_adapter(job.framework)) and adapter.takes(setup):
        return kept_choices(setup.layout)
    offered = load_framework(job.framework).options
    return {
        name: value
        for name, value in options_of(setup.layout).items()
        # Without its quantization, the plan would be for another job.
        if name == "quantization"
        or (name in _TRAINED and name in offered and value in (offered[name] or [value]))
    }


def explain_script(setup: Setup, job: Job, pins: Mapping[str, list[Any]]) -> Explanation:
    if any(len(values) > 1 for values in pins.values()):
        raise InputError("with --from-script, a pin changes the script's layout. Give each one value.")
    layout = replace(setup.layout, **{name: values[0] for name, values in pins.items()})
    explanation = explain(job, replace(setup, layout=layout).layout_on(job.devices))
    return replace(explanation, notes=(*explanation.notes, *setup.notes))


def limits_of(setup: Setup, job: Job, flags: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    adapter = find_adapter(job.framework)
    if setup.editing:
        return setup.editing.limits if job.framework == framework_of(setup, job.device) else {}, []
    pins, notes = adapter.limits(job, setup.layout, flags) if adapter else ({}, [])
    if setup.limits and job.framework == framework_of(setup, job.device):
        pins |= setup.limits
    return pins, notes


def advise(setup: Setup, plan: Plan, chose_the_count: bool) -> tuple[Explanation, list[str], list[str]]:
    """The script's layout beside the plan's best, the edits that lead from one to the other, and notes."""
    yours, changes = (
        _edited(setup, setup.editing, plan) if setup.editing else reader_of(setup).compare(setup, plan)
    )
    devices, notes = plan.job.devices, [*setup.notes, *limits_of(setup, plan.job, setup.flags)[1]]
    if setup.devices != devices:
        notes.insert(0, f"Your script has {setup.devices} devices. It is shown as it would run on {devices}.")
        if chose_the_count:
            changes.insert(0, f"run on {devices} devices in place of {setup.devices}")
    return yours, changes, notes


def _edited(setup: Setup, editing: Editing, plan: Plan) -> tuple[Explanation, list[str]]:
    job, best = (
        replace(plan.job, framework=framework_of(setup, plan.job.device)),
        next(iter(plan.layouts), None),
    )
    is_own = job.framework == plan.job.framework
    yours = explain(job, setup.layout_on(job.devices), against=best if is_own else None)
    own = yours.candidate
    # A pick gives up some speed for safety, which a file that already runs has no need of.
    if not best or (
        own and not yours.problems and own.headroom_gib >= 0 and own.step_time_s < best.step_time_s
    ):
        return yours, []
    if not is_own:
        return yours, [f"run under {plan.job.framework}, as --emit {plan.job.framework} shows"]
    return yours, editing.edits(yours.layout, best.layout, job.global_batch)
