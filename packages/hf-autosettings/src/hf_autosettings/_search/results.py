"""What a search returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._input.notes import Caution, cautions_in
from hf_autosettings._model.logged_flops import logged_flops_per_token
from hf_autosettings._model.model import flops_per_sequence
from hf_autosettings._search.job import Job
from hf_autosettings._search.pins import Pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.columns import Layouts
from hf_autosettings._spec.layout import Layout
from hf_autosettings._spec.profile import error_key

# For a device and framework never measured together: what four in five runs stay within when their whole
# table is left out of the fit (docs/reference/cost-model.md), rounded up. It is doubled for a device that was never measured.
_UNSEEN_DENSE_ERROR, _UNSEEN_EXPERTS_ERROR = 0.2, 0.3
_MEGATRON_VOCAB_MULTIPLE = 128


@dataclass(frozen=True)
class Candidate:
    """A layout with its figures. `measured` and `memory_measured` say which of them a trial gave."""

    layout: Layout
    step_time_s: float
    step_time_range_s: tuple[float, float]  # The validation error, or the fastest and slowest measured step.
    predicted_step_time_s: float
    peak_allocated_gib: float
    headroom_gib: float  # Left on the fullest device, after the allocator and the runtime. Negative: no fit.
    tokens_per_s: float
    mfu: float
    measured: bool = False
    memory_measured: bool = False
    tflops_per_device: float = 0.0  # As Megatron-LM logs it.
    host_gib: float = 0.0  # What is offloaded to the fullest host's memory.

    def to_json(self) -> dict[str, Any]:
        figures = asdict(self)
        return {**figures.pop("layout"), **figures, "step_time_range_s": list(self.step_time_range_s)}


@dataclass(frozen=True)
class Shortfall:
    """Why nothing fits, and what would. The counts are None if no cluster within the limits would do."""

    nearest: Layout
    excess_gib: float
    fewest_devices: int | None
    fewest_devices_in_whole_nodes: int | None
    settings: tuple[str, ...] = ()  # With any one of these, the job fits on its own devices.
    changes_training: bool = False  # Of those settings.

    def __str__(self) -> str:
        text = f"No layout fits: the leanest ({self.nearest}) needs {self.excess_gib:.1f} GiB more on each device."
        if self.settings:
            which = "Another rank, precision or optimiser" if self.settings[1:] else "That"
            but = f" {which} changes what is trained, or how exactly." * self.changes_training
            text += f" It would fit with {', or with '.join(self.settings)}.{but}"
        if self.fewest_devices is None:
            return f"{text} More devices would not help: shorten the sequence, or free any pinned dimension."
        text += f" The fewest devices that would fit are {self.fewest_devices}"
        whole = self.fewest_devices_in_whole_nodes
        return text + (f" ({whole} in whole nodes)." if whole not in (None, self.fewest_devices) else ".")


class Space(NamedTuple):
    """The layouts that a search evaluated."""

    problem: Problem
    layouts: Layouts
    estimates: Estimates
    evaluated: int = 0  # With those that were costed and then dropped.

    def candidate(self, row: int) -> Candidate:
        job, estimates = self.problem.job, self.estimates
        layout, time_s, error = self.layouts.row(row), float(estimates.step_time_s[row]), time_error(job)[0]
        return Candidate(
            layout=layout,
            step_time_s=time_s,
            step_time_range_s=(time_s / (1 + error), time_s * (1 + error)),
            predicted_step_time_s=time_s,
            peak_allocated_gib=float(estimates.allocated_gib[row]),
            headroom_gib=job.device.memory_gib - float(estimates.needed_gib[row]),
            host_gib=self.problem.host_gib(layout),
            **throughput(job, layout, time_s),
        )


@dataclass(frozen=True)
class Plan:
    job: Job
    layouts: tuple[Candidate, ...]  # Best first.
    evaluated: int
    notes: tuple[str, ...]
    _space: Space = field(repr=False, compare=False)
    shortfall: Shortfall | None = None
    trials: int = 0  # Measurements that the result rests on, reused ones included.
    _pins: Pins = field(default_factory=dict, repr=False, compare=False)
    # Every trial: its figures, or how it failed.
    _tried: Mapping[Layout, Candidate | str] = field(default_factory=dict, repr=False, compare=False)
    fastest: Candidate | None = None  # As predicted, of all that fit, however tight or intricate.

    def to_json(self) -> dict[str, Any]:
        job = self.job
        return {
            "model": {"name": job.model.name, "parameters": job.model.parameters},
            "device": job.device.name,
            "devices": job.devices,
            "framework": job.framework,
            "global_batch": job.global_batch,
            "seq_len": job.seq_len,
            "validated": _is_validated(job),
            "evaluated": self.evaluated,
            "trials": self.trials,
            "layouts": [candidate.to_json() for candidate in self.layouts],
            "fastest": self.fastest.to_json() if self.fastest else None,
            "shortfall": asdict(self.shortfall) if self.shortfall else None,
            "notes": list(self.notes),
            "warnings": cautions_in(self.notes),
        }


def space_of(plan: Plan) -> Space:
    return plan._space


def pins_of(plan: Plan) -> Pins:
    return plan._pins


def tried_of(plan: Plan) -> Mapping[Layout, Candidate | str]:
    return plan._tried


def _is_validated(job: Job) -> bool:
    return any(pair.startswith(f"{job.device.name.lower()}/") for pair in job.profile.errors)


def time_error(job: Job) -> tuple[float, str | None]:
    """The relative error to expect, and a warning where no measured run backs it."""
    errors, device, has_experts = job.profile.errors, job.device.name, bool(job.model.experts)
    if (error := errors.get(error_key(device, job.framework, has_experts))) is not None:
        return error, None
    unseen = _UNSEEN_EXPERTS_ERROR if has_experts else _UNSEEN_DENSE_ERROR
    if _is_validated(job):
        kind = "a model with experts" if has_experts else "a dense model"
        return unseen, (
            f"No measured run has {kind} on {device} under {job.framework}, "
            f"so the range is that of a new case: {unseen:.0%}."
        )
    return 2 * unseen, Caution(
        f"{device} is not validated: it has not been checked against measured runs. "
        "Measure it with `hf-autosettings profile`."
    )


def throughput(job: Job, layout: Layout, step_time_s: float) -> dict[str, Any]:
    """MFU is against the bf16 peak under fp8 too, as is usual."""
    peak_tflops = job.device.fp32_tflops if layout.dtype == "fp32" else job.device.bf16_tflops
    passes = 2 / 3 if layout.lora_rank else 1  # Frozen weights need no gradient.
    flops = (
        flops_per_sequence(job.model, job.seq_len, layout.mean_document_len or 0) * job.global_batch * passes
    )
    padded_to = _MEGATRON_VOCAB_MULTIPLE * layout.tp
    logged = logged_flops_per_token(job.model, job.seq_len, padded_to, layout.mtp_layers)
    return {
        "tokens_per_s": job.global_batch * job.seq_len / step_time_s,
        "mfu": flops / (step_time_s * job.devices * peak_tflops * 1e12),
        "tflops_per_device": logged * job.global_batch * job.seq_len / (step_time_s * job.devices * 1e12),
    }
