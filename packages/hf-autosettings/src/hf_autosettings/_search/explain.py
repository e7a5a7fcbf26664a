"""One layout in detail: where its time and memory go, and why it is illegal, too big or not the best."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hf_autosettings._cost.memory import memory_of
from hf_autosettings._cost.step_time import StepTime, step_time_of, times_by_cause
from hf_autosettings._cost.workload import Workload
from hf_autosettings._input.notes import cautions_in
from hf_autosettings._search.builder import NoLegalLayout
from hf_autosettings._search.evaluate import evaluate_best
from hf_autosettings._search.job import Job
from hf_autosettings._search.notes import notes_of
from hf_autosettings._search.pins import read_pins
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate, Space
from hf_autosettings._search.rules import broken_rules, impossibilities
from hf_autosettings._search.search import leanest, search
from hf_autosettings._search.space import default_dtype
from hf_autosettings._spec.columns import Amount, Array, Layouts
from hf_autosettings._spec.device import GIB
from hf_autosettings._spec.layout import DIMENSIONS, LAYOUT_COLUMNS, Layout, decode, options_of

CAUSES = {
    "matmul": "matrix multiplies",
    "attention": "attention",
    "memory_bound": "memory-bound kernels",
    "recompute": "recompute",
    "host": "waiting for the host to launch",
    "tp_traffic": "tensor-parallel traffic",
    "cp_traffic": "context-parallel traffic",
    "ep_traffic": "expert traffic",
    "pp_traffic": "pipeline traffic",
    "dp_traffic": "gradient and weight traffic",
    "offload": "traffic to and from the host",
    "bubble": "pipeline bubble",
    "optimizer": "optimiser step",
    "stragglers": "waiting for the slowest device",
}
MEAN_CAUSES = CAUSES | {"uneven": "uneven stages"}


@dataclass(frozen=True)
class Stage:
    layers: int
    micro_batch_s: float  # Forward and backward.
    memory_gib: dict[str, float]  # By kind. With headroom and the runtime, it adds up to what must fit.


@dataclass(frozen=True)
class Explanation:
    layout: Layout
    problems: tuple[str, ...]  # The rules that it breaks.
    verdict: str
    candidate: Candidate | None = None  # None if it cannot even be costed.
    time_s: dict[str, float] = field(default_factory=dict)  # By cause; adds up to the step.
    stages: tuple[Stage, ...] = ()
    best: Candidate | None = None
    notes: tuple[str, ...] = ()
    _mean_time_s: dict[str, float] = field(default_factory=dict, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "layout": self.candidate.to_json() if self.candidate else asdict(self.layout),
            "legal": not self.problems,
            "fits": self.candidate is not None and self.candidate.headroom_gib >= 0,
            "problems": list(self.problems),
            "verdict": self.verdict,
            "time_s": self.time_s,
            "stages": [asdict(stage) for stage in self.stages],
            "best": self.best.to_json() if self.best else None,
            "notes": list(self.notes),
            "warnings": cautions_in(self.notes),
        }


class Breakdowns(NamedTuple):
    """Of many layouts, one to a column. All but the times have a row for each stage."""

    time_s: dict[str, Array]
    layers: Array
    micro_batch_s: Array
    memory_gib: dict[str, Array]
    mean_time_s: dict[str, Array]  # By MEAN_CAUSES.


def at_the_peak(memory_gib: Mapping[str, Amount]) -> dict[str, Amount]:
    """With `reused` taken off the kinds that it stands for, as a stacked bar needs."""
    sizes = dict(memory_gib)
    left = -sizes.pop("reused", 0.0)
    for kind in ("logits", "gradients", "activations"):
        gone = np.minimum(sizes[kind], left)
        sizes[kind], left = sizes[kind] - gone, left - gone
    return sizes


def breakdowns(problem: Problem, layouts: Layouts) -> Breakdowns:
    load, constants = problem.cost.workload(layouts, every_stage=True), problem.cost.constants
    step, memory = step_time_of(load, constants), memory_of(load, constants)
    causes, shape = times_by_cause(load, step), step.stage_s.shape
    by_kind = {kind: size / GIB for kind, size in memory.by_kind.items()} | {"runtime": memory.runtime_gib}
    return Breakdowns(
        {name: causes[name] for name in CAUSES},
        np.broadcast_to(load.stages.layers, shape),
        step.stage_s,
        {kind: np.broadcast_to(size, shape) for kind, size in by_kind.items()},
        _mean_times(load, step),
    )


def _mean_times(load: Workload, step: StepTime) -> dict[str, Array]:
    """The step as the average stage sees it, for comparing layouts.

    As the slowest stage sees it, one layer too many would read as slower kernels.
    """
    inside = {
        name: load.over_layers([kind.parts[name] for kind in step.kinds])
        + load.at_ends(step.front.parts[name], step.back.parts[name])
        for name in step.back.parts
    }
    inside["recompute"] += load.recomputed * load.over_layers([kind.redo_s for kind in step.kinds])
    inside["offload"] = step.offload_s + np.zeros_like(step.stage_s)
    inside["uneven"] = step.stage_s.max(axis=0) - step.stage_s
    return {
        name: load.micro_batches * inside.get(name, 0 * step.stage_s).mean(axis=0)
        + step.outside_layers.get(name, 0)
        for name in MEAN_CAUSES
    }


def mean_times_of(explanation: Explanation) -> dict[str, float]:
    return explanation._mean_time_s


def _mean_time_s(problem: Problem, layout: Layout) -> dict[str, float]:
    return {
        name: float(each[0]) for name, each in breakdowns(problem, problem.rows(layout)).mean_time_s.items()
    }


def breakdown(problem: Problem, layout: Layout) -> tuple[dict[str, float], tuple[Stage, ...]]:
    time_s, layers, micro_batch_s, memory_gib, _ = breakdowns(problem, problem.rows(layout))
    stages = tuple(
        Stage(
            int(layers[stage, 0]),
            float(micro_batch_s[stage, 0]),
            {kind: float(size[stage, 0]) for kind, size in memory_gib.items()},
        )
        for stage in range(layout.pp)
    )
    return {name: float(seconds[0]) for name, seconds in time_s.items()}, stages


def explain(
    job: Job, layout: Layout | Candidate | None = None, *, against: Candidate | None = None, **pins: Any
) -> Explanation:
    """Explains `layout`, or else the best one with these pins.

    It is compared with `against`, or else with the job's best in the same precision.
    """
    if isinstance(layout, Candidate):
        layout = layout.layout
    problem = Problem.of(job)
    layout = layout or _complete(problem, pins)
    rows = problem.rows(layout)
    problems = tuple(broken_rules(problem, layout))
    illegal = f"It is illegal: {'; '.join(problems)}." if problems else ""
    costable = layout.tp * layout.pp * layout.cp * layout.dp == job.devices
    if not costable or any(np.any(wrong) for wrong, _ in impossibilities(job.model, rows)):
        return Explanation(layout, problems, illegal, notes=notes_of(problem))

    candidate = Space(problem, rows, problem.cost.estimate(rows)).candidate(0)
    time_s, stages = breakdown(problem, layout)
    mean_time_s = _mean_time_s(problem, layout)
    same = _same_training(layout, bool(problem.framework.usual_stack))
    try:
        best = against or next(iter(search(job, top=1, **same).layouts), None)
    except NoLegalLayout:
        best = None
    if candidate.headroom_gib < 0:
        standing = _why_too_big(candidate, stages)
    else:
        standing = _why_slower(problem, candidate, mean_time_s, best) if best else "It fits."
    verdict = f"{illegal} {standing}".strip()
    return Explanation(
        layout,
        problems,
        verdict,
        candidate,
        time_s,
        stages,
        best,
        notes_of(problem, [candidate]),
        mean_time_s,
    )


def _same_training(layout: Layout, has_stacks: bool) -> dict[str, Any]:
    """Its precision, and those of its options that decide what is trained or with which kernels."""
    kernels = {"stack": [layout.stack], "fused_norm": layout.fused_norm, "attention": layout.attention}
    return (
        {"dtype": layout.dtype}
        | (kernels if has_stacks else {})
        | {name: value for name, value in options_of(layout).items() if DIMENSIONS[name].kept}
    )


def _complete(problem: Problem, given: dict[str, Any]) -> Layout:
    pins = read_pins(given)
    try:
        if best := evaluate_best(problem, pins, 1):
            return best.picks.layouts.row(0)
        space = leanest(problem, pins)
    except NoLegalLayout:
        values = {name: decode(name, pins[name][0]) for name in LAYOUT_COLUMNS if name in pins}
        split = values.get("tp", 1) * values.get("pp", 1) * values.get("cp", 1)
        framework, dtype = problem.framework, values.get("dtype", default_dtype(problem))
        usual = {
            "dp": max(problem.job.devices // split, 1),
            "sequence_parallel": values.get("tp", 1) > 1 and framework.sequence_parallel[0],
            "dtype": dtype,
            "grad_dtype": "fp32" if dtype == "fp32" else framework.grad_dtype,
            "dp_overlap": framework.dp_overlap[0],
            "stack": framework.usual_stack,
            "fused_norm": not framework.usual_stack,
        }
        return Layout(**{**usual, **values})
    return space.layouts.row(int(np.argmin(space.estimates.needed_gib)))


def _why_too_big(candidate: Candidate, stages: tuple[Stage, ...]) -> str:
    at = max(range(len(stages)), key=lambda stage: sum(stages[stage].memory_gib.values()))
    kind, size = max(stages[at].memory_gib.items(), key=lambda item: item[1])
    return (
        f"It does not fit: stage {at} needs {-candidate.headroom_gib:.1f} GiB more than the device has. "
        f"Its largest part is {kind}, at {size:.1f} GiB."
    )


def _why_slower(problem: Problem, candidate: Candidate, time_s: dict[str, float], best: Candidate) -> str:
    loss = candidate.step_time_s / best.step_time_s - 1
    if loss < -0.0005:
        why = "leaves more memory free" if best.headroom_gib > candidate.headroom_gib else "is plainer"
        return f"It fits, and a step takes {-loss:.1%} less than with a search's first pick ({best.layout}), which {why}."
    if loss < 0.0005:
        return "It fits, and is as fast as a search's first pick."
    best_time_s = _mean_time_s(problem, best.layout)
    gaps = sorted(
        ((time_s[name] - best_time_s[name], cause) for name, cause in MEAN_CAUSES.items()), reverse=True
    )
    least_s = gaps[0][0] / 10
    more = " and ".join(f"{gap:.3g} s more on {cause}" for gap, cause in gaps[:2] if gap > least_s)
    less = " and ".join(f"{-gap:.3g} s less on {cause}" for gap, cause in gaps[:-3:-1] if -gap > least_s)
    where = f"{more}, but {less}" if less else more
    return f"It fits, but a step takes {loss:.1%} longer than the best ({best.layout}). It spends {where}."
