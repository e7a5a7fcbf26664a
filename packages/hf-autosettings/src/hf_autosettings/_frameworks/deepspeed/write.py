"""Writes a layout as a DeepSpeed config."""

from collections.abc import Iterator
from typing import Any

from hf_autosettings._frameworks.trainer.flags import accumulation
from hf_autosettings._frameworks.words import words_in
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

CONFIG_FILE = "ds_config.json"


def config(job: Job, layout: Layout) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": layout.zero, "overlap_comm": layout.dp_overlap}
    settings = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": layout.micro_batch,
        "gradient_accumulation_steps": accumulation(job, layout),
        **({} if layout.dtype == "fp32" else {layout.dtype: {"enabled": True}}),
        "data_types": {"grad_accum_dtype": "fp32" if layout.grad_dtype == "fp32" else layout.dtype},
        "zero_optimization": zero,
    }
    if weights_leave := "offload-params" in words_in(layout.options):
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    if layout.offload_optimizer or weights_leave:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
        if layout.optimizer in ("adam", "adamw"):  # Named here, it becomes DeepSpeed's fast one for the CPU.
            filled_in = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
            settings["optimizer"] = {"type": "AdamW", "params": filled_in}
        else:
            settings["zero_force_ds_cpu_optimizer"] = False
    return settings


def notes(layout: Layout) -> Iterator[str]:
    if layout.offload_optimizer and layout.optimizer not in ("adam", "adamw"):
        yield f"Your script must build the optimiser {layout.optimizer}, which then runs on the CPU without DeepSpeed's kernel."
