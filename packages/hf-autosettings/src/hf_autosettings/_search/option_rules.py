"""The rules of the optional dimensions: who has them, and which go together."""

from collections.abc import Iterator, Sequence

import numpy as np

from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.model import Model
from hf_autosettings._search.framework_rules import own_rules
from hf_autosettings._search.job import Job
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import (
    DIMENSIONS,
    FP4,
    FP8,
    FULL,
    GRAPHED,
    RECOMPUTED,
    SELECTIVE,
    encode,
    is_any,
)
from hf_autosettings._spec.rule import Rule
from hf_autosettings._spec.values import Words

_OF_EXPERTS = ("etp", "moe_dispatcher", "ep_overlap", "token_drop", "capacity_factor")


def option_rules(job: Job, framework: Framework) -> Iterator[Rule]:
    for name, about in DIMENSIONS.items():
        if about.is_option and name not in framework.options:
            yield _at_default(name, f"{framework.name} has no {name}")
        elif about.is_option and framework.options[name]:
            yield _among(name, framework.options[name], framework.name)
    yield from _precision_rules(job)
    yield from _memory_rules(job.model)
    if job.model.experts:
        yield from _expert_rules(job)
    else:
        yield from (_at_default(name, f"{name} needs experts") for name in _OF_EXPERTS)
    yield from own_rules(framework, job.model)


def _at_default(name: str, demand: str) -> Rule:
    return Rule(name, lambda x: is_any(name, getattr(x, name), DIMENSIONS[name].default), demand)


def _among(name: str, words: Sequence[str], who: str) -> Rule:
    about, demand = DIMENSIONS[name], f"{who} takes only these for {name}: {', '.join(words)}"
    if isinstance(about.values, Words):
        others = ~encode(name, " ".join(words))
        return Rule(name, lambda x: getattr(x, name) & others == 0, demand)
    return Rule(name, lambda x: is_any(name, getattr(x, name), about.default, *words), demand)


def _precision_rules(job: Job) -> Iterator[Rule]:
    device = job.device
    if not device.fp8_tflops:
        yield Rule("dtype", lambda x: x.dtype != FP8, f"{device.name} has no fp8")
    if not device.fp4_tflops:
        yield Rule("dtype", lambda x: x.dtype != FP4, f"{device.name} has no fp4")
        yield Rule(
            "fp8_recipe",
            lambda x: ~is_any("fp8_recipe", x.fp8_recipe, "mxfp8"),
            f"{device.name} has no MXFP8",
        )
    yield Rule(
        "dtype fp8_recipe",
        lambda x: (
            (x.fp8_recipe == 0) | (x.dtype == np.where(is_any("fp8_recipe", x.fp8_recipe, "nvfp4"), FP4, FP8))
        ),
        "the recipe nvfp4 needs dtype fp4, and the others fp8",
    )
    yield Rule(
        "dtype fp8_weights", lambda x: x.fp8_weights <= (x.dtype == FP8), "fp8_weights needs dtype fp8"
    )


def _memory_rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "recompute recompute_modules",
        lambda x: (x.recompute_modules == 0) | (x.recompute == SELECTIVE),
        "recompute_modules needs selective recompute",
    )
    if not model.stack.find(LatentAttention):
        yield Rule(
            "recompute_modules",
            lambda x: ~RECOMPUTED.among(x.recompute_modules, "mla_up_proj"),
            "mla_up_proj needs latent attention",
        )
    yield Rule(
        "dp cp zero zero_group",
        lambda x: (x.zero_group == 0) | ((x.zero > 0) & (x.dp * x.cp % np.maximum(x.zero_group, 1) == 0)),
        "zero_group needs zero above 0, and must divide dp * cp",
    )
    yield Rule(
        "recompute cuda_graphs",
        lambda x: (
            (x.recompute != FULL) | (x.cuda_graphs == 0) | GRAPHED.among(x.cuda_graphs, "full_iteration")
        ),
        "with full recompute, only a full_iteration CUDA graph works",
    )


def _expert_rules(job: Job) -> Iterator[Rule]:
    yield Rule("ep ep_overlap", lambda x: x.ep_overlap < x.ep, "ep_overlap needs ep above 1")
    yield Rule(
        "ep moe_dispatcher",
        lambda x: (
            ~is_any("moe_dispatcher", x.moe_dispatcher, "deepep", "hybridep")
            | ((x.ep > 1) & (job.device.fp8_tflops > 0))
        ),
        "deepep and hybridep need ep above 1, on Hopper or later",
    )
    yield Rule(
        "token_drop capacity_factor",
        lambda x: (x.token_drop == 1) | is_any("capacity_factor", x.capacity_factor, 1),
        "capacity_factor needs token_drop",
    )
    yield Rule(
        "token_drop cuda_graphs",
        lambda x: x.token_drop >= GRAPHED.among(x.cuda_graphs, "moe"),
        "a CUDA graph of moe needs fixed shapes: token_drop",
    )
    yield Rule(
        "dtype moe_dispatcher",
        lambda x: (
            ~(
                is_any("dtype", x.dtype, "fp16")
                & is_any("moe_dispatcher", x.moe_dispatcher, "deepep", "hybridep")
            )
        ),
        "deepep and hybridep do not send fp16",
    )
