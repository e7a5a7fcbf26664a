"""Writes what a config's model computes as Megatron-LM's flags."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hf_autosettings._frameworks.megatron.setting_flags import mlp_of
from hf_autosettings._frameworks.words import Flags, Part
from hf_autosettings._model.arithmetic import Arithmetic, Router, arithmetic_of
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._model.model import Model
from hf_autosettings._model.rotary import Rotary

_SAME_BASE = 1e-6  # A few steps of fp32, in which the angles are computed. StarCoder2 has 999999.44.


class Spelling(NamedTuple):
    """Where the dialects differ."""

    gated: Callable[[Arithmetic], dict[str, Flags]]  # The gated activations besides SwiGLU.
    norm_offset: Callable[[Model, bool], Part]
    scaling: Callable[[Rotary, bool], Part | None]
    multipliers: Mapping[str, str]


def arithmetic_parts(model: Model, spelling: Spelling) -> Iterator[Part]:
    found = arithmetic_of(model)
    yield from found.unread
    if not found.is_checked:
        return
    yield _activation(model, found, spelling.gated(found))
    yield {"norm-epsilon": found.norm_epsilon}
    yield spelling.norm_offset(model, found.zero_centered_norm)
    yield {
        "dsa-indexer-k-norm-epsilon": 1e-6 if model.stack.find(SparseAttention) else None,
        "attention-dropout": found.attention_dropout,
        "hidden-dropout": found.hidden_dropout,
        "init-method-std": found.init_std,
    }
    for what, value in (("embedding", found.embedding_multiplier), ("logits", found.logits_multiplier)):
        if value != 1:
            flag = spelling.multipliers.get(what)
            yield {flag: value} if flag else f"a multiplier of {value:.4g} on the {what}"
    if rotary := found.rotary:
        is_latent = model.stack.find(LatentAttention) is not None
        yield {
            "rotary-base": round(rotary.base),
            "rotary-percent": None if rotary.share == 1 else rotary.share,
            "rotary-interleaved": rotary.interleaved,
        }
        if not math.isclose(rotary.base, round(rotary.base), rel_tol=_SAME_BASE):
            yield f"a rotary base of {rotary.base}, which is no whole number"
        yield spelling.scaling(rotary, is_latent) or f"the rotary scaling {rotary.scaling_text}"
    if found.router and model.experts:
        yield from _router(found.router, model.experts.active)


def _activation(model: Model, found: Arithmetic, gated: Mapping[str, Flags]) -> Part:
    if not (mlp := mlp_of(model)):
        return {}
    flags: dict[tuple[str, bool], Flags] = {
        ("silu", True): {"swiglu": True},
        ("relu2", False): {"squared-relu": True, **({"no-bias-gelu-fusion": True} if mlp.bias else {})},
        ("gelu", False): {"no-bias-gelu-fusion": True},
    }
    if mlp.bias:  # Megatron's GELU is the tanh approximation only where it is fused with a bias.
        flags["gelu_tanh", False] = {}
    flags |= {(name, True): each for name, each in gated.items()}
    kind = "a gated MLP" if mlp.gated else "an MLP"
    return flags.get((found.activation, mlp.gated), f"{kind} with the activation {found.activation}")


def _gated(found: Arithmetic) -> dict[str, Flags]:
    clamped: Flags = {"glu-linear-offset": 1.0, "activation-func-clamp-value": found.activation_limit}
    # The fused kernel clamps before it adds the bias, and gpt-oss after.
    return {"quick_gelu": {"quick-geglu": True, **clamped, "no-bias-gelu-fusion": True}}


def _scaling(rotary: Rotary, is_latent: bool) -> Part | None:
    shape = (rotary.scaling, rotary.original_len, rotary.ramp, rotary.truncates)
    yarn: Flags = {
        "rotary-scaling-factor": rotary.factor,
        "mscale": rotary.mscale[0],
        "mscale-all-dim": rotary.mscale[1],
    }
    if is_latent:
        # No flag moves its ramp. YaRN by a factor of 1 is plain rope, and the only form with a fused kernel.
        is_stated = rotary.scaling == "default" or shape == ("yarn", 4096, (32, 1), True)
        return {"rope-type": "yarn", **yarn} if is_stated else None
    if rotary.scaling == "yarn":
        return {
            "position-embedding-type": "yarn",
            "no-rope-fusion": True,  # Megatron has no fused kernel for it.
            **yarn,
            "yarn-original-max-position-embeddings": rotary.original_len,
            "yarn-beta-fast": rotary.ramp[0],
            "yarn-beta-slow": rotary.ramp[1],
            "no-yarn-correction-range-round-to-int": not rotary.truncates,
        }
    if shape == ("llama3", 8192, (1, 4), True):
        if rotary.factor != 8:
            return f"a rotary scaling by {rotary.factor:g} (pretrain_gpt.py scales by 8, whatever --rope-scaling-factor says)"
        return {"use-rope-scaling": True, "rope-scaling-factor": rotary.factor}
    if rotary.scaling not in ("default", "linear") or rotary.factor % 1:
        return None
    return {"rotary-seq-len-interpolation-factor": int(rotary.factor) if rotary.factor > 1 else None}


def _router(router: Router, active: int) -> Iterator[Part]:
    is_grouped, loss = router.groups > 1, "seq_aux_loss" if router.aux_loss_per_sequence else "aux_loss"
    yield {
        "moe-router-score-function": router.scores,
        "moe-router-pre-softmax": router.scores == "softmax" and not router.renormalizes,
        "moe-router-topk-scaling-factor": None if router.scale == 1 else router.scale,
        "moe-router-num-groups": router.groups if is_grouped else None,
        "moe-router-group-topk": router.chosen_groups if is_grouped else None,
        "moe-router-enable-expert-bias": router.expert_bias,
        "moe-router-load-balancing-type": loss if router.aux_loss else "none",
        "moe-aux-loss-coeff": router.aux_loss or None,
        "moe-z-loss-coeff": router.z_loss or None,
        "moe-input-jitter-eps": router.jitter or None,
        "moe-router-dtype": "fp32",
    }
    problems = {
        f"the router's scores {router.scores}": router.scores not in ("softmax", "sigmoid"),
        "an expert bias on softmax scores": router.scores == "softmax" and router.expert_bias,
        "a single expert whose weight is renormalised to 1": active == 1 and router.renormalizes,
        "sigmoid scores that are not renormalised": router.scores == "sigmoid"
        and active > 1
        and not router.renormalizes,
        # Megatron ranks a group by the sum of its best `active // chosen_groups`, as DeepSeek V3's paper does.
        "groups of experts that are ranked by their best one": is_grouped
        and not router.expert_bias
        and active // router.chosen_groups != 1,
        "more chosen groups than chosen experts": router.chosen_groups > active,
    }
    yield from (name for name, is_present in problems.items() if is_present)


SPELLING = Spelling(_gated, lambda _, adds_one: {"apply-layernorm-1p": adds_one}, _scaling, {})
