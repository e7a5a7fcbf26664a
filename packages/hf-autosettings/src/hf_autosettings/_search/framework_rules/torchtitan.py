"""What torchtitan refuses, or has no flag for."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from hf_autosettings._model.blocks.routing import expert_tp
from hf_autosettings._model.model import Model
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.layout import DEEPEP, FP8, NONE, is_any
from hf_autosettings._spec.rule import Rule

# Each of its models has parallelism of its own, and these lack some.
_UNSPLIT = {"qwen3": ["pp"], "qwen3_moe": ["pp"], "gpt_oss": ["pp", "cp"], "deepseek_v3": ["cp"]}


def rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "tp_overlap compile", lambda x: x.tp_overlap <= x.compile, "torchtitan's tp_overlap needs compile"
    )
    yield Rule(
        "schedule compile",
        lambda x: (x.compile == 0) | ~is_any("schedule", x.schedule, "zb-v", "dualpipev"),
        "torch runs neither zb-v nor dualpipev under compile",
    )
    yield Rule(
        "cp zero_group",
        lambda x: x.zero_group % x.cp == 0,
        "torchtitan's zero_group must be a multiple of cp",
    )
    yield Rule(
        "pp vpp first_stage_layers last_stage_layers",
        partial(_only_the_ends_are_short, model.layers),
        "torchtitan's chunks are of one size, but for a shorter first and last",
    )
    yield Rule(
        "tp compile fp8_recipe",
        lambda x: (x.tp == 1) | (x.compile == 0) | ~is_any("fp8_recipe", x.fp8_recipe, "mxfp8"),
        "torchtitan compiles mxfp8 only with tp 1",
    )
    family = model.keys.get("model_type")
    for name in _UNSPLIT.get(str(family), ()):
        yield Rule(name, partial(_is_one, name), f"torchtitan 0.2's {family} needs {name} 1")
    if family == "deepseek_v3":
        yield Rule(
            "tp dtype fp8_recipe",
            lambda x: (x.tp == 1) | (x.dtype != FP8) | is_any("fp8_recipe", x.fp8_recipe, "rowwise", "mxfp8"),
            "torchtitan's deepseek_v3 in fp8 needs tp 1, or the recipe rowwise or mxfp8",
        )
    if not model.experts:
        return
    yield Rule(
        "pp cp dtype fp8_recipe",
        lambda x: (x.dtype != FP8) | (x.pp * x.cp == 1) | is_any("fp8_recipe", x.fp8_recipe, "mxfp8"),
        "torchtitan's experts in fp8 need pp 1 and cp 1, or the recipe mxfp8",
    )
    yield Rule(
        "tp ep etp",
        lambda x: (expert_tp(x) == x.tp) | ((x.etp == 1) & (x.ep > 1)),
        "torchtitan's etp is tp, or with ep above 1 it may be 1",
    )
    yield Rule(
        "tp cp ep etp zero zero_group",
        lambda x: x.tp * np.where(x.zero == 0, x.cp, x.zero_group) % (x.ep * expert_tp(x)) == 0,
        "torchtitan spreads experts over the devices that share the state: ep * etp must divide tp * zero_group, "
        "or with zero 0 tp * cp",
    )
    yield Rule(
        "tp etp moe_dispatcher",
        lambda x: (x.moe_dispatcher != DEEPEP) | (expert_tp(x) == 1),
        "torchtitan's deepep needs etp 1",
    )
    yield Rule(
        "ep_overlap pp schedule recompute",
        lambda x: (
            (x.ep_overlap == 0)
            | (is_any("schedule", x.schedule, "dualpipev") & (x.pp > 1) & (x.recompute == NONE))
        ),
        "torchtitan's ep_overlap needs a pipeline under dualpipev, and no recompute",
    )


def _is_one(name: str, x: Layouts) -> Amount:
    return np.equal(getattr(x, name), 1)


def _only_the_ends_are_short(layers: int, x: Layouts) -> Amount:
    first, last = x.first_stage_layers, x.last_stage_layers
    others = (layers - first - last) // np.maximum(x.pp - (first > 0) - (last > 0), 1)
    first, last = np.where(first > 0, first, others), np.where(last > 0, last, others)
    longer, shorter = np.maximum(first, last), np.minimum(first, last)
    full = np.where(x.pp > 2, others, -(-longer // x.vpp) * x.vpp)
    # The layers that a stage lacks are spread over its chunks, and only one of those is at an end.
    return (longer <= full) & ((x.vpp == 1) | (shorter >= full - 1))
