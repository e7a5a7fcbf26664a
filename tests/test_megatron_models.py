"""The model that Megatron-LM builds from an emitted command is the config's: it gives transformers' logits."""

import json
import subprocess
import sys

import pytest

from hf_autosettings import Job, Layout, emit
from hf_autosettings._model.arithmetic import checked_families
from megatron_bed import BED, FOR_A_CPU, WITHOUT_KERNELS, environment, needs_megatron

pytestmark = needs_megatron

SEQ_LEN = 48
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 100,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    **EXPERTS,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
GPT2 = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 64, "vocab_size": 100}
CHANGES = {
    "llama": {},
    "llama 3.1": {
        "rope_theta": 5e5,
        "rope_scaling": LLAMA3,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 2**17,
    },
    "llama tied": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 32},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 2e4}},
    "mistral": {"sliding_window": 8, "rope_theta": 1e6},
    "ministral": {
        "sliding_window": 8,
        "head_dim": 16,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2": {"rope_theta": 1e6},
    "qwen2 yarn": {"rope_scaling": {**YARN, "beta_fast": 16}},
    "qwen2 windows": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": {"head_dim": 32},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 48},
    "qwen3_moe": {**EXPERTS, "num_experts": 8, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_moe unnormalised": {**EXPERTS, "num_experts": 8},
    "gpt2": GPT2,
    "gpt2 exact": {**GPT2, "activation_function": "gelu"},
    "gpt_bigcode": GPT2,
    "gpt_neox": {"use_parallel_residual": False, "num_key_value_heads": 4},
    "phi3": {"partial_rotary_factor": 0.75},
    "arcee": {},
    "nemotron": {},
    "starcoder2": {},
    "granite": {"attention_multiplier": 0.25},
    "ernie4_5": {"head_dim": 16},
    "glm": {"head_dim": 16},
    "glm4_moe": {
        **EXPERTS,
        "n_routed_experts": 8,
        "head_dim": 16,
        "use_qk_norm": True,
        "routed_scaling_factor": 2.5,
    },
    "glm4_moe_lite": {**DEEPSEEK, "rms_norm_eps": 1e-6},
    "granitemoe": {"attention_multiplier": 0.25, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 16,
        "sliding_window": 8,
        "swiglu_limit": 2.0,
    },
    "deepseek_v2": {**DEEPSEEK, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    "deepseek_v3": {**DEEPSEEK, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2},
    "deepseek_v3 yarn": {
        **DEEPSEEK,
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": {**YARN, "mscale": 0.707, "mscale_all_dim": 1.0},
    },
}
# Each must matter, or the comparison would prove nothing.
DROPPED = [
    ("llama", "--norm-epsilon"),
    ("llama 3.1", "--use-rope-scaling"),
    ("mistral", "--window-size"),
    ("qwen2", "--rotary-base"),
    ("qwen3_moe unnormalised", "--moe-router-pre-softmax"),
    ("gpt2 exact", "--no-bias-gelu-fusion"),
    ("glm4_moe", "--moe-router-enable-expert-bias"),
    ("deepseek_v3", "--moe-router-group-topk"),
]
SAME = 1e-4  # Of the logits' spread, in fp32.


def case_of(name, dropped=""):
    sizes = {} if "n_embd" in CHANGES[name] else SIZES
    config = {"model_type": name.split()[0], **sizes, **CHANGES[name]}
    job = Job(config, device="h100", devices=1, global_batch=2, seq_len=SEQ_LEN)
    arguments = emit(job, Layout(micro_batch=2, dp_overlap=False, **WITHOUT_KERNELS)).arguments
    flags = dict(f"--{text} ".split(" ", 1) for text in f" {' '.join(arguments)}".split(" --")[1:])
    for flag in filter(None, ["--bf16", dropped]):
        del flags[flag]
    words = " ".join(" ".join(flag) for flag in flags.items()).split()
    return {"config": config, "words": [*words, *FOR_A_CPU], "seq_len": SEQ_LEN}


@pytest.fixture(scope="module")
def distances():
    keys = [*((name, "") for name in CHANGES), *DROPPED]
    cases = json.dumps([case_of(*key) for key in keys])
    done = subprocess.run(
        [sys.executable, BED / "logits.py"], input=cases, env=environment(), text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(keys, json.loads(done.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("name", CHANGES)
def test_the_flags_build_a_model_with_the_logits_of_the_configs(distances, name):
    assert distances[name, ""] == pytest.approx(0, abs=SAME)


@pytest.mark.parametrize(("name", "flag"), DROPPED)
def test_without_one_of_them_the_logits_differ(distances, name, flag):
    assert distances[name, flag] > 3 * SAME


def test_every_family_that_gets_a_command_is_judged():
    by_their_keys = {"deepseek_v32", "kimi_k2", "mamba2", "nemotron_h"}  # See test_megatron_parser.py.
    by_their_keys |= {"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"}
    refused = {"gemma", "gemma2"}
    assert {name.split()[0] for name in CHANGES} | by_their_keys | refused == set(checked_families())
