"""What Megatron-LM refuses. A test holds these to its own parser and configs."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.routing import expert_tp
from hf_autosettings._model.model import Model
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.layout import (
    ALLGATHER,
    DEEPEP,
    FP8,
    FULL,
    GRAPHED,
    NONE,
    OFFLOADED,
    RECOMPUTED,
    SELECTIVE,
    UNFUSED,
    decode,
    is_any,
)
from hf_autosettings._spec.pipeline_layout import read_chunks
from hf_autosettings._spec.rule import Rule

_WHOLE = ("on", "full_iteration")


def rules(model: Model) -> Iterator[Rule]:
    yield from _optimizer_rules()
    yield from _recompute_rules(model)
    yield from _graph_rules(model)
    yield from _offload_rules(model)
    if model.experts:
        yield from _expert_rules()
    embedding = model.stack.find(Embedding)
    if embedding and embedding.positions:
        yield Rule(
            "mtp_layers", lambda x: x.mtp_layers == 0, "megatron has no MTP layers with learned positions"
        )
    yield Rule(
        "pp pipeline_layout mtp_layers",
        lambda x: not np.any(x.mtp_layers) or _chunks_from_mtp(x) <= x.pp,
        "the MTP layers must all be in one chunk, which is the last of its stage",
    )


def _chunks_from_mtp(x: Layouts) -> Amount:
    codes, inverse = np.unique(x.pipeline_layout, return_inverse=True)
    return np.array([_from_mtp(code) for code in codes.tolist()])[inverse].reshape(
        np.shape(x.pipeline_layout)
    )


@cache
def _from_mtp(code: int) -> float:
    """How many chunks there are from the one with the MTP layers to the end."""
    counts = read_chunks(decode("pipeline_layout", code)).mtp_layers if code else ()
    places = [len(counts) - at for at, count in enumerate(counts) if count]
    return np.inf if len(places) > 1 else sum(places)


def has_distributed_optimizer(x: Layouts) -> Amount:
    """On one replica it changes nothing, so the command turns it on where an option needs it."""
    return (x.zero > 0) | (x.dp * x.cp == 1)


def _is_delayed(x: Layouts) -> Amount:
    return (x.dtype == FP8) & is_any("fp8_recipe", x.fp8_recipe, None, "delayed")


def _optimizer_rules() -> Iterator[Rule]:
    yield Rule(
        "dp cp zero optimizer offload_optimizer fp8_weights",
        lambda x: (
            has_distributed_optimizer(x)
            | (
                (x.offload_optimizer + x.fp8_weights == 0)
                & ~is_any("optimizer", x.optimizer, "adam-bf16-moments")
            )
        ),
        "offload_optimizer, fp8_weights and adam-bf16-moments need zero above 0",
    )
    yield Rule(
        "zero optimizer",
        lambda x: (x.zero < 2) | ~is_any("optimizer", x.optimizer, "muon"),
        "muon needs zero 0 or 1",
    )
    yield Rule(
        "optimizer offload_optimizer",
        lambda x: (x.offload_optimizer == 0) | ~is_any("optimizer", x.optimizer, "muon", "sgd"),
        "megatron offloads only Adam",
    )
    yield Rule(
        "dtype fp8_recipe fp8_weights offload_optimizer",
        lambda x: (x.offload_optimizer * x.fp8_weights == 0) | _is_delayed(x),
        "offload_optimizer with fp8_weights needs the recipe delayed",
    )


def _recompute_rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "dtype fp8_recipe recompute_modules",
        lambda x: ~(_is_delayed(x) & RECOMPUTED.among(x.recompute_modules, "layernorm", "moe_act")),
        "in fp8, recomputing layernorm or moe_act needs an fp8_recipe other than delayed, which is the default",
    )
    if not model.experts:
        yield Rule(
            "recompute_modules",
            lambda x: ~RECOMPUTED.among(x.recompute_modules, "moe_act"),
            "recomputing moe_act needs experts",
        )
    yield Rule(
        "kernels_off recompute_modules",
        lambda x: (
            ~(UNFUSED.among(x.kernels_off, "grouped_gemm") & RECOMPUTED.among(x.recompute_modules, "moe_act"))
        ),
        "recomputing moe_act needs grouped_gemm",
    )
    yield Rule(
        "cuda_graphs recompute_modules",
        lambda x: (
            ~(GRAPHED.among(x.cuda_graphs, "moe_router") & RECOMPUTED.among(x.recompute_modules, "moe"))
        ),
        "recomputing moe does not work with a CUDA graph of moe_router",
    )
    attention = model.stack.find(Attention)
    if attention and attention.dropout:
        yield Rule(
            "cuda_graphs recompute recompute_modules",
            lambda x: ~_graphs_what_it_redoes(x),
            "with dropout, a CUDA graph cannot cover a module that is recomputed",
        )


def _graphs_what_it_redoes(x: Layouts) -> Amount:
    clashes = (
        (x.recompute == SELECTIVE)
        & (x.recompute_modules == 0)
        & GRAPHED.among(x.cuda_graphs, "attn", *_WHOLE)
    )
    for redone, graphed in (("core_attn", "attn"), ("mlp", "mlp"), ("moe", "moe")):
        clashes = clashes | (
            RECOMPUTED.among(x.recompute_modules, redone) & GRAPHED.among(x.cuda_graphs, graphed, *_WHOLE)
        )
    return clashes


def _graph_rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "cuda_graphs",
        lambda x: ~GRAPHED.among(x.cuda_graphs, *_WHOLE) | is_any("cuda_graphs", x.cuda_graphs, *_WHOLE),
        "in cuda_graphs, on and full_iteration each stand alone",
    )
    yield Rule(
        "cuda_graphs",
        lambda x: np.where(
            GRAPHED.among(x.cuda_graphs, "moe_router"),
            ~GRAPHED.among(x.cuda_graphs, "moe"),
            ~GRAPHED.among(x.cuda_graphs, "moe_preprocess"),
        ),
        "in cuda_graphs, moe_preprocess needs moe_router, which does not go with moe",
    )
    if not model.experts or model.experts.count == 1:
        yield Rule(
            "cuda_graphs",
            lambda x: ~GRAPHED.among(x.cuda_graphs, "moe", "moe_router"),
            "a CUDA graph of moe or moe_router needs experts",
        )
    elif all(model.stack.in_layers(Experts)):
        yield Rule(
            "cuda_graphs",
            lambda x: ~GRAPHED.among(x.cuda_graphs, "mlp"),
            "a CUDA graph of mlp needs a dense layer",
        )


def _offload_rules(model: Model) -> Iterator[Rule]:
    def layers(x: Layouts) -> Amount:
        return OFFLOADED.split(x.offload_layers)[0]

    def offloads(x: Layouts, *modules: str) -> Amount:
        return OFFLOADED.modules.among(OFFLOADED.split(x.offload_layers)[1], *modules)

    yield Rule(
        "pp offload_layers",
        lambda x: (layers(x) == 0) | ((x.pp == 1) & (layers(x) < model.layers)),
        f"a number of offload_layers needs pp 1, and must be under the {model.layers} layers",
    )
    yield Rule(
        "offload_layers recompute",
        lambda x: (layers(x) == 0) | (x.recompute == NONE),
        "a number of offload_layers works with no recompute",
    )
    yield Rule(
        "offload_layers cuda_graphs",
        lambda x: (
            (x.offload_layers == 0)
            | np.where(
                layers(x) > 0,
                is_any("cuda_graphs", x.cuda_graphs, "none", "full_iteration"),
                ~GRAPHED.among(x.cuda_graphs, "moe"),
            )
        ),
        "a number of offload_layers works with no CUDA graph but full_iteration, and modules with none of moe",
    )
    yield Rule(
        "offload_layers",
        lambda x: ~offloads(x, "attn") & (offloads(x, "attn_proj") <= offloads(x, "core_attn")),
        "megatron offloads attn by its parts: attn_norm, qkv_linear, core_attn, and with that attn_proj",
    )
    yield Rule(
        "offload_layers recompute_modules",
        lambda x: ~(offloads(x, "expert_fc1", "moe_act") & RECOMPUTED.among(x.recompute_modules, "moe")),
        "with moe recomputed, there is no expert_fc1 or moe_act to offload",
    )


def _expert_rules() -> Iterator[Rule]:
    yield Rule(
        "pp vpp ep_overlap",
        lambda x: x.ep_overlap <= (x.pp == 1) | (x.vpp > 1),
        "in a pipeline, ep_overlap needs vpp above 1",
    )
    yield Rule(
        "ep_overlap recompute recompute_modules",
        lambda x: (
            (x.ep_overlap == 0) | ((x.recompute != FULL) & ~RECOMPUTED.among(x.recompute_modules, "moe"))
        ),
        "ep_overlap works with neither full recompute nor that of moe",
    )
    yield Rule(
        "ep_overlap moe_dispatcher mtp_layers",
        lambda x: (x.ep_overlap == 0) | ((x.moe_dispatcher != ALLGATHER) & (x.mtp_layers < 2)),
        "ep_overlap works with neither the allgather dispatcher nor more than one MTP layer",
    )
    yield Rule(
        "ep_overlap cuda_graphs",
        lambda x: (x.ep_overlap == 0) | ~GRAPHED.among(x.cuda_graphs, "mlp", "moe", "on"),
        "ep_overlap works with no CUDA graph of mlp, moe or whole layers",
    )
    yield Rule(
        "token_drop moe_dispatcher",
        lambda x: (x.token_drop == 0) | (x.moe_dispatcher != DEEPEP),
        "deepep does not pad experts to a capacity, as token_drop does",
    )
    yield Rule(
        "tp ep etp zero_group",
        lambda x: (x.zero_group == 0) | (x.tp * x.zero_group % (x.ep * expert_tp(x)) == 0),
        "each zero_group must hold whole copies of the experts: ep * etp must divide tp * zero_group",
    )
