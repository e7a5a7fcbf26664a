"""The planner's bytes beside those that transformers, PEFT and torch really hold, on a CPU."""

import pytest

from hf_autosettings import Job, explain

torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))

SEQUENCES, SEQ_LEN, RANK = 2, 48, 8
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 500,
    "pad_token_id": 0,
    "use_cache": False,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    **{name: {} for name in ("llama", "qwen2", "phi", "phi3", "olmo2", "granite", "starcoder2")},
    **{name: {"head_dim": 48} for name in ("qwen3", "gemma", "gemma2", "gemma3_text", "glm4")},
    "mistral": {"sliding_window": 16},
    "gpt_neox": {"num_key_value_heads": 4},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": {**EXPERTS, "num_experts": 8, "shared_expert_intermediate_size": 192},
    "qwen3_moe": {**EXPERTS, "num_experts": 8, "head_dim": 32},
    "deepseek_v3": {
        **EXPERTS,
        "n_routed_experts": 8,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 32,
        "v_head_dim": 48,
    },
}


def size_of(tensors):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values()
    )


def measured(config, *, lora, checkpointing, attention, options):
    torch.manual_seed(0)
    dtype = torch.float32 if "fp32-weights" in options else torch.bfloat16
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora:
        is_narrow = "pure-bf16" in options and "fp32-adapters" not in options
        adapters = peft.LoraConfig(r=RANK, target_modules=lora)
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=not is_narrow)
    weights, saved = {each.untyped_storage().data_ptr() for each in model.parameters()}, []
    ids = torch.randint(1, config.vocab_size, (SEQUENCES, SEQ_LEN))
    with (
        torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor) or tensor, lambda each: each
        ),
        torch.autocast("cpu", torch.bfloat16, enabled="pure-bf16" not in options),
    ):
        loss = model.train()(input_ids=ids, labels=ids).loss
    activations = size_of(each for each in saved if each.untyped_storage().data_ptr() not in weights)
    loss.backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained)
    optimizer.step()
    return {
        "weights": size_of(model.parameters()),
        "gradients": size_of(each.grad for each in trained),
        "optimizer": size_of(each for state in optimizer.state.values() for each in state.values()),
        "activations": activations,
    }


def compare(family, *, lora=None, targets=None, checkpointing=False, attention="sdpa", options="pure-bf16"):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    attention = "eager" if family == "gemma2" else attention  # It has no SDPA.
    real = measured(config, lora=lora, checkpointing=checkpointing, attention=attention, options=options)
    job = Job(
        config.to_dict(), device="a100", devices=1, global_batch=SEQUENCES, seq_len=SEQ_LEN, framework="fsdp"
    )
    [stage] = explain(
        job,
        micro_batch=SEQUENCES,
        recompute="full" if checkpointing else "none",
        attention="flash" if attention == "sdpa" else "unfused",
        lora_rank=RANK if lora else None,
        lora_targets=targets,
        options=options,
    ).stages
    planned = {kind: stage.memory_gib[kind] * 2**30 for kind in real}
    planned["activations"] += stage.memory_gib["logits"] * 2**30
    assert planned == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [None, "all-linear"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_memory_is_within_three_percent(family, lora, checkpointing):
    compare(family, lora=lora, checkpointing=checkpointing)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("lora", [None, "all-linear"])
@pytest.mark.parametrize("options", ["autocast", "fp32-weights", "pure-bf16 fp32-adapters"])
def test_so_it_is_in_each_precision(options, lora, checkpointing):
    compare("llama", lora=lora, checkpointing=checkpointing, options=options)


@pytest.mark.parametrize("targets", ["q v", "q k v o", "q gate up", "q down"])
def test_so_it_is_for_some_targets(targets):
    compare("qwen3", lora=[f"{name}_proj" for name in targets.split()], targets=targets)


@pytest.mark.parametrize("lora", [None, "all-linear"])
def test_so_it_is_with_unfused_attention(lora):
    compare("llama", lora=lora, attention="eager")
