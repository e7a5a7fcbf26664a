"""Writes the numerics and the kernels, which a search keeps as they are.

An optional setting at its default names no flag, so that a trial leaves the user's own in place.
"""

from collections.abc import Mapping

from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

LORA_TARGETS = {"linear_qkv": "q k v", "linear_proj": "o", "linear_fc1": "gate up", "linear_fc2": "down"}


def mlp_of(model: Model) -> Mlp | None:
    return model.experts.dense if model.experts else model.stack.find(Mlp)


def setting_flags(job: Job, layout: Layout) -> Flags:
    moments: Flags = {
        "use-precision-aware-optimizer": True,
        "exp-avg-dtype": "bf16",
        "exp-avg-sq-dtype": "bf16",
    }
    return settings_with(job, layout, kernel_switches(job.model), moments)


def settings_with(job: Job, layout: Layout, switches: Mapping[str, str], bf16_moments: Flags) -> Flags:
    flags = _precision(layout) | {
        "use-flash-attn": layout.attention == "flash",
        "attention-backend": "unfused" if layout.attention == "unfused" else None,
    }
    off = words_in(layout.kernels_off)
    flags |= {flag: flag.startswith("no-") for word, flag in switches.items() if word in off}
    if layout.fused_loss:
        flags |= _loss(layout.fused_loss)
    if layout.optimizer in ("sgd", "muon"):
        flags["optimizer"] = layout.optimizer
    elif layout.optimizer == "adam-bf16-moments":
        flags |= bf16_moments
    if layout.token_drop:
        flags["moe-expert-capacity-factor"] = layout.capacity_factor
        flags["moe-pad-expert-input-to-capacity"] = True
    if layout.balanced_routing and job.model.experts:
        flags["moe-router-force-load-balancing"] = True
    if layout.mtp_layers:
        flags["mtp-num-layers"] = layout.mtp_layers
    return flags


def _loss(kernel: str) -> Flags:
    impl = {"ce": "native", "ce-in-place": "te"}.get(kernel)
    return {"cross-entropy-loss-fusion": kernel != "none", "cross-entropy-fusion-impl": impl}


def _precision(layout: Layout) -> Flags:
    fp16 = layout.dtype == "fp16"
    flags: Flags = {
        "fp16" if fp16 else "bf16": True,
        "fp8-format": "hybrid" if layout.dtype == "fp8" else None,
        "fp4-format": "e2m1" if layout.dtype == "fp4" else None,
        "accumulate-allreduce-grads-in-fp32": fp16 and layout.grad_dtype == "fp32",
        "grad-reduce-in-bf16": not fp16 and layout.grad_dtype != "fp32",
    }
    if layout.fp8_recipe:
        flags[f"{layout.dtype}-recipe"] = (
            "tensorwise" if layout.fp8_recipe == "current" else layout.fp8_recipe
        )
    if layout.fp8_weights:
        flags["fp8-param-gather"] = True
        flags["reuse-grad-buf-for-mxfp8-param-ag"] = layout.fp8_recipe == "mxfp8"
    # What belongs to another precision must not outlast it.
    if layout.dtype != "fp8":
        flags |= dict.fromkeys(("fp8-recipe", "fp8-param-gather", "reuse-grad-buf-for-mxfp8-param-ag"))
    if layout.dtype != "fp4":
        flags |= dict.fromkeys(("fp4-recipe", "fp4-param-gather"))
    return flags


def all_switches(model: Model) -> dict[str, str]:
    """For each word of `kernels_off` that the model has a use for, the flag that turns it on, or off."""
    attention, mlp = model.stack.find(Attention), mlp_of(model)
    switches = {"grad_accumulation": "no-gradient-accumulation-fusion", "softmax": "no-masked-softmax-fusion"}
    if model.is_clamped:
        switches["glu"] = "no-bias-gelu-fusion"
    elif mlp and mlp.gated:
        switches["glu"] = "no-bias-swiglu-fusion"
    elif mlp and mlp.bias:
        switches["glu"] = "no-bias-gelu-fusion"
    if attention and attention.rotary:
        switches["rope"] = "no-rope-fusion"
    if model.experts:
        switches |= {"grouped_gemm": "moe-grouped-gemm", "moe_permute": "moe-permute-fusion"}
    return switches


def kernel_switches(model: Model) -> dict[str, str]:
    """Beside an indexer, rope is never fused."""
    is_sparse = model.stack.find(SparseAttention)
    return {word: flag for word, flag in all_switches(model).items() if not (is_sparse and word == "rope")}


def switched_on(switches: Mapping[str, str], layout: Layout) -> Flags:
    off = words_in(layout.kernels_off)
    return {flag: word not in off for word, flag in switches.items() if not flag.startswith("no-")}


def kernel_flags(job: Job, layout: Layout) -> Flags:
    """The fused kernels that the cost model takes for granted."""
    model = job.model
    usual = "none" if layout.dtype == "fp16" else "ce"  # It rounds its gradient to bf16 in any dtype.
    return switched_on(kernel_switches(model), layout) | {
        **_loss(layout.fused_loss or usual),
        # Grouped experts refuse it with biases.
        "no-bias-dropout-fusion": model.experts is not None and model.mlp.bias,
    }
