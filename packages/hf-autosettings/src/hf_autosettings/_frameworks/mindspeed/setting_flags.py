"""Writes the numerics and the kernels."""

from dataclasses import replace

from hf_autosettings._frameworks.megatron.setting_flags import (
    LORA_TARGETS,
    all_switches,
    settings_with,
    switched_on,
)
from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

_SWITCHES = {
    "no-bias-swiglu-fusion": "use-fused-swiglu",
    "no-rope-fusion": "use-fused-rotary-pos-emb",
    "moe-permute-fusion": "use-fused-moe-token-permute-and-unpermute",
}


def setting_flags(job: Job, layout: Layout) -> Flags:
    # Its Megatron cannot force even routing, and has no choice of attention's backend or of the loss's.
    unforced = replace(layout, balanced_routing=False)
    flags = settings_with(job, unforced, kernel_switches(job.model), {"o2-optimizer": True})
    flags |= dict.fromkeys(flags.keys() & {"attention-backend", "cross-entropy-fusion-impl"})
    if layout.lora_rank:
        wanted = set(words_in(layout.lora_targets))
        modules = tuple(
            name for name, parts in LORA_TARGETS.items() if not wanted or wanted & set(parts.split())
        )
        flags |= {"lora-r": layout.lora_rank, "lora-target-modules": modules}
    if layout.layers_impl == "legacy":
        flags |= {"use-legacy-models": True, "transformer-impl": "local", "ckpt-format": "torch"}
    return flags


def kernel_switches(model: Model) -> dict[str, str]:
    return {word: _SWITCHES.get(flag, flag) for word, flag in all_switches(model).items()}


def kernel_flags(job: Job, layout: Layout) -> Flags:
    """The fused kernels that the cost model takes for granted."""
    fused_norm = layout.fused_norm and not job.model.needs(Residuals).norm.layer_norm
    return switched_on(kernel_switches(job.model), layout) | {"use-fused-rmsnorm": fused_norm}
