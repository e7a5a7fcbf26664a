"""Planning that starts from a user's script."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.megatron.edits import flag_changes
from hf_autosettings._frameworks.megatron.kept_flags import demands
from hf_autosettings._frameworks.megatron.script_edits import as_script, script_changes
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._search.explain import Explanation, explain
from hf_autosettings._search.job import Job
from hf_autosettings._search.results import Candidate, Plan
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import DIMENSIONS, Layout, kept_choices, options_of

_SCRIPT_FRAMEWORKS = ("megatron", "mindspeed")
_ON_OFFER = (
    "schedule",
    "dp_overlap",
    "moe_dispatcher",
    "ep_overlap",
    "offload_optimizer",
    "reuse_fp32_param",
)
_TRAINED = ("optimizer", "mtp_layers", "lora_rank")


def settings_of(setup: Setup, device: Device, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `Job`: those given, and the script's for the rest."""
    settings = {name: getattr(setup, name) if value is None else value for name, value in given.items()}
    usual = "mindspeed" if device.kind == "npu" else "megatron"
    return settings | {"model": setup.model, "framework": settings["framework"] or usual}


def pins_of(setup: Setup, job: Job) -> dict[str, Any]:
    """The script's numerics and kernels stay. Another framework keeps only what is trained, if it has that."""
    if job.framework in (
        _SCRIPT_FRAMEWORKS if setup.framework in (None, *_SCRIPT_FRAMEWORKS) else [setup.framework]
    ):
        return kept_choices(setup.layout)
    offered = load_framework(job.framework).options
    return {
        name: value
        for name, value in options_of(setup.layout).items()
        if name in _TRAINED and name in offered and value in (offered[name] or [value])
    }


def explain_script(setup: Setup, job: Job, pins: Mapping[str, list[Any]]) -> Explanation:
    if any(len(values) > 1 for values in pins.values()):
        raise InputError("with --from-script, a pin changes the script's layout. Give each one value.")
    layout = replace(setup.layout, **{name: values[0] for name, values in pins.items()})
    explanation = explain(job, _rescaled(layout, job.devices))
    return replace(explanation, notes=(*explanation.notes, *setup.notes))


def limits_of(setup: Setup, job: Job, flags: Mapping[str, Any]) -> tuple[dict[str, list[Any]], list[str]]:
    """Pins that keep a search to what the script's other flags allow, and a note for each such flag."""
    pins: dict[str, list[Any]] = {}
    limited: dict[str, list[str]] = {}
    if job.framework not in _SCRIPT_FRAMEWORKS:
        return pins, []
    if not flags:
        if job.model.experts and setup.layout.moe_dispatcher not in (
            "deepep",
            "hybridep",
        ):  # They need DeepEP.
            pins["moe_dispatcher"] = sorted({"alltoall", setup.layout.moe_dispatcher})
        return pins, ["Any changes are in the flags' usual spelling, which your script may not use."]
    for name, values, flag in demands(as_script(flags), job, setup.layout):
        pins[name] = [value for value in pins.get(name, values) if value in values] or values
        limited.setdefault(flag, []).append(name)
    # The script shows that its framework has these, so they stay on offer.
    for name in _ON_OFFER:
        value, default = getattr(setup.layout, name), DIMENSIONS[name].default
        if value != default and name not in load_framework(job.framework).searched:
            pins.setdefault(name, [default, value])
    return pins, [
        f"The script's {flag} limits the search's {', '.join(each)}." for flag, each in limited.items()
    ]


def compare(
    setup: Setup, plan: Plan, flags: Mapping[str, Any] | None = None
) -> tuple[Explanation, list[str]]:
    """The script's layout against the plan's best, and the edits that lead from one to the other.

    `flags` are the script's own, by their names in Megatron's namespace. A log has none.
    """
    job, best = plan.job, next(iter(plan.layouts), None)
    theirs = job if job.framework in _SCRIPT_FRAMEWORKS else replace(job, framework="megatron")
    yours = explain(theirs, _rescaled(setup.layout, job.devices), against=best)
    if not best or theirs is not job or _is_faster(yours, best):
        return yours, []
    if not flags:
        return yours, flag_changes(job, yours.layout, best.layout)
    return yours, script_changes(as_script(flags), job, yours.layout, best.layout)


def _is_faster(yours: Explanation, best: Candidate) -> bool:
    """A pick gives up some speed for safety, which a script that already runs has no need of."""
    own = yours.candidate
    return bool(own and not yours.problems and own.headroom_gib >= 0 and own.step_time_s < best.step_time_s)


def compare_with_best(setup: Setup, plan: Plan) -> tuple[Explanation, list[str]]:
    if setup.framework not in ("torchtitan", "deepspeed"):
        return compare(setup, plan, setup.flags)
    # Only Megatron's flags have a list of edits.
    return explain_script(replace(setup, notes=()), replace(plan.job, framework=setup.framework), {}), []


def _rescaled(layout: Layout, devices: int) -> Layout:
    """As Megatron would run it on another number of devices."""
    dp = max(devices // (layout.tp * layout.pp * layout.cp), 1)
    # A script states the number of groups, so their size follows the replicas.
    group = layout.zero_group and max(layout.zero_group * dp // layout.dp, 1)
    return replace(layout, dp=dp, zero_group=group)
