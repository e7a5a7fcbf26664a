"""Writes a layout as MindSpeed's flags."""

from hf_autosettings._frameworks.megatron.layout_flags import mesh_flags, sharding_flags
from hf_autosettings._frameworks.megatron.option_flags import basic_options
from hf_autosettings._frameworks.mindspeed.pipeline_flags import pipeline_flags
from hf_autosettings._frameworks.mindspeed.setting_flags import setting_flags
from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout


def layout_flags(job: Job, layout: Layout) -> Flags:
    flags = mesh_flags(job, layout, pipeline_flags(job, layout)) | _tp_overlap(job, layout)
    flags |= sharding_flags(layout)
    if layout.cp > 1:
        ring, off = layout.cp_mode == "ring", words_in(layout.kernels_off)
        flags["context-parallel-algo"] = "megatron_cp_algo" if ring else "ulysses_cp_algo"
        flags["use-cp-send-recv-overlap"] = ring and "ring_overlap" not in off
        flags["use-fused-ring-attention-update"] = ring and "ring_update" not in off
    flags |= basic_options(job, layout)
    if job.model.experts and layout.lora_rank:  # The only one that takes adapters.
        flags["moe-token-dispatcher-type"] = "alltoall_seq"
    return flags | _options(layout) | setting_flags(job, layout)


def _tp_overlap(job: Job, layout: Layout) -> Flags:
    if layout.tp_overlap and job.model.experts and "grouped_gemm" not in words_in(layout.kernels_off):
        # MindSpeed-LLM refuses MC2 beside grouped experts. CoC overlaps the same traffic.
        return {"use-ascend-coc": True, "transformer-impl": "local"}
    return {"use-ascend-mc2": layout.tp_overlap}


def _options(layout: Layout) -> Flags:
    recomputed = words_in(layout.recompute_modules)
    overlap = (
        "moe-fb-overlap" if layout.schedule == "dualpipev" else f"moe-{layout.moe_dispatcher}-overlap-comm"
    )
    flags: Flags = {
        "recompute-norm": "layernorm" in recomputed,
        "recompute-activation-function": "mlp_act" in recomputed or "moe_act" in recomputed,
        overlap: layout.ep_overlap,
        "swap-attention": bool(layout.offload_layers),
        "swap-optimizer": layout.offload_optimizer,
        "reuse-fp32-param": layout.reuse_fp32_param,
    }
    if layout.ep_overlap and (layout.moe_dispatcher == "allgather" or layout.lora_rank):
        flags["moe-permutation-async-comm"] = True  # Their overlaps insist on it.
    if recomputed and "core_attn" not in recomputed:  # Its `selective` means attention and nothing else.
        flags["recompute-granularity"] = None
    return flags
