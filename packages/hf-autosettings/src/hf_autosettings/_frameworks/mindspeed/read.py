"""What Megatron's reader must know of MindSpeed's arguments."""

import re
from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.read_kernels import attention_in, kernels_off
from hf_autosettings._frameworks.mindspeed.setting_flags import kernel_switches
from hf_autosettings._frameworks.words import names
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import Layout

MARKS = names("""
    use_ascend_mc2 use_mc2 use_ascend_coc use_fused_rmsnorm use_fused_swiglu use_fused_rotary_pos_emb
    use_fused_moe_token_permute_and_unpermute context_parallel_algo schedules_method moe_fb_overlap
    moe_alltoall_overlap_comm moe_allgather_overlap_comm swap_attention swap_optimizer reuse_fp32_param
    recompute_norm recompute_activation_function o2_optimizer o2_gradient ai_framework
    is_instruction_dataset tokenizer_name_or_path prompt_type stage
""")
ARITHMETIC: dict[str, Any] = {
    **dict.fromkeys(
        names("""
        geglu gelu_tanh swiglu_limit add_rmsnorm_offset input_embeds_norm no_post_layer_norm scale_depth
        scale_emb dim_model_base output_multiplier_scale query_pre_attn_scalar output_logit_softcapping
        attn_logit_softcapping enable_mla_scale_q_lora enable_mla_scale_kv_lora square_alibi_mask
        fill_neg_inf alibi_diagonal_opposite rope_scaling_type original_max_position_embeddings
        low_freq_factor high_freq_factor rope_scaling_mscale_all_dim long_factor short_factor long_mscale
        short_mscale rope_scaling_original_max_position_embeddings use_glm_rope partial_rotary_factor
        rope_scaling_beta_fast rope_scaling_beta_slow norm_topk_prob seq_aux use_global_aux_loss n_group
        topk_group routed_scaling_factor moe_device_level_aux_loss_coeff moe_comm_aux_loss_coeff
        """)
    ),
    **dict.fromkeys(("embedding_multiplier_scale", "rope_scaling_mscale", "dynamic_factor", "beta_slow"), 1),
    "beta_fast": 32,
    "longrope_freqs_type": "mul",
}
OWN_VALUES = re.compile("alibi|mindspeed|softmax_topk|group_limited_greedy|pai_megatron|sparsemixer|noaux_tc")
_OF_THE_RING = {"ring_overlap": "use_cp_send_recv_overlap", "ring_update": "use_fused_ring_attention_update"}


def kernels_in(args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
    off = list(kernels_off(args, layout, kernel_switches(model)))
    if layout.cp > 1 and layout.cp_mode == "ring":
        off += [word for word, key in _OF_THE_RING.items() if not args.on(key)]
    return {
        "attention": attention_in(args, is_local=True),
        "fused_norm": model.needs(Residuals).norm.layer_norm or args.flag("use_fused_rmsnorm", default=False),
        "kernels_off": " ".join(off),
        "layers_impl": "legacy" if args.on("use_legacy_models") else "mcore",
        "fused_loss": "ce" if args.on("cross_entropy_loss_fusion") else None,
    }
