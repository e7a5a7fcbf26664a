"""What MindSpeed, MindSpeed-LLM and their Megatron (core_v0.12.1) refuse."""

from collections.abc import Iterator

import numpy as np

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.routing import expert_tp
from hf_autosettings._model.model import Model
from hf_autosettings._search.framework_rules.megatron import has_distributed_optimizer
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.layout import ALLGATHER, UNFUSED, decode, is_any
from hf_autosettings._spec.pipeline_layout import read_chunks
from hf_autosettings._spec.rule import Rule


def _is_dual(x: Layouts) -> Amount:
    return is_any("schedule", x.schedule, "dualpipev")


def _is_legacy(x: Layouts) -> Amount:
    return is_any("layers_impl", x.layers_impl, "legacy")


def rules(model: Model) -> Iterator[Rule]:
    yield from _feature_rules(model)
    yield from _model_rules(model)
    yield from _lora_rules(model)
    if model.experts:
        yield from _expert_rules()
        if dense := model.stack.in_layers(Experts).count(None):
            yield Rule(
                "pp vpp pipeline_layout schedule",
                lambda x: (x.pp == 1) | (_slots_of_a_stage(model, x) > dense),
                f"mindspeed needs more layers on a stage than the {dense} dense ones",
            )


def _slots_of_a_stage(model: Model, x: Layouts) -> Amount:
    """With the layers that do nothing, which fill up the chunks of a stated or a dual pipeline."""
    codes, inverse = np.unique(x.pipeline_layout, return_inverse=True)
    largest = [
        max(read_chunks(decode("pipeline_layout", code)).layers) if code else 0 for code in codes.tolist()
    ]
    chunk = np.array(largest)[inverse].reshape(np.shape(x.pipeline_layout))
    chunk = np.where(_is_dual(x) & (chunk == 0), -(-model.layers // (x.pp * x.vpp)), chunk)
    return np.where((chunk > 0) & (x.vpp > 1), chunk * x.vpp, model.layers // x.pp)


def _feature_rules(model: Model) -> Iterator[Rule]:
    yield Rule("pp schedule", lambda x: ~_is_dual(x) | (x.pp > 1), "dualpipev needs pp above 1")
    yield Rule(
        "offload_layers",
        lambda x: is_any("offload_layers", x.offload_layers, 0, "modules: attn"),
        "mindspeed's offload_layers is 0 or 'modules: attn'",
    )
    yield Rule(
        "dp cp zero offload_optimizer",
        lambda x: (x.offload_optimizer == 0) | has_distributed_optimizer(x),
        "offload_optimizer needs zero above 0",
    )
    yield Rule(
        "dtype reuse_fp32_param",
        lambda x: (x.reuse_fp32_param == 0) | is_any("dtype", x.dtype, "bf16"),
        "reuse_fp32_param needs bf16, which is the upper half of fp32",
    )
    yield Rule(
        "offload_optimizer reuse_fp32_param",
        lambda x: x.offload_optimizer * x.reuse_fp32_param == 0,
        "offload_optimizer does not go with reuse_fp32_param",
    )
    embedding = model.stack.find(Embedding)
    if embedding and embedding.tied:
        yield Rule("schedule", lambda x: ~_is_dual(x), "mindspeed's dualpipev needs an untied output layer")
    yield Rule(
        "schedule cp dp_overlap offload_layers",
        lambda x: ~_is_dual(x) | ((x.cp == 1) & (x.dp_overlap + x.offload_layers == 0)),
        "mindspeed's dualpipev needs dp_overlap 0, cp 1 and no offload_layers",
    )
    yield Rule(
        "ep_overlap kernels_off",
        lambda x: (x.ep_overlap == 0) | ~UNFUSED.among(x.kernels_off, "grouped_gemm"),
        "ep_overlap needs grouped_gemm",
    )
    yield Rule(
        "schedule ep_overlap tp etp moe_dispatcher",
        lambda x: (
            (x.ep_overlap == 0) | ~_is_dual(x) | ((expert_tp(x) == 1) & (x.moe_dispatcher != ALLGATHER))
        ),
        "under dualpipev, ep_overlap needs etp 1 and the alltoall dispatcher",
    )
    yield Rule(
        "schedule ep_overlap tp_overlap moe_dispatcher",
        lambda x: (x.ep_overlap * x.tp_overlap == 0) | _is_dual(x) | (x.moe_dispatcher == ALLGATHER),
        "mindspeed's overlap of the alltoall dispatcher needs tp_overlap 0",
    )


def _model_rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "layers_impl mtp_layers", lambda x: ~_is_legacy(x) | (x.mtp_layers == 0), "legacy layers have no MTP"
    )
    yield Rule("layers_impl cp", lambda x: ~_is_legacy(x) | (x.cp == 1), "legacy layers have no cp")
    yield Rule(
        "dtype optimizer",
        lambda x: ~(is_any("dtype", x.dtype, "fp16") & is_any("optimizer", x.optimizer, "muon")),
        "mindspeed's muon does not take fp16",
    )
    embedding = model.stack.find(Embedding)
    if embedding and embedding.positions:
        yield Rule(
            "mtp_layers", lambda x: x.mtp_layers == 0, "mindspeed has no MTP layers with learned positions"
        )
    windows = [each.window if each else 0 for each in model.stack.in_layers(Attention)]
    if all(windows):
        yield Rule(
            "cp",
            lambda x: (x.cp == 1) | (x.seq_len <= max(windows)),
            f"mindspeed has no cp for a sequence beyond the sliding window of {max(windows)}",
        )


def _expert_rules() -> Iterator[Rule]:
    def is_grouped(x: Layouts) -> Amount:
        return ~UNFUSED.among(x.kernels_off, "grouped_gemm")

    yield Rule(
        "dtype ep kernels_off",
        lambda x: ~is_any("dtype", x.dtype, "fp16") | ((x.ep == 1) & ~is_grouped(x)),
        "mindspeed's experts in fp16 need ep 1, and grouped_gemm in kernels_off",
    )
    yield Rule(
        "moe_dispatcher kernels_off token_drop",
        lambda x: (
            (x.moe_dispatcher != ALLGATHER)
            | (UNFUSED.among(x.kernels_off, "moe_permute") & (x.token_drop == 0))
        ),
        "mindspeed's allgather dispatcher needs moe_permute in kernels_off, and no token_drop",
    )
    yield Rule(
        "tp_overlap lora_rank kernels_off",
        lambda x: (x.tp_overlap == 0) | (x.lora_rank == 0) | ~is_grouped(x),
        "with LoRA on experts, mindspeed's tp_overlap needs grouped_gemm in kernels_off",
    )
    yield Rule(
        "layers_impl schedule ep_overlap",
        lambda x: ~(_is_legacy(x) & _is_dual(x)) | (x.ep_overlap == 0),
        "under dualpipev, legacy layers have no ep_overlap",
    )


def _lora_rules(model: Model) -> Iterator[Rule]:
    yield Rule(
        "lora_rank offload_layers",
        lambda x: (x.lora_rank == 0) | (x.offload_layers == 0),
        "mindspeed's LoRA works with no offload_layers",
    )
    yield Rule(
        "lora_rank pipeline_layout",
        lambda x: not np.any(x.lora_rank) or (x.lora_rank == 0) | ~_has_an_empty_chunk(x),
        "mindspeed's LoRA needs a layer in every chunk",
    )
    if model.experts:
        yield Rule(
            "lora_rank kernels_off",
            lambda x: (x.lora_rank == 0) | UNFUSED.among(x.kernels_off, "moe_permute"),
            "mindspeed's LoRA on experts needs moe_permute in kernels_off",
        )
        yield Rule(
            "lora_rank tp etp schedule moe_dispatcher ep_overlap",
            lambda x: (
                (x.lora_rank == 0)
                | (
                    (x.moe_dispatcher != ALLGATHER)
                    & (expert_tp(x) == x.tp)
                    & ((x.ep_overlap == 0) | ((x.tp == 1) & ~_is_dual(x)))
                )
            ),
            "mindspeed's LoRA on experts needs the alltoall dispatcher and etp equal to tp, "
            "and has ep_overlap only with tp 1, outside dualpipev",
        )


def _has_an_empty_chunk(x: Layouts) -> Amount:
    codes = [code for code in np.unique(x.pipeline_layout).tolist() if code]
    empty = [code for code in codes if not all(read_chunks(decode("pipeline_layout", code)).layers)]
    return np.isin(x.pipeline_layout, empty)
