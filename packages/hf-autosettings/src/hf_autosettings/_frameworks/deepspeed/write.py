"""Writes a layout as a DeepSpeed config, and the flags of the transformers Trainer."""

from collections.abc import Iterator
from typing import Any

from hf_autosettings._frameworks.words import Flags
from hf_autosettings._input.notes import Caution
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

CONFIG_FILE, PEFT_FILE = "ds_config.json", "lora_config.json"
_TRAINER_OPTIMIZERS = {"adamw": "adamw_torch", "sgd": "sgd"}


def config(job: Job, layout: Layout) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": layout.zero, "overlap_comm": layout.dp_overlap}
    settings = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": _accumulation(job, layout),
        layout.dtype: {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32" if layout.grad_dtype == "fp32" else layout.dtype},
        "zero_optimization": zero,
    }
    if layout.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        if layout.optimizer in ("adam", "adamw"):  # Named here, it becomes DeepSpeed's fast one for the CPU.
            filled_in = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
            settings["optimizer"] = {"type": "AdamW", "params": filled_in}
        else:
            settings["zero_force_ds_cpu_optimizer"] = False
    return settings


def peft(layout: Layout) -> dict[str, Any] | None:
    """The arguments of peft's `LoraConfig`. As the cost model has it, each matmul of a layer gets an adapter."""
    if not layout.lora_rank:
        return None
    return {"task_type": "CAUSAL_LM", "r": layout.lora_rank, "target_modules": "all-linear"}


def _accumulation(job: Job, layout: Layout) -> int:
    return job.global_batch // (layout.dp * layout.micro_batch)


def trainer_flags(job: Job, layout: Layout) -> Flags:
    """The Trainer refuses a config whose batch or dtype differs from its own."""
    return {
        "deepspeed": CONFIG_FILE,
        "per_device_train_batch_size": layout.micro_batch,
        "gradient_accumulation_steps": _accumulation(job, layout),
        layout.dtype: True,
        "gradient_checkpointing": layout.recompute == "full",
        "optim": _TRAINER_OPTIMIZERS.get(layout.optimizer),
    }


def notes(layout: Layout) -> Iterator[str]:
    if layout.lora_rank:
        yield Caution(
            "Your script must add the adapters, or it trains every weight: "
            f"model = peft.get_peft_model(model, peft.LoraConfig(**json.load(open({PEFT_FILE!r}))))"
        )
    if layout.offload_optimizer and layout.optimizer not in ("adam", "adamw"):
        yield f"Your script must build the optimiser {layout.optimizer}, which then runs on the CPU without DeepSpeed's kernel."
