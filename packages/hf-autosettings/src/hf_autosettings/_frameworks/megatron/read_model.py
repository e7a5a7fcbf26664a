"""Reads Megatron's arguments as a model."""

import re
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.command_line import PROGRAM
from hf_autosettings._frameworks.megatron.known_flags import flag_of, known_flags
from hf_autosettings._frameworks.megatron.per_layer import per_layer, slots_of
from hf_autosettings._frameworks.megatron.read_attention import attention_keys, hybrid_pattern
from hf_autosettings._frameworks.megatron.script_arithmetic import arithmetic_in
from hf_autosettings._frameworks.megatron.stages import noop_layers
from hf_autosettings._frameworks.megatron.vocabulary import vocabulary_of
from hf_autosettings._frameworks.words import names
from hf_autosettings._model.config import MAX_LAYERS
from hf_autosettings._model.hf_config import model_from_config
from hf_autosettings._model.model import Model

# The modules of --spec whose layers are those that the other flags describe.
_SPECS = names("""
    bailing_spec deepseek_spec gemma2_spec grok_spec mamba_spec minicpm_spec minimax_spec phi35_moe_spec
    plm_spec qwen2_moe_spec qwen3_next_spec qwen3_spec hybrid_layer_specs mamba_layer_specs local
""")
_OTHER_PROGRAMS = re.compile(r"pretrain_(bert|t5|ict|retro|vlm|vision\w*|deepseek4)\.py")


def unread_parts(args: Arguments) -> list[str]:
    """What changes the network, and is not read."""
    parts = [flag_of(key) for key in sorted(known_flags().network) if args.is_changed(key)]
    spec = re.search(r"[\w.]+", str(args.raw("spec", "")))
    if spec and spec[0].rpartition(".")[2] not in _SPECS:
        parts.append(f"--spec {spec[0]}")
    if _OTHER_PROGRAMS.fullmatch(program := str(args.values.get(PROGRAM))):
        parts.append(program)
    return parts


def model_of(args: Arguments) -> Model:
    if parts := unread_parts(args):
        raise args.unreadable(", ".join(parts))
    layers = len(hybrid_pattern(args).partition("/")[0].replace("|", ""))
    if not layers:
        layers = args.integer("num_layers", "encoder_num_layers", most=MAX_LAYERS)
        layers -= len(noop_layers(args, layers))
    hidden, heads = args.integer("hidden_size"), args.integer("num_attention_heads")
    gated = args.on("swiglu", "geglu", "quick_geglu", "gelu_tanh") and args.raw("fc_type", "") != "up_down"
    biased = args.flag("add_bias_linear", default=not args.on("disable_bias_linear"))
    usual_ffn = max(hidden * 8 // 3 // 64 * 64, 1) if args.on("swiglu") else 4 * hidden
    ffn = args.integer("ffn_hidden_size", default=usual_ffn)
    positions = _positions(args)
    kv_heads = args.integer("num_key_value_heads", default=heads)  # Megatron-DeepSpeed's name.
    if args.on("group_query_attention"):
        kv_heads = args.integer("num_query_groups", default=1)
    config: dict[str, Any] = {
        "model_type": "megatron",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": args.integer("kv_channels", default=max(hidden // heads, 1)),
        "tie_word_embeddings": not args.on("untie_embeddings_and_output_weights"),
        "attention_bias": biased,
        "attention_out_bias": biased or args.on("add_dense_bias"),
        "mlp_bias": biased,
        "qkv_bias": biased or args.on("add_qkv_bias"),
        "lm_head_bias": args.on("add_output_layer_bias"),
        "gated_mlp": gated,
        "layer_norm": args.text("normalization", default="LayerNorm").lower() == "layernorm",
        "sandwich_norms": args.on("post_norm"),
        "qk_norm_across_heads": "minimax_spec" in str(args.raw("spec", "")),
        "n_positions": args.integer("max_position_embeddings", "seq_length") if positions == "learned" else 0,
        "rotary": positions == "rotary",
        "attention_dropout": args.number("attention_dropout", default=0.1, zero_ok=True),
        **attention_keys(args, layers),
        **_experts(args, layers, ffn),
        "vocab_size": vocabulary_of(args),
    }
    if "M" not in hybrid_pattern(args):
        config = {key: value for key, value in config.items() if not key.startswith("mamba_")}
    model = model_from_config(config, "your model", f"the model of {args.source}")
    return replace(model, flags=arithmetic_in(args.values))


def _positions(args: Arguments) -> str:
    # The word `none` has been read as a null.
    usual = "none" if "position_embedding_type" in args.values else "learned_absolute"
    kind = args.text("position_embedding_type", default=usual)
    if kind in ("rope", "yarn", "mrope") or args.on("use_rotary_position_embeddings"):
        return "rotary"
    if kind not in ("learned_absolute", "none", "alibi"):
        raise args.unreadable(f"--position-embedding-type {kind}")
    return "learned" if kind == "learned_absolute" and not args.on("no_position_embedding") else "none"


def _experts(args: Arguments, layers: int, ffn: int) -> dict[str, Any]:
    if not (count := args.integer("num_experts", default=0, least=0)):
        return {}
    sparse = per_layer(args, "moe_layer_freq", layers, lambda slot, period: slot % period == 0)
    first = args.integer("first_k_dense_replace", default=0, least=-1)  # MindSpeed-LLM's -1 means none.
    expert_ffn = args.integer("moe_ffn_hidden_size", "moe_intermediate_size", default=ffn)
    shared = expert_ffn * args.integer("n_shared_experts", default=0, least=0)
    return {
        "num_experts": count,
        "num_experts_per_tok": args.integer("moe_router_topk", default=2),
        "moe_intermediate_size": expert_ffn,
        "mlp_only_layers": [
            at for at, slot in enumerate(slots_of(args, layers)) if slot < first or not sparse[at]
        ],
        "shared_expert_intermediate_size": args.integer(
            "moe_shared_expert_intermediate_size", default=shared, least=0
        ),
        "shared_expert_gate": args.on("moe_shared_expert_gate", "shared_expert_gate"),
        "moe_latent_size": args.integer("moe_latent_size", default=0, least=0),
    }
