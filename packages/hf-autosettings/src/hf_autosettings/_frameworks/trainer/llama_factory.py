"""LLaMA-Factory's keys and defaults, as of commit ff6d4d12."""

from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.engines import Engine, deepspeed_engine
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.tuning import LIGER, Spelling, Tuning, engine_of, model_of

_FREE = """
    max_samples plot_loss val_size tokenized_path train_on_prompt mask_history mix_strategy loraplus_* pissa_*
    adapter_name_or_path create_new_adapter use_reentrant_gc *_thinking image_* video_* freeze_multi_modal_projector
    model_class sample_backend max_new_tokens init_config.* dist_config.dcp_path peft_config.lora_alpha
    optim_config.*
"""
_OTHER_PROGRAMS = ("use_kt", "use_mca", "use_megatron_bridge", "use_unsloth", "use_hyper_parallel")


def read(source: Source, given: Given) -> Tuning:
    keys = source.keys
    seq_len = keys.size("cutoff_len", given=given.seq_len, default=2048, flag="--seq-len")
    model = model_of(keys, given, "model_name_or_path", "model")
    tuning = Tuning(source, given, model, seq_len, engine_of(source), takes_every_device=True, free=_FREE)
    tuning.add_attention(keys.word("flash_attn"))
    return _second_generation(tuning) if keys.has("model") else _first_generation(tuning)


def _first_generation(tuning: Tuning) -> Tuning:
    keys = tuning.keys
    if not keys.on("do_train", default=keys.has("stage")) or keys.has("export_dir"):
        raise keys.error("it trains nothing, as do_train is not set. Give a training config.")
    keys.only_costs("stage", "sft", "pt")
    keys.only_costs("finetuning_type", "lora", "full")
    for key in (*_OTHER_PROGRAMS, "mixture_of_depths", "freeze_language_model"):
        keys.only_costs(key, False)
    if keys.has("tensor_model_parallel_size"):
        raise keys.error(
            "it runs on Megatron through an adapter, which cannot be costed. Plan with --framework megatron."
        )
    tuning.spelling = Spelling(checkpointing="disable_gradient_checkpointing")
    tuning.add_trainers_keys(checkpoints=True)
    if not keys.on(
        "disable_gradient_checkpointing"
    ):  # It turns that on itself, whatever the Trainer is told.
        tuning.layout["recompute"] = "full"
    elif not keys.on("gradient_checkpointing"):
        tuning.layout["recompute"] = "none"
    if keys.on("enable_liger_kernel"):
        tuning.add_liger(LIGER)
    if keys.on("use_muon"):
        tuning.layout["optimizer"] = "muon"
    is_lora = keys.word("finetuning_type", default="lora") == "lora"
    if is_lora:
        dropout = keys.number("lora_dropout", default=0, zero_ok=True)
        rank = keys.integer("lora_rank", default=8)
        tuning.add_lora(rank, keys.words("lora_target"), dropout, keys.words("additional_target"))
    if keys.has("quantization_bit"):
        keys.only_costs("quantization_method", "bnb", "bitsandbytes")
        tuning.add_bitsandbytes(
            keys.integer("quantization_bit"), keys.on("double_quantization", default=True)
        )
    # It loads the weights in 16 bits, and upcasts those that it trains.
    precision, is_pure = tuning.mixed_precision(), keys.on("pure_bf16")
    if is_pure or (is_lora and not precision):
        tuning.options += ["pure-bf16"] * tuning.engine.is_fsdp + ["fp32-adapters"] * is_lora
    else:
        tuning.options.append("autocast" if is_lora else "fp32-weights")
    tuning.layout["dtype"] = precision or ("bf16" if is_pure or is_lora else "fp32")
    is_packed = keys.on("packing", default=keys.word("stage") == "pt")
    tuning.layout["lengths"] = (
        "packed-documents" if keys.on("neat_packing") else "packed" if is_packed else "varied"
    )
    tuning.options += ["frozen-vision"] * keys.on("freeze_vision_tower", default=True)
    if keys.has("ray_num_workers"):
        tuning.source.ranks = {"world_size": keys.integer("ray_num_workers")}
    return tuning


def _second_generation(tuning: Tuning) -> Tuning:
    """Its `v1`, which has a loop of its own."""
    keys = tuning.keys
    if "dpo" in keys.word("train_dataset") or keys.has("pref_loss", "pref_beta"):
        raise keys.error("it trains on preferences, and only supervised training can be costed.")
    keys.only_costs("peft_config.name", "lora")
    keys.only_costs("dist_config.name", "fsdp2", "deepspeed")
    keys.only_costs("cp_mode", "ulysses")
    keys.only_costs("optim_config.name", "adamw", "muon")
    if keys.has("dist_config.config_file"):
        tuning.engine = deepspeed_engine(keys.under("dist_config.config_file"), keys.source)
    elif keys.has("dist_config.name"):
        tuning.engine = Engine(layout={"zero": 3}, preset="fsdp2")
    tuning.spelling = Spelling("micro_batch_size", "", "enable_activation_checkpointing", "")
    tuning.usual_micro_batch = 1
    tuning.global_batch = keys.integer("global_batch_size") if keys.has("global_batch_size") else None
    is_narrow = keys.on("bf16", default=True)
    tuning.layout |= {
        "dtype": "bf16" if is_narrow else "fp32",
        "recompute": "full" if keys.on("enable_activation_checkpointing", default=True) else "none",
        "optimizer": keys.word("optim_config.name", default="adamw"),
        "cp": keys.integer("cp_size", default=1),
        "lengths": "varied",
        "sync_each_batch": True,
    }
    if keys.word("kernel_config.name") == "liger_kernel":
        tuning.add_liger(LIGER | {"fused_linear_cross_entropy": False})  # Its loss takes the logits.
    if keys.has("peft_config.name"):
        dropout = keys.number("peft_config.lora_dropout", default=0.05, zero_ok=True)
        modules, also = keys.words("peft_config.target_modules"), keys.words("peft_config.modules_to_save")
        tuning.add_lora(keys.integer("peft_config.r", default=8), modules, dropout, also)
    if keys.has("quant_config.name"):
        tuning.add_bitsandbytes(keys.integer("quant_config.quantization_bit", default=4), is_nested=True)
    return tuning
