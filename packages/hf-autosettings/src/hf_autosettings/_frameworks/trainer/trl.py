"""TRL's keys and defaults, as of release 1.21, and those of a user's own program on the Trainer."""

from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.engines import Engine
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.tuning import Tuning, engine_of, model_of

_FREE = "*_file *_only_loss packing_strategy padding_free lora_task_type bnb_4bit_quant_* tokenizer_* max_*_samples"
_NOT_SUPERVISED = ("beta", "dpo_beta", "max_prompt_length", "num_generations", "reward_funcs")
_LORA_SWITCHES = ("use_peft", "use_lora", "use_peft_lora", "lora_enable", "enable_lora")
_LENGTHS = ("max_length", "max_seq_length", "model_max_length", "block_size")

# The configs for Accelerate that it ships. Unless they say otherwise, they start eight processes in bf16.
_PRESETS: dict[str, dict[str, object]] = {
    **{f"zero{stage}": {"distributed_type": "DEEPSPEED", "zero_stage": stage} for stage in (1, 2, 3)},
    **{name: {"distributed_type": "FSDP"} for name in ("fsdp1", "fsdp2")},
    "multi_gpu": {},
    "single_gpu": {"num_processes": 1},
}


def _launched_engine(source: Source) -> Engine:
    """Its command hands the keys that it does not know to torchrun, or to Accelerate's launcher."""
    keys, name = source.keys, source.keys.word("accelerate_config")
    if name in _PRESETS:
        source.accelerate = {"num_processes": 8, "mixed_precision": "bf16"} | _PRESETS[name]
    elif name:
        source.accelerate = keys.under("accelerate_config")
    source.accelerate |= {key: keys.values[key] for key in ("num_processes", "num_machines") if keys.has(key)}
    source.ranks |= {key: keys.values[key] for key in ("nproc_per_node", "nnodes") if keys.has(key)}
    engine = engine_of(source)
    if name in _PRESETS:
        engine.preset = f"TRL's {name}"
    return engine


def read(source: Source, given: Given) -> Tuning:
    keys, is_trl = source.keys, source.stack == "trl"
    if key := next(filter(keys.has, _NOT_SUPERVISED), None):
        raise keys.error(
            f"its {key} shows that it trains on preferences or rewards, and only supervised training can be "
            f"costed. If it does not, use --set {key}=none."
        )
    model = model_of(keys, given, "model_name_or_path")
    usual_length = (
        1024 if is_trl and "max_length" not in keys.values else None
    )  # A null turns truncation off.
    seq_len = keys.size(*_LENGTHS, given=given.seq_len, default=usual_length, flag="--seq-len")
    engine = _launched_engine(source) if is_trl else engine_of(source)
    tuning = Tuning(source, given, model, seq_len, engine, free=_FREE)
    if (
        not (source.is_script or is_trl) and source.accelerate
    ):  # Accelerate's config says nothing of the batch.
        tuning.usual_micro_batch = None
    tuning.takes_every_device = is_trl and not source.is_script
    tuning.add_trainers_keys(checkpoints=is_trl)
    tuning.add_attention(keys.word("attn_implementation"))
    # A user's program has flags of its own for LoRA. These are the usual names.
    has_rank = not is_trl and keys.has("lora_r", "lora_rank")
    if keys.on(*_LORA_SWITCHES, default=has_rank) and not keys.on("full_finetune"):
        modules = keys.words("lora_target_modules", "target_modules") or ["q_proj", "v_proj"] * is_trl
        dropout = keys.number("lora_dropout", default=0.05 * is_trl, zero_ok=True)
        rank = keys.integer("lora_r", "lora_rank", default=16 if is_trl else None)
        tuning.add_lora(rank, modules, dropout, keys.words("lora_modules_to_save"))
    for bits in (8, 4):
        if keys.on(f"load_in_{bits}bit", f"use_{bits}bit_quantization"):
            tuning.add_bitsandbytes(bits, keys.on("use_bnb_nested_quant", "use_nested_quant"))
    usual = "bf16" if is_trl and not keys.has("bf16") else "fp32"
    tuning.layout["dtype"] = tuning.mixed_precision() or usual
    if loaded := keys.word("dtype", "torch_dtype", default="float32" * is_trl):
        tuning.options.append("fp32-weights" if loaded == "float32" else "autocast")
    tuning.options += ["offload-activations"] * keys.on("activation_offloading")
    is_packed = keys.on("packing")
    tuning.layout["lengths"] = "packed-documents" if is_packed else "varied" if is_trl else "fixed"
    return tuning
