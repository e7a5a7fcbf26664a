"""What a model computes, beyond its sizes. No cost depends on it, but a command that trains the model must state it.

Much of it is in a family's code, so only the families of `data/arithmetic.json` are known. An entry there holds what
its config may leave out, where that is not as in Llama.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import DATA, read_object
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.model import Model
from hf_autosettings._model.rotary import Rotary, read_rotary
from hf_autosettings._model.unread import mentions

# Each key's spellings. A family's defaults have the last, so that any in a config wins.
_ACTIVATION = ("hidden_activation", "activation_function", "mlp_hidden_act", "hidden_act")
_EPSILON = ("layer_norm_epsilon", "layer_norm_eps", "norm_epsilon", "norm_eps", "rms_norm_eps")
_ACTIVATIONS = {"swish": "silu", **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")}
# A key that has one of these words, and that nothing here reads, may change the result.
_TELLING = """
rope rotary mrope theta alibi yarn ntk logn eps epsilon dropout pdrop layerdrop scale scaling scalar multiplier
softcapping softcap clip clamp limit mup act activation aux loss jitter router topk parallel residual
position_embedding
"""
# Precision, weights' order and initialisation, outputs, and names for what is read under another.
_WITHOUT_EFFECT = """
output_router_logits rope_interleave scale_attention_softmax_in_fp32 residual_in_fp32 rescale_prenorm_residual
summary_activation summary_first_dropout classifier_dropout time_step_limit index_topk loss_type
"""
_USUAL = {"mamba_hidden_act": "silu", "position_embedding_type": "rope", "scale_attn_weights": True}


@dataclass(frozen=True)
class Router:
    scores: str  # softmax or sigmoid.
    renormalizes: bool  # The chosen experts' weights add up to 1 before they are scaled.
    scale: float
    groups: int
    chosen_groups: int
    expert_bias: bool  # A bias on the choice, which follows the load.
    aux_loss: float
    aux_loss_per_sequence: bool
    z_loss: float
    jitter: float


@dataclass(frozen=True)
class Arithmetic:
    activation: str
    activation_limit: float  # Of gpt-oss's `quick_gelu`, whose linear branch also has 1 added.
    norm_epsilon: float
    zero_centered_norm: bool
    attention_dropout: float
    hidden_dropout: float  # After the embedding and after each block.
    init_std: float
    embedding_multiplier: float
    logits_multiplier: float
    rotary: Rotary | None
    router: Router | None
    unread: tuple[str, ...]  # What else it has, or may have.
    is_checked: bool  # Else the values above are guesses.


@cache
def _families() -> dict[str, Any]:
    return read_object(DATA / "arithmetic.json", "list of families")


def checked_families() -> list[str]:
    return [name for name, entry in _families().items() if "unchecked" not in entry]


def _defaults(model_type: str) -> dict[str, Any]:
    entry = dict(
        _families().get(
            model_type, {"unchecked": f"the code of model_type {model_type!r}, which has not been checked"}
        )
    )
    return {**(_defaults(entry.pop("like")) if "like" in entry else {}), **entry}


def arithmetic_of(model: Model) -> Arithmetic:
    given = Fields(model.keys, f"the config of {model.name}")
    family = _defaults(given.text("model_type", default="").lower())
    keys = given.with_defaults(family)
    unread = [keys.text("unchecked")] if keys.has("unchecked") else []
    attention = model.stack.find(Attention)
    if attention and not math.isclose(
        keys.number("attention_multiplier", default=attention.head_dim**-0.5), attention.head_dim**-0.5
    ):
        unread.append(f"attention_multiplier {keys.number('attention_multiplier'):g}")
    hidden_dropout = _share(keys, "hidden_dropout", "residual_dropout", "resid_pdrop")
    if keys.number("embedding_dropout", "embd_pdrop", default=hidden_dropout, zero_ok=True) != hidden_dropout:
        unread.append("a dropout after the embedding that is not that after each block")
    rotary = read_rotary(keys)
    # Only a family whose entry has the key heeds it, and only the code can say what the others were meant to do.
    is_windowed = any(each and each.window for each in model.stack.in_layers(Attention))
    for key, is_used in (("partial_rotary_factor", rotary.share != 1), ("sliding_window", is_windowed)):
        if is_used and key not in family and "unchecked" not in family:
            unread.append(f"a {key}, which this family's code ignores or reads in its own way")
    scaled = model.hidden**0.5 if keys.flag("scale_embedding", default=False) else 1
    found = Arithmetic(
        activation=_activation(keys),
        activation_limit=keys.number("swiglu_limit") if keys.has("swiglu_alpha") else 0,
        norm_epsilon=keys.number(*_EPSILON, default=1e-6),
        zero_centered_norm=keys.flag("zero_centered_norm", default=False),
        attention_dropout=_share(keys, "attention_dropout", "attn_pdrop"),
        hidden_dropout=hidden_dropout,
        init_std=keys.number("initializer_range", default=0.02),
        embedding_multiplier=keys.number("embedding_multiplier", default=scaled),
        logits_multiplier=1 / keys.number("logits_scaling", default=1),
        rotary=rotary if attention and attention.rotary else None,
        router=_router(keys) if model.experts else None,
        unread=(),
        is_checked=not keys.has("unchecked"),
    )
    if not model.experts:
        _router(keys)  # A dense model's config may hold a router's keys all the same.
    keys.accept(
        *_WITHOUT_EFFECT.split(), "rotary", "qk_rope_head_dim", "router_bias"
    )  # Blocks read the last three.
    for key, value in keys.unread().items():
        is_usual = value == _USUAL[key] if key in _USUAL else not value or (value == 1 and value is not True)
        if mentions(key, _TELLING) and not is_usual:
            unread.append(f"{key} {value!s:.40}")
    return replace(found, unread=tuple(unread))


def _share(keys: Fields, *names: str) -> float:
    return keys.number(*names, default=0, zero_ok=True)


def _activation(keys: Fields) -> str:
    name = keys.text(*_ACTIVATION, default="silu").lower()
    if keys.has("swiglu_alpha"):
        alpha = keys.number("swiglu_alpha")
        return "quick_gelu" if alpha == 1.702 else f"swiglu_alpha {alpha:g}"
    is_tanh = keys.flag("gelu_means_tanh", default=False) and name == "gelu"  # The first Gemma's configs.
    return "gelu_tanh" if is_tanh else _ACTIVATIONS.get(name, name)


def _router(keys: Fields) -> Router:
    method = keys.text("topk_method", default="greedy")
    groups, chosen = (keys.integer(name, default=1, least=0) for name in ("n_group", "topk_group"))
    is_limited = method != "greedy" and 0 < chosen < groups
    return Router(
        scores=keys.text("scoring_func", default="softmax"),
        renormalizes=keys.flag("norm_topk_prob", default=True),
        scale=keys.number("routed_scaling_factor", default=1),
        groups=groups if is_limited else 1,
        chosen_groups=chosen if is_limited else 1,
        expert_bias=method == "noaux_tc",
        aux_loss=_share(keys, "router_aux_loss_coef", "aux_loss_alpha"),
        aux_loss_per_sequence=keys.flag("seq_aux", default=False),
        z_loss=_share(keys, "router_z_loss_coef"),
        jitter=_share(keys, "router_jitter_noise"),
    )
