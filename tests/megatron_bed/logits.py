"""Builds models from flags, as pretrain_gpt.py does, and gives them the weights of transformers' models.

It reads a JSON list of configs with their flags, and writes how far each pair's logits are apart.
"""

import contextlib
import json
import re
import sys
import tempfile
from unittest import mock

import cuda_on_cpu  # noqa: F401
import torch
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.argument_utils import gpt_config_from_args
from megatron.training.arguments import parse_args, validate_args
from megatron.training.models.gpt import GPTModelBuilder

# From each family's names to Llama's.
RESPELT = {
    r"^(model|transformer|gpt_neox)\.": "",
    r"^h\.": "layers.",
    r"^(wte|embed_in)\.": "embed_tokens.",
    r"^(ln_f|final_layer_norm)\.": "norm.",
    r"^embed_out\.": "lm_head.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.(attn\.c_proj|attention\.dense)\.": ".self_attn.o_proj.",
    r"\.attn\.c_attn\.": ".self_attn.qkv_proj.",
    r"\.attention\.query_key_value\.": ".self_attn.by_head.",
    r"\.mlp\.(c_fc|dense_h_to_4h)\.": ".mlp.up_proj.",
    r"\.mlp\.(c_proj|dense_4h_to_h)\.": ".mlp.down_proj.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.mlp\.router\.": ".mlp.gate.",
    r"\.shared_expert\.": ".shared_experts.",
}
# From Megatron's names to Llama's, for the weights that need no rearranging.
NAMES = {
    r"^embedding\.word_embeddings": "embed_tokens",
    r"^embedding\.position_embeddings": "wpe",
    r"^decoder\.final_layernorm": "norm",
    r"^output_layer": "lm_head",
    r"^decoder\.": "",
    r"pre_mlp_layernorm": "post_attention_layernorm",
    r"self_attention": "self_attn",
    r"linear_proj": "o_proj",
    r"linear_q_proj": "q_proj",
    r"linear_q_down_proj": "q_a_proj",
    r"linear_q_up_proj": "q_b_proj",
    r"linear_kv_down_proj": "kv_a_proj_with_mqa",
    r"linear_kv_up_proj": "kv_b_proj",
    r"kv_layernorm": "kv_a_layernorm",
    r"\b([qk])_layernorm": r"\1_norm",
    r"linear_fc2": "down_proj",
    r"router\.expert_bias": "gate.e_score_correction_bias",
    r"mlp\.router": "mlp.gate",
    r"shared_experts\.gate_weight": "shared_expert_gate.weight",
}


def respelt(name, spellings):
    for pattern, other in spellings.items():
        name = re.sub(pattern, other, name)
    return name


def reference(values):
    """With weights that are large enough for each part to matter, norms and biases among them."""
    config = transformers.AutoConfig.for_model(**values)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    weights = {}
    for name, weight in model.state_dict().items():
        weight.normal_(0, 0.3) if weight.ndim > 1 else weight.add_(0.3 * torch.randn_like(weight))
        is_transposed = config.model_type == "gpt2" and ".c_" in name and weight.ndim == 2
        weights[respelt(name, RESPELT).replace("q_a_layernorm", "q_norm")] = (
            weight.T if is_transposed else weight
        )
    for name in ("embed_tokens.weight", "wpe.weight"):  # So small that the first norm's epsilon matters too.
        weights.get(name, torch.zeros(())).mul_(0.02)
    return model, weights


def weight_for(name, weights, config):
    block, part, kind = name.rsplit(".", 2) if name.count(".") > 1 else ("", *name.split("."))
    if expert := re.fullmatch(r"(.*\.experts)\.local_experts\.(\d+)", block):
        stacked = f"{expert[1]}.{'gate_up_proj' if part == 'linear_fc1' else 'down_proj'}"
        weight = weights[stacked + "_bias" * (kind == "bias")][int(expert[2])]
        if f"{stacked}_bias" not in weights:
            return weight
        weight = weight.T if kind == "weight" else weight  # gpt-oss, whose two branches also alternate.
        return torch.cat([weight[0::2], weight[1::2]]) if part == "linear_fc1" else weight

    def joined(*parts):
        return torch.cat([weights[key] for each in parts if (key := f"{block}.{each}.{kind}") in weights])

    if part == "linear_fc1":
        return joined("gate_proj", "up_proj", "gate_up_proj")
    if part == "linear_qkv":  # Megatron keeps each group's queries, key and value together.
        if f"{block}.by_head.{kind}" in weights:
            return joined("by_head")
        whole, groups = joined("q_proj", "k_proj", "v_proj", "qkv_proj"), config.num_query_groups
        widths = [count * config.kv_channels for count in (config.num_attention_heads, groups, groups)]
        return torch.cat([each.unflatten(0, (groups, -1)) for each in whole.split(widths)], 1).flatten(0, 1)
    return weights[name.replace("core_attention.softmax_offset", "sinks")]


def built(words):
    with mock.patch("sys.argv", ["pretrain_gpt.py", *words]):
        config = gpt_config_from_args(validate_args(parse_args()))
    return GPTModelBuilder(config).build_model(ProcessGroupCollection.use_mpu_process_groups()).eval()


@torch.no_grad()
def distance(case):
    torch.manual_seed(0)
    (theirs, weights), ours = reference(case["config"]), built(case["words"])
    for name, weight in ours.state_dict().items():
        if "_extra_state" not in name:
            source = weight_for(respelt(name, NAMES), weights, ours.config)
            weight[: len(source)] = source  # The vocabulary is padded.
    tokens = torch.randint(case["config"]["vocab_size"], (2, length := case["seq_len"]))
    expected = theirs(tokens).logits
    logits = ours(tokens, torch.arange(length).expand(2, -1), None)[..., : expected.shape[-1]]
    return float((logits - expected).abs().max() / expected.std())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        distances = []
        for case in json.load(sys.stdin):
            try:
                distances.append(distance(case))
            except Exception as error:  # noqa: BLE001 (Only that case's test is to fail.)
                distances.append(repr(error))
    print(json.dumps(distances))
