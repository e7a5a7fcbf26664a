"""Reads which kernels Megatron-LM's arguments select."""

from collections.abc import Iterator, Mapping
from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.setting_flags import kernel_switches
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout


def kernels_in(args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
    args.left_out += ["--use-legacy-models"] * args.on("use_legacy_models")
    return {
        "attention": attention_in(args, is_local=args.text("transformer_impl", default="") == "local"),
        "kernels_off": " ".join(kernels_off(args, layout, kernel_switches(model))),
        "fused_loss": _loss(args),
    }


def attention_in(args: Arguments, is_local: bool) -> str:
    """Outside Transformer Engine, flash attention runs only on request."""
    unfused = "unfused" in str(args.raw("attention_backend", "")) or (
        is_local and not args.flag("use_flash_attn", default=False)
    )
    return "unfused" if unfused else "flash"


def _loss(args: Arguments) -> str:
    if not args.on("cross_entropy_loss_fusion"):
        return "none"
    return "ce-in-place" if args.text("cross_entropy_fusion_impl", default="") == "te" else "ce"


def kernels_off(args: Arguments, layout: Layout, switches: Mapping[str, str]) -> Iterator[str]:
    for word, flag in switches.items():
        key = flag.replace("-", "_")
        if key.startswith("no_"):  # A log or a namespace has the opposite switch.
            opposite = "apply_rope_fusion" if word == "rope" else key.removeprefix("no_")
            is_off = args.on(key) or not args.flag(opposite, default=True)
        else:
            is_off = not args.on(key) and not (word == "moe_permute" and args.on("moe_permute_fusion"))
        if is_off:
            yield word
    if layout.dp_overlap and layout.zero and not args.on("overlap_param_gather"):
        yield "param_gather_overlap"
