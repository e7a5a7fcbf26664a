"""Writes a model, and what it computes, as MindSpeed-LLM's flags."""

from hf_autosettings._frameworks.megatron.arithmetic_flags import Spelling
from hf_autosettings._frameworks.megatron.flags import batch_flags, dense_first, dense_flags, expert_flags
from hf_autosettings._frameworks.mindspeed.pipeline_flags import empty_slots
from hf_autosettings._frameworks.words import Flags, Part
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.model import Model
from hf_autosettings._model.rotary import Rotary
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

_GATED: dict[str, Flags] = {
    "gelu": {"geglu": True, "use-fused-swiglu": False},
    "gelu_tanh": {"gelu-tanh": True, "use-fused-swiglu": False},
}
_MULTIPLIERS = {"embedding": "embedding-multiplier-scale", "logits": "output-multiplier-scale"}


def model_flags(job: Job, layout: Layout) -> Flags:
    """It has one window for all layers, and its Megatron refuses biases beside experts."""
    model = job.model
    windows = [each.window if each else 0 for each in model.stack.in_layers(Attention)]
    window: Flags = {"sliding-window": max(windows) if all(windows) else None}
    flags = dense_flags(job, layout.tp, window, takes_biases=not model.experts)
    places = dense_first(model, empty_slots(job, layout))
    return flags | expert_flags(model, places, "shared-expert-gate") | batch_flags(job)


def _norm_offset(model: Model, adds_one: bool) -> Part:
    if adds_one and model.needs(Residuals).norm.layer_norm:
        return "a LayerNorm that adds 1 to its weights"  # It takes --apply-layernorm-1p, and ignores it.
    return {"add-rmsnorm-offset": adds_one}


def _scaling(rotary: Rotary, is_latent: bool) -> Flags | None:
    flags: Flags = {"rope-scaling-type": rotary.scaling, "rope-scaling-factor": rotary.factor}
    if rotary.scaling == "llama3":
        return flags | {
            "low-freq-factor": rotary.ramp[0],
            "high-freq-factor": rotary.ramp[1],
            "original-max-position-embeddings": rotary.original_len,
        }
    # Outside latent attention, it takes YaRN's factor from --max-position-embeddings.
    if (
        rotary.scaling == "yarn"
        and is_latent
        and rotary.truncates
        and not any(each % 1 for each in rotary.ramp)
    ):
        return flags | {
            "beta-fast": int(rotary.ramp[0]),
            "beta-slow": int(rotary.ramp[1]),
            "rope-scaling-mscale": rotary.mscale[0],
            "rope-scaling-mscale-all-dim": rotary.mscale[1],
            "rope-scaling-original-max-position-embeddings": rotary.original_len,
        }
    # It takes --rotary-seq-len-interpolation-factor, and never hands it to the model.
    return {"rope-scaling-type": None} if rotary.scaling == "default" else None


SPELLING = Spelling(lambda _: _GATED, _norm_offset, _scaling, _MULTIPLIERS)
