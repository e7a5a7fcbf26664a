"""ms-swift's keys and defaults, as of commit 3602360a."""

import re
from dataclasses import replace

from hf_autosettings._frameworks.setup import Given
from hf_autosettings._frameworks.trainer.engines import (
    Engine,
    deepspeed_engine,
    deepspeed_preset,
    fsdp_engine,
)
from hf_autosettings._frameworks.trainer.keys import Keys
from hf_autosettings._frameworks.trainer.source import Source
from hf_autosettings._frameworks.trainer.tuning import Tuning, engine_of, model_of
from hf_autosettings._model.model import Model

FREE = """
    model_author model_name model_type use_hf loss_scale *_thinking* response_prefix lazy_tokenize truncation_strategy
    shuffle_* load_args load_data_args adapters merge_lora max_pixels model_kwargs freeze_aligner init_weights lora_ga_*
    rope_scaling max_model_len num_labels problem_type router_aux_loss_coef experts_impl new_special_tokens
    bnb_4bit_compute_dtype bnb_4bit_quant_type use_logits_to_keep vit_gradient_checkpointing predict_with_generate
    bnb_4bit_quant_storage check_model add_version external_plugins custom_register_path
"""
_DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp16",
}  # The last has fp32 weights under autocast.


def is_lora(keys: Keys, default: str) -> bool:
    """Refuses what is not supervised training of a language model, or of a classifier."""
    keys.only_costs("task_type", "causal_lm", "seq_cls")
    keys.only_costs("freeze_llm", False)
    key = next(filter(keys.has, ("sft_type", "train_type")), "tuner_type")  # Its names in releases 2 and 3.
    keys.only_costs(key, "lora", "full")
    return keys.word(key, default=default) == "lora"


def length_of(keys: Keys, given: Given, model: Model) -> int:
    """Without a limit, a sequence may be as long as the model takes."""
    longest = keys.values.get("max_model_len") or model.keys.get("max_position_embeddings")
    names = ("packing_length",) * keys.on("packing") + ("max_length", "seq_length")
    return keys.size(*names, given=given.seq_len, default=longest, flag="--seq-len")


def lengths_of(keys: Keys) -> str:
    keys.accept("padding_free")  # It saves a mask at most.
    return "packed-documents" if keys.on("packing") else "varied"


def read(source: Source, given: Given) -> Tuning:
    keys = source.keys
    if not (source.is_script or keys.has("dataset", "cached_dataset")):
        raise keys.error("it trains nothing, as it has no dataset. Give a training config.")
    if keys.has("rlhf_type"):
        raise keys.error("it trains on preferences or rewards, and only supervised training can be costed.")
    keys.only_costs("tuner_backend", "peft")
    keys.only_costs("use_ray", False)
    has_adapters, model = is_lora(keys, default="lora"), model_of(keys, given, "model")
    tuning = Tuning(source, given, model, length_of(keys, given, model), _engine(source), free=FREE)
    tuning.usual_micro_batch, tuning.usual_batch = 1, 16
    tuning.add_trainers_keys(checkpoints=True)
    tuning.add_attention(keys.word("attn_impl"))
    if has_adapters:
        dropout = keys.number("lora_dropout", default=0.05, zero_ok=True)
        rank = keys.integer("lora_rank", default=8)
        tuning.add_lora(rank, keys.words("target_modules"), dropout, keys.words("modules_to_save"))
    if keys.has("quant_bits") and keys.word("quant_method") not in ("gptq", "awq"):  # Those come quantised.
        keys.only_costs("quant_method", "bnb")
        tuning.add_bitsandbytes(
            keys.integer("quant_bits"), keys.on("bnb_4bit_use_double_quant", default=True)
        )
    if keys.word("task_type") == "seq_cls":  # A classifier has no logits over the vocabulary.
        tuning.layout["fused_loss"] = "linear-ce"
    loaded = keys.choice("torch_dtype", {name: name for name in _DTYPES}, "bfloat16")
    is_wide = loaded == "float32" or (loaded == "float16" and not has_adapters)
    tuning.options += ["fp32-weights" if is_wide else "autocast"]
    tuning.options += ["frozen-vision"] * keys.on("freeze_vit", default=True)
    tuning.layout |= {
        "dtype": tuning.mixed_precision() or _DTYPES[loaded],
        "lengths": lengths_of(keys),
        "cp": keys.integer("sequence_parallel_size", default=1),
    }
    if not tuning.engine.is_fsdp and not tuning.engine.layout["zero"]:
        tuning.layout["stack"] = "hf-trainer"  # Under its own name, stage 0 stands for no DeepSpeed.
    if source.is_script:
        _spread_layers(tuning)
    return tuning


def _engine(source: Source) -> Engine:
    keys = source.keys
    if found := re.fullmatch(r"zero([0-3])(_offload)?", keys.word("deepspeed")):
        stage, offloads = int(found[1]), bool(found[2])
        config = deepspeed_preset(stage, offloads, offloads) | {"zero_optimization.overlap_comm": False}
        return replace(deepspeed_engine(config, keys.source), preset=found[0])
    named = keys.word("fsdp")
    if named == "fsdp2":
        return Engine(layout={"zero": 3, "recompute": "full"}, preset=named)
    if named.endswith(".json"):
        file = Keys(keys.under("fsdp"), keys.source)
        return fsdp_engine(file.words("fsdp"), file.under("fsdp_config"), keys.source)
    return engine_of(source)


def _spread_layers(tuning: Tuning) -> None:
    """Unless it is told to, it starts one process. Each spreads its layers over its share of the visible devices."""
    source = tuning.source
    world, per_node = source.processes(tuning.given)
    if not world and (tuning.engine.layout or source.accelerate):
        return
    if not world:
        source.ranks, per_node = {"world_size": 1}, 1
    stages = (source.visible or (not world and tuning.given.devices) or 1) // (per_node or 1)
    if stages > 1 and per_node and not tuning.engine.layout:
        tuning.layout["pp"] = stages
        tuning.options.append("device-map")
