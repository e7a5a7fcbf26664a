"""Writes a layout as the Trainer's flags, and as the configs that a user's program hands to PEFT and to the model."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.eager_family import eager_family
from hf_autosettings._search.job import Job
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import Layout

PEFT_FILE = "lora_config.json"
SYNC_EACH_BATCH = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
REASONS: dict[str, str | None] = {
    "attention": "your script chooses it, with attn_implementation",
    "optimizer": "your script must build that optimiser",
    "quantization": None,
    "fused_loss": "your script must bring that loss",
    "fused_loss none": None,
    "options": "your script must do that",
    "options autocast": "your script must load the model in 16 bits",
}
_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "sgd": "sgd",
    "adamw-paged": "paged_adamw_32bit",
    "adamw-8bit": "adamw_8bit",
    "adamw-8bit-paged": "paged_adamw_8bit",
}


def is_on_trainer(setup: Setup) -> bool:
    return bool(setup.framework and load_framework(setup.framework).usual_stack)


def accumulation(job: Job, layout: Layout) -> int:
    return job.global_batch // (layout.dp * layout.micro_batch)


def trainer_flags(job: Job, layout: Layout) -> Flags:
    _refuse_what_no_flag_states(job, layout)
    options = words_in(layout.options)
    return {
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": accumulation(job, layout),
        layout.dtype: layout.dtype != "fp32" and "pure-bf16" not in options,
        "gradient_checkpointing": layout.recompute == "full",
        "optim": _OPTIMIZERS.get(layout.optimizer),
        "torch_compile": layout.compile,
        "use_liger_kernel": any(_liger_kernels(layout).values()),
        "accelerator_config": layout.sync_each_batch and json.dumps(SYNC_EACH_BATCH),
    }


def _liger_kernels(layout: Layout) -> dict[str, bool]:
    options = words_in(layout.options)
    return {
        "rms_norm": layout.fused_norm and layout.stack is not None,
        "rope": "fused-rope" in options,
        "swiglu": "fused-glu" in options,
        "fused_linear_cross_entropy": layout.fused_loss == "linear-ce",
        "cross_entropy": layout.fused_loss == "ce",
    }


def _refuse_what_no_flag_states(job: Job, layout: Layout) -> None:
    unstated = {"cp": layout.cp > 1, "pp": layout.pp > 1, "fp8": layout.dtype == "fp8"}
    if missing := [name for name, is_used in unstated.items() if is_used]:
        raise InputError(
            f"no flag of the Trainer's states {missing[0]}. Leave out --emit, and edit your own script."
        )
    if (
        job.model.experts
        and layout.quantization.startswith(("nf4", "int8"))
        and "16-bit-experts" not in words_in(layout.options)
    ):
        raise InputError(
            "transformers does not quantise experts with bitsandbytes, so the command would need more memory than "
            "planned. Add --options 16-bit-experts."
        )


def peft_config(job: Job, layout: Layout) -> dict[str, Any] | None:
    """The arguments of peft's `LoraConfig`."""
    if not layout.lora_rank:
        return None
    options = words_in(layout.options)
    config = {"task_type": "CAUSAL_LM", "r": layout.lora_rank, "target_modules": _modules(job, layout)}
    if "lora-dropout" in options:
        config["lora_dropout"] = 0.05
    if "train-embeddings" in options:
        config["modules_to_save"] = ["embed_tokens", "lm_head"]
    return config


def _modules(job: Job, layout: Layout) -> str | list[str]:
    if not layout.lora_targets:
        return "all-linear"
    family = eager_family(job.model)
    if family.joins_qkv or family.joins_gate_up or not job.model.mlp.gated:
        raise InputError(
            f"the modules of {job.model.name} are not named as Llama's. Leave out --lora-targets or --emit."
        )
    return ["lm_head" if part == "head" else f"{part}_proj" for part in words_in(layout.lora_targets)]


def written_files(configs: Mapping[str, dict[str, Any] | None]) -> str:
    return "".join(
        f"cat > {name} <<'EOF'\n{json.dumps(content, indent=2)}\nEOF\n"
        for name, content in configs.items()
        if content
    )


def script_notes(layout: Layout) -> Iterator[str]:
    if not layout.stack:
        yield Caution(
            "This layout names no stack, so it may be costed with leaner layers than transformers has."
        )
    if layout.lora_rank:
        yield Caution(
            "Your script must add the adapters, or it trains every weight: "
            f"model = peft.get_peft_model(model, peft.LoraConfig(**json.load(open({PEFT_FILE!r}))))"
        )
    if layout.quantization.startswith("gptq"):
        yield Caution(
            f"Your script must load a checkpoint that GPTQ has quantised to {layout.quantization[-1]} bits."
        )
    elif layout.quantization != "none":
        dtype = "torch.float16" if layout.dtype == "fp16" else "torch.bfloat16"
        four_bits = (
            f"load_in_4bit=True, bnb_4bit_quant_type='nf4', bnb_4bit_use_double_quant={layout.quantization == 'nf4-dq'}, "
            f"bnb_4bit_compute_dtype={dtype}, bnb_4bit_quant_storage={dtype}"
        )
        arguments = "load_in_8bit=True" if layout.quantization == "int8" else four_bits
        yield Caution(
            f"Your script must load the model with quantization_config=BitsAndBytesConfig({arguments})."
        )
    if any((kernels := _liger_kernels(layout)).values()):
        yield (
            "--use_liger_kernel needs liger-kernel, and turns on all of its usual kernels. For only those that were "
            f"costed, your script must set liger_kernel_config={kernels}."
        )
