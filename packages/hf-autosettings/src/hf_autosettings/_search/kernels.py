"""Chooses the options that only make a layer faster: the dispatcher, CUDA graphs and overlapped expert traffic."""

from dataclasses import replace

import numpy as np

from hf_autosettings._cost.bounds import Bounds
from hf_autosettings._search.builder import Builder
from hf_autosettings._spec.layout import HYBRIDEP, encode

KERNEL_COLUMNS = ("moe_dispatcher", "cuda_graphs", "ep_overlap")
# Each is one more thing to install or to go wrong, so it is proposed only where it takes this much off a pass.
_LEAST_GAIN = 0.05


def _offers(build: Builder) -> dict[str, int]:
    """The value that each may take in place of its default."""
    model = build.job.model
    # Graphs of whole layers would need experts of fixed shapes.
    modules = {block.module for blocks in model.stack.kinds for block in blocks} - {"", "moe"}
    scope = ["moe_router", "moe_preprocess", *modules - {"mlp"}] if model.experts else modules
    offers = {"cuda_graphs": encode("cuda_graphs", " ".join(scope))}
    if model.experts:
        offers |= {"moe_dispatcher": HYBRIDEP, "ep_overlap": 1}
    return {name: value for name, value in offers.items() if build.searches(name)}


def choose_kernels(build: Builder) -> None:
    offers = _offers(build)
    for name in KERNEL_COLUMNS:
        if name not in offers:
            build.usual(name)
    if not offers:
        return
    outlines = len(build.rows)
    build.rows = build.rows.with_columns(outline=np.arange(outlines))
    for name, value in offers.items():
        build.cross(name, [0, value])
    rows, cost = build.rows, build.problem.cost
    outline = vars(rows).pop("outline")
    choice = sum((getattr(rows, name) > 0) << at for at, name in enumerate(offers))
    seconds = Bounds(cost.workload(build.filled()), cost.constants).model_s()
    by_choice = np.full((outlines, 1 << len(offers)), np.inf)
    by_choice[outline, choice] = seconds
    keep = np.ones(len(rows), dtype=bool)
    for at in range(len(offers)):
        is_on, otherwise_s = (choice >> at) & 1 == 1, by_choice[outline, choice ^ (1 << at)]
        keep &= ~is_on | (seconds < (1 - _LEAST_GAIN) * otherwise_s)
    if "moe_dispatcher" in offers and not build.problem.is_exhaustive:
        # It takes no memory and rules nothing out, so where it is kept, it always wins.
        kept = np.zeros(by_choice.shape, dtype=bool)
        kept[outline, choice] = keep
        with_it = choice | 1 << list(offers).index("moe_dispatcher")
        keep &= (choice == with_it) | ~kept[outline, with_it]
    build.keep(keep, "")


def best_case(build: Builder) -> Bounds:
    """Bounds that hold whatever `choose_kernels` chooses, or the pins say."""
    cost, offers = build.problem.cost, _offers(build)
    hopes = {
        "moe_dispatcher": HYBRIDEP,
        "cuda_graphs": encode("cuda_graphs", "full_iteration"),
        "ep_overlap": 1,
    }
    for name in KERNEL_COLUMNS:
        if len(pinned := build.pins.get(name, ())) <= 1:
            hopes[name] = pinned[0] if pinned else offers.get(name, 0)
    constants = cost.constants
    plain_cost = constants.layer_collective_cost * constants.dispatch_cost
    constants = replace(constants, fused_dispatch_cost=min(constants.fused_dispatch_cost, plain_cost))
    return Bounds(cost.workload(build.filled(**hopes)), constants)
