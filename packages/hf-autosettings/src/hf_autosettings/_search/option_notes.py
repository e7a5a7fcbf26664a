"""What a user should know about the options of the layouts that are proposed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hf_autosettings._input.notes import Caution
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import DIMENSIONS, Layout, options_of

# The cost of these follows from first principles alone: none of the runs that the constants are fitted to has them.
_UNMEASURED = {
    "schedule": ("dualpipev",),
    "optimizer": ("muon", "sgd"),
    "fp8_recipe": ("rowwise", "blockwise"),
    "fp8_weights": (True,),
}
_LIBRARIES = {"deepep": "DeepEP", "hybridep": "DeepEP, built from its hybrid-ep branch,"}
_TURNED_OFF: dict[str, dict[str, Any]] = {
    "recompute_modules": {"recompute_modules": None, "recompute": "none"},
    **{
        name: {name: DIMENSIONS[name].default}
        for name in (
            "offload_layers",
            "routing_imbalance",
            "first_stage_layers",
            "last_stage_layers",
        )
    },
}


def option_notes(problem: Problem, layouts: Sequence[Layout]) -> Iterator[str]:
    used = dict.fromkeys(option for layout in layouts for option in options_of(layout).items())
    unmeasured = [
        name if value is True else f"{name} {value}"
        for name, value in used
        if value in _UNMEASURED.get(name, ()) or name in ("zero_group", "mean_document_len")
    ]
    if unmeasured:
        yield f"No run behind the fit has {' or '.join(unmeasured)}, so its cost is an estimate."
    yield from _without_effect(problem, layouts[0]) if layouts else ()
    yield from installs(problem, layouts[0]) if layouts else ()
    if any(x.offload_layers for x in layouts):
        yield "Offloading is taken to cost no time as long as the link to the host keeps up."
    if any(x.routing_imbalance > x.ep for x in layouts):
        yield "A device cannot get more than ep times its share of the tokens, so routing_imbalance is capped there."


def installs(problem: Problem, layout: Layout) -> Iterator[str]:
    """What a layout needs beside its framework."""
    if layout.pp > 1 and (needed := problem.framework.schedules_on_request.get(layout.schedule or "")):
        yield Caution(f"The schedule {layout.schedule} needs {needed}.")
    if library := _LIBRARIES.get(layout.moe_dispatcher):
        yield Caution(
            f"The {layout.moe_dispatcher} dispatcher needs {library} to be installed. "
            "To plan without it, give --moe-dispatcher alltoall."
        )


def _without_effect(problem: Problem, layout: Layout) -> Iterator[str]:
    """Pins that name what the model lacks, or that another overrides."""
    stated = options_of(layout).keys() | (
        {"first_stage_layers", "last_stage_layers"} if layout.pipeline_layout else set()
    )
    changes = {name: each for name, each in _TURNED_OFF.items() if name in stated and getattr(layout, name)}
    if changes:
        estimates = problem.cost.estimate(
            problem.rows(layout, *(replace(layout, **each) for each in changes.values()))
        )
        figures = list(zip(estimates.step_time_s, estimates.allocated_gib, strict=True))
        for name, without in zip(changes, figures[1:], strict=True):
            if without == figures[0]:
                yield f"{name} {getattr(layout, name)} changes neither the time nor the peak memory of this layout."
