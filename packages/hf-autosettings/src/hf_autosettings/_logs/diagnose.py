"""Why is my run slow? A log's measurements beside the cost model's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from hf_autosettings._frameworks.advice import limits_of
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike
from hf_autosettings._input.notes import Caution
from hf_autosettings._logs.causes import Cause, causes_of, step_time_s
from hf_autosettings._logs.log import Log, read_log
from hf_autosettings._logs.shape import LEAST_STEPS, Finding, irregularities
from hf_autosettings._model.load import ModelSource
from hf_autosettings._search.explain import explain
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate, time_error
from hf_autosettings._search.search import search
from hf_autosettings._spec.device import Device, device_names
from hf_autosettings._spec.layout import DIMENSIONS, OPTIONAL, Layout, kept_choices

_LEAST_GAP = 0.12  # Below this, or the model's own error, a gap says nothing about the run.
_LEAST_GAIN = 0.1
_MOST_CAUSES = 3
_OVER = 1.05  # Drivers differ by less in the memory that they report for one device.


@dataclass(frozen=True)
class Diagnosis:
    layout: Layout
    measured_step_time_s: float | None  # The median. None if the job ran out of memory before a step.
    predicted_step_time_s: float
    measured_memory_gib: float | None  # Allocated under Megatron, and reserved under torchtitan.
    predicted_memory_gib: float
    verdict: str
    findings: tuple[Finding, ...]  # Empty if nothing is amiss.
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "findings": list(map(asdict, self.findings)), "notes": list(self.notes)}


def diagnose(
    log: PathLike,
    *,
    device: Device | PathLike | None = None,
    model: ModelSource | None = None,
    devices: int | None = None,
    seq_len: int | None = None,
    values: Mapping[str, str] | None = None,
    **cluster: Any,
) -> Diagnosis:
    """`model`, `devices`, `seq_len` and `values` are as for `read_script`. Other keywords are those of a `Job`.

    The device and the size of a node are the log's, where it states them and they are not given.
    """
    run = read_log(log, values=values, devices=devices, model=model, seq_len=seq_len)
    job, layout = run.job(device, **cluster), run.setup.layout
    problem, best = Problem.of(job), _best(run, job)
    told = explain(job, layout, against=best)
    if not (predicted := told.candidate):
        raise InputError(f"{log}: its layout ({layout}) cannot be costed. {told.verdict}")
    measured_s, error = run.step_time_s, max(time_error(job)[0], _LEAST_GAP)
    predicted_s = predicted.step_time_s * run.refill_factor(problem)
    predicted_gib = problem.reserved_gib(layout) if run.is_memory_reserved else predicted.peak_allocated_gib

    findings, causes = list(irregularities(run.steps, run.times_s, run.paused)), list[Cause]()
    verdict, next_step = "It ran out of memory before it had timed a step.", ""
    is_slow = bool(measured_s and measured_s > (1 + error) * predicted_s)
    is_troubled = is_slow or bool(findings)
    if measured_s:
        ratio = measured_s / predicted_s
        is_fast, mfu = ratio < 1 / (1 + error), predicted.mfu * predicted.step_time_s / measured_s
        verdict = f"A step takes {measured_s:.3g} s, and {predicted_s:.3g} s is predicted"
        if is_slow:
            verdict += f": {ratio:.2g} times as long." if ratio >= 2 else f": {ratio - 1:.0%} longer."
            pace = "Its usual step is slow" if findings else "It is steadily slow"
            findings.insert(0, Finding("slow", f"{pace}, by more than the model's error of {error:.0%}."))
            causes = causes_of(run, problem)[:_MOST_CAUSES]
            findings += [cause.finding for cause in causes]
            next_step = causes[0].check if causes else "Profile one step."
            if not (causes and causes[0].is_shown):
                next_step += " If the devices idle between steps, look at the data loader."
        elif is_fast and mfu > 1 and layout.dtype in ("bf16", "fp16"):  # Other types have other peaks.
            verdict += "."
            message = (
                f"That would take {mfu:.0%} of the devices' peak FLOP/s, so the job is not as it was read."
            )
            findings.insert(0, Finding("impossible", message))
            next_step = "Check --device and the count of devices, and that no sequence is short or packed."
        elif is_fast:
            verdict += "."
            check = "Check" if run.hardware.device == job.device else "Check --device, and"
            message = f"It is faster than predicted. {check} that no sequence is short or packed."
            findings.insert(0, Finding("fast", message))
            next_step = "If the job is as stated, fit a profile to it with `hf-autosettings calibrate`."
        else:
            verdict += f", which is within the model's error of {error:.0%}."
    findings += run.troubles
    findings += _memory(run, predicted_gib, job.device, is_troubled)
    findings += _lacking_kernels(problem, layout, predicted)
    if run.out_of_memory:
        next_step = _after_running_out(predicted, best)
    elif best and measured_s and best.step_time_s < min((1 - _LEAST_GAIN) * predicted_s, measured_s):
        findings.append(
            Finding("layout", _better_layout(told.time_s["recompute"] / predicted_s, layout, best))
        )
        next_step = (
            next_step
            or "Try that layout. `hf-autosettings search --from-script` lists the edits to your script."
        )
    findings += [Finding("next", next_step)] if next_step else []

    notes = [*_other_device(run, job.device), *run.setup.notes, *told.notes]
    if not device:
        notes.append(f"The log names {run.hardware.device_name}, so the figures are for {job.device.name}.")
    if is_slow and job.devices > 1 and not (cluster.get("devices_per_node") or run.hardware.devices_per_node):
        notes.append(
            f"The log does not say how many devices a node has, so {job.devices_per_node} is assumed. "
            "Give --devices-per-node, or run the job with NCCL_DEBUG=INFO."
        )
    if measured_s and len(run.steps) < LEAST_STEPS:
        notes.append(
            f"Spikes and drift need {LEAST_STEPS} logged steps after the warm-up, and it has {len(run.steps)}."
        )
    if run.memory_gib and not run.is_memory_steady:
        notes.append(
            "The logged memory is of the first step, or of some stages only, so the peak may be higher."
        )
    return Diagnosis(
        layout,
        measured_s,
        predicted_s,
        run.memory_gib,
        predicted_gib,
        verdict,
        tuple(findings),
        tuple(notes),
    )


def _best(run: Log, job: Job) -> Candidate | None:
    pins = kept_choices(run.setup.layout) | limits_of(run.setup, job, {})[0]
    try:
        return next(iter(search(job, top=1, **pins).layouts), None)
    except InputError:  # The framework lacks one of the run's settings, as far as the planner knows.
        return None


def _after_running_out(predicted: Candidate, best: Candidate | None) -> str:
    if predicted.headroom_gib < 0:
        return (
            f"Try {best.layout}, which is predicted to fit."
            if best
            else "No layout is predicted to fit: use more devices."
        )
    return (
        f"It is predicted to leave {predicted.headroom_gib:.0f} GiB free, so look for what else takes memory: another process "
        "on the device, uneven routing, an evaluation or a save. Full recompute, or a smaller micro-batch, makes room."
    )


def _other_device(run: Log, device: Device) -> Iterator[str]:
    hardware, named = run.hardware, run.hardware.device
    chip = re.search(r"\bG?[ABH]\d{2,3}", hardware.device_name)
    if (
        (chip and chip[0].lower() not in (device.family, *re.split(r"\W", device.name.lower())))
        or (named and named.name != device.name and device.name in device_names())
        or not hardware.has_memory_of(device)
    ):
        yield Caution(
            f"The log says that it ran on {hardware.device_name} with {hardware.device_gib:.0f} GiB, but the figures "
            f"are for {device.name}. Check --device{f': that is {named.name}' if named else ''}."
        )
    elif (run.memory_gib or 0) > _OVER * device.memory_gib:
        yield Caution(f"The log shows more memory in use than {device.name} has. Check --device.")


def _memory(run: Log, predicted_gib: float, device: Device, is_slow: bool) -> Iterator[Finding]:
    measured_gib, limit_gib = run.memory_gib, run.hardware.device_gib or device.memory_gib
    if run.out_of_memory:
        yield Finding(
            "memory", f"It ran out of memory. {predicted_gib:.0f} GiB of {limit_gib:.0f} is predicted."
        )
    elif not measured_gib:
        if predicted_gib > 1.2 * limit_gib:
            yield Finding(
                "memory",
                f"It ran, though {predicted_gib:.0f} GiB of {limit_gib:.0f} is predicted. So it shards, recomputes "
                "or offloads more than the log shows, and these figures are not for that. State it with --set.",
            )
    elif 0.95 * limit_gib < measured_gib <= _OVER * limit_gib:
        retries = (
            " So near the limit, the allocator has to free and retry, which can slow steps several times."
        )
        yield Finding("memory", f"{measured_gib:.0f} GiB of {limit_gib:.0f} is in use.{retries * is_slow}")
    elif measured_gib > 1.2 * predicted_gib or (run.is_memory_steady and measured_gib < predicted_gib / 1.2):
        yield Finding("memory", f"It uses {measured_gib:.1f} GiB, and {predicted_gib:.1f} GiB is predicted.")


def _lacking_kernels(problem: Problem, layout: Layout, predicted: Candidate) -> Iterator[Finding]:
    """Those that the run's own arguments turn off."""
    usual: dict[str, Any] = {"attention": "flash", "fused_norm": True, "kernels_off": None}
    if layout.dtype == "fp32" and "bf16" in problem.framework.dtypes:
        usual["dtype"] = "bf16"
    if "compile" in problem.framework.options:
        usual["compile"] = True
    own = {name: getattr(layout, name) for name in usual}
    lacking = ", ".join(
        f"{name} {'off' if value is False else value}" for name, value in own.items() if value != usual[name]
    )
    gain = 1 - step_time_s(problem, replace(layout, **usual)) / predicted.step_time_s
    if gain >= _LEAST_GAIN / 2:
        yield Finding(
            "kernel", f"It runs with {lacking}. The usual kernels would take {gain:.0%} off a step."
        )


def _better_layout(share: float, layout: Layout, best: Candidate) -> str:
    """`share` is that of recompute in the run's step."""
    why = f" Recompute takes {share:.0%} of this one's step." if share >= _LEAST_GAIN else ""
    # A layout's text leaves these out, and the time rests on them.
    switches = "".join(
        f" {name}={'on' if getattr(best.layout, name) else 'off'}"
        for name in DIMENSIONS
        if name not in OPTIONAL and getattr(best.layout, name) is (not getattr(layout, name))
    )
    return f"{best.layout}{switches} is predicted to take {best.step_time_s:.3g} s.{why}"
