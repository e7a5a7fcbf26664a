"""The flags of a script that say what its model computes. A command for that model keeps them as they are."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hf_autosettings._frameworks.megatron.dialect import Dialect, dialects
from hf_autosettings._frameworks.megatron.known_flags import flag_of, known_flags
from hf_autosettings._frameworks.words import Part, names
from hf_autosettings._shell.unknowns import unknowns_in

_OF_ALL = names("""
    swiglu squared_relu openai_gelu no_bias_gelu_fusion norm_epsilon apply_layernorm_1p spec
    apply_residual_connection_post_layernorm apply_query_key_layer_scaling attention_dropout hidden_dropout
    init_method_std init_method_xavier_uniform position_embedding_type rotary_base rotary_percent
    rotary_interleaved rotary_seq_len_interpolation_factor use_rope_scaling rope_scaling_factor
    rotary_scaling_factor mscale mscale_all_dim reset_position_ids reset_attention_mask eod_mask_loss

    moe_router_score_function moe_router_pre_softmax moe_router_topk_scaling_factor moe_router_num_groups
    moe_router_group_topk moe_router_enable_expert_bias moe_router_bias_update_rate moe_router_dtype
    moe_router_load_balancing_type moe_aux_loss_coeff moe_z_loss_coeff moe_input_jitter_eps
    mtp_loss_scaling_factor moe_token_drop_policy max_position_embeddings
""")
ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(
        names("""
        quick_geglu glu_linear_offset activation_func_clamp_value rope_type no_rope_freq mrope_section
        yarn_beta_fast yarn_beta_slow yarn_original_max_position_embeddings embedding_init_method_std
        no_yarn_correction_range_round_to_int use_mup mup_base_hidden_size mup_base_head_dim qk_l2_norm
        dsa_indexer_k_norm_epsilon dsa_indexer_rope_interleaved dsa_indexer_loss_coeff
        dsa_indexer_use_sparse_loss moe_router_quantile_balancing_ema
        """)
    ),
    **dict.fromkeys(("mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power"), 1),
    "softmax_type": "vanilla",
}
# These choose another program, loss or data than pretrain_gpt.py has, so only the script's own command keeps them.
FINE_TUNING = dict.fromkeys(("stage", "is_instruction_dataset", "sft"))
# In a log or a namespace.
_OTHER_NAMES = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}


def arithmetic_in(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {key: value for each in dialects() for key, value in each.arithmetic.items()} | FINE_TUNING
    found = {_OTHER_NAMES.get(key, key): value for key, value in values.items()}
    if found.get("yarn_correction_range_round_to_int") is False:
        found["no_yarn_correction_range_round_to_int"] = True
    if found.get("use_rotary_position_embeddings"):
        found["position_embedding_type"] = "rope"
    # The word `none` has been read as a null.
    for key in ("position_embedding_type", "moe_router_load_balancing_type"):
        if key in found:
            found[key] = found[key] or "none"
    return {
        key: value
        for key, value in found.items()
        if (key in _OF_ALL and value is not None and value is not False)
        or (key in defaults and value and value != defaults[key])
    }


def script_parts(flags: Mapping[str, Any], dialect: Dialect) -> Iterator[Part]:
    foreign = [each.own_values for each in dialects() if each is not dialect and each.own_values]
    for key, value in flags.items():
        is_foreign = any(values.search(str(value)) for values in foreign)
        if unknown := unknowns_in(str(value)):
            yield f"{flag_of(key)}, which depends on {unknown[0]}: give it with --set"
        elif (key not in _OF_ALL and key not in dialect.arithmetic) or is_foreign:
            yield flag_of(key) if value is True else f"{flag_of(key)} {value}"
        else:
            words = tuple(re.findall(r"[\w.+-]+", str(value))) if key in known_flags().lists else value
            yield {flag_of(key)[2:]: words}
    if flags.get("geglu") or flags.get("gelu_tanh"):
        yield {"use-fused-swiglu": False}
    if flags.get("position_embedding_type") == "yarn":
        yield {"no-rope-fusion": True}
