"""axolotl's keys and defaults, as of release 0.19."""

from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.engines import shards_of
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.tuning import Spelling, Tuning, engine_of, model_of

_FREE = """
    model_type tokenizer_* special_tokens.* tokens val_set_size *_per_epoch strict train_on_inputs plugins is_*_model
    loss_watchdog_* lora_fan_in_fan_out liger_layer_norm debug auto_resume_* base_model_config mlflow_* peft_use_rslora
    eot_tokens processor_type cosine_* eta_min
"""
_LIGER = {
    "rms_norm": "liger_rms_norm",
    "rope": "liger_rope",
    "swiglu": "liger_glu_activation",
    "fused_linear_cross_entropy": "liger_fused_linear_cross_entropy",
    "cross_entropy": "liger_cross_entropy",
}
_SPLITS = (
    "tensor_parallel_size",
    "context_parallel_size",
    "sequence_parallel_degree",
    "expert_parallel_size",
)


def read(source: Source, given: Given) -> Tuning:
    keys = source.keys
    for key in ("rl", "reward_model", "process_reward_model"):
        keys.only_costs(key, False)
    for key in _SPLITS:
        keys.only_costs(key, 1)
    keys.only_costs("adapter", "lora", "qlora")
    seq_len = keys.size("sequence_len", given=given.seq_len, default=512, flag="--seq-len")
    tuning = Tuning(
        source, given, model_of(keys, given, "base_model"), seq_len, engine_of(source), free=_FREE
    )
    if tuning.engine.is_fsdp and tuning.engine.layout:
        tuning.engine.shards = shards_of(keys, "") or tuning.engine.shards
    tuning.spelling = Spelling("micro_batch_size", sync="")
    tuning.usual_micro_batch, tuning.takes_every_device = 1, True
    offloads = keys.word("activation_offloading") in ("legacy", "disk") or keys.on("activation_offloading")
    if offloads or keys.word("gradient_checkpointing") in ("offload", "offload_disk", "unsloth"):
        tuning.options.append("offload-activations")
        keys.values["gradient_checkpointing"] = True
    tuning.add_trainers_keys(checkpoints=False, optimizer_key="optimizer")
    older = "flash" if keys.on("flash_attention") else "eager" if keys.on("eager_attention") else ""
    keys.accept("sdp_attention")
    tuning.add_attention(attention := keys.word("attn_implementation", default=older))
    tuning.add_liger({kernel: keys.on(key) for kernel, key in _LIGER.items()})
    if keys.on("cut_cross_entropy", default="cutcrossentropy" in keys.word("plugins")):
        tuning.layout["fused_loss"] = "linear-ce"
    elif keys.on("chunked_cross_entropy"):
        tuning.layout["fused_loss"] = "chunked"
    if keys.has("adapter"):
        _add_adapters(tuning, keeps_upcast="flash" not in attention and not tuning.engine.layout)
    bf16 = keys.word("bf16", default="auto") == "auto" or keys.on("bf16")
    tuning.layout["dtype"] = "fp16" if keys.on("fp16") else "bf16" if bf16 else "fp32"
    tuning.options.append("autocast")
    is_packed = keys.on("sample_packing")
    is_padded = keys.on("pad_to_sequence_len", default=is_packed)
    tuning.layout["lengths"] = "packed-documents" if is_packed else "fixed" if is_padded else "varied"
    return tuning


def _add_adapters(tuning: Tuning, keeps_upcast: bool) -> None:
    keys = tuning.keys
    modules = keys.words("lora_target_modules") + ["all"] * keys.on("lora_target_linear")
    dropout = keys.number("lora_dropout", default=0, zero_ok=True)
    tuning.add_lora(keys.integer("lora_r"), modules, dropout, keys.words("lora_modules_to_save"))
    kernels = [keys.on(f"lora_{part}_kernel") for part in ("mlp", "qkv", "o")]
    tuning.options += ["fused-lora"] * all(kernels)
    if bits := 4 * keys.on("load_in_4bit") or 8 * keys.on("load_in_8bit"):
        tuning.add_bitsandbytes(bits, is_nested=True)
        tuning.options += ["kbit-prepare"] * keeps_upcast
        if keys.on("quantize_moe_experts") and tuning.model.experts:
            tuning.options.remove("16-bit-experts")
