"""Reads a DeepSpeed JSON. It holds no model, sequence length or device count, so the user gives those."""

from functools import partial

from hf_autosettings._frameworks.launch import as_value
from hf_autosettings._frameworks.settings import Settings, flattened
from hf_autosettings._frameworks.setup import Editing, Given, Setup
from hf_autosettings._frameworks.trainer.edits import pinned_edits
from hf_autosettings._frameworks.trainer.engines import BATCH, MICRO, STEPS, TOTAL, deepspeed_engine
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike, read_object
from hf_autosettings._spec.layout import Layout


def read_deepspeed(path: PathLike, given: Given) -> Setup:
    values = dict(flattened(read_object(path, "DeepSpeed config")))
    if not any(key.lower().startswith((*BATCH, "zero_optimization")) for key in values):
        raise InputError(f"{path}: it is no DeepSpeed config. If it is a model's, give it as --model.")
    keys = Settings(values | {name: as_value(value) for name, value in given.values.items()}, path)
    checkpoints, notes = keys.flag("gradient_checkpointing", default=False), []
    if not keys.has("gradient_checkpointing"):
        notes.append(
            "The config does not show recompute, so none is costed. For it, use --set gradient_checkpointing=true."
        )
    engine = deepspeed_engine(keys.unread(), path)
    stated, devices = engine.batch, given.devices
    if not devices and len(stated) == len(BATCH):
        devices = max(stated[TOTAL] // (stated[MICRO] * stated[STEPS]), 1)
    if not (given.model and given.seq_len and devices):
        needed = {"--model": given.model, "--seq-len": given.seq_len, "--devices": devices}
        missing = ", ".join(flag for flag, value in needed.items() if not value)
        raise keys.error(f"a DeepSpeed config does not describe the whole job. Give {missing}.")
    # Any two of the batch's sizes give the third.
    total = stated.get(TOTAL) or given.global_batch
    implied = max(total // (stated[STEPS] * devices), 1) if total and STEPS in stated else None
    micro = stated.get(MICRO) or implied or given.micro_batch
    if not micro or not (total or STEPS in stated):
        key, flag = (STEPS, "--global-batch") if micro else (MICRO, "--micro-batch")
        raise keys.error(f"it does not give {key}. Give {flag}, or --set {key}=VALUE.")
    if not engine.dtype and "auto" not in (values.get("bf16.enabled"), values.get("fp16.enabled")):
        notes.append("Neither bf16 nor fp16 is enabled, which means fp32. The figures are for bf16.")
    layout = Layout(
        **{"grad_dtype": engine.dtype or "bf16", **engine.layout},
        dp=devices,
        micro_batch=micro,
        recompute="full" if checkpoints else "none",
        dtype=engine.dtype or "bf16",
        stack="hf-trainer",
        fused_norm=False,
        options=" ".join(engine.options),
    )
    if MICRO in stated and STEPS in stated and TOTAL not in stated:
        total = None
    total = total or micro * stated[STEPS] * devices
    editing = Editing(
        {"offload_optimizer": sorted({False, layout.offload_optimizer})}, partial(_edits, stated)
    )
    return Setup(
        given.model,
        total,
        given.seq_len,
        devices,
        None,
        "deepspeed",
        layout,
        (*notes, *engine.notes),
        editing=editing,
    )


def _edits(stated: dict[str, int], old: Layout, new: Layout, global_batch: int) -> list[str]:
    def keys_of(layout: Layout) -> dict[str, object]:
        return {
            "zero_optimization.stage": layout.zero,
            "zero_optimization.overlap_comm": str(layout.dp_overlap).lower(),
            "zero_optimization.offload_optimizer.device": "cpu" if layout.offload_optimizer else "none",
            MICRO if MICRO in stated else "the Trainer's per_device_train_batch_size": layout.micro_batch,
            STEPS if STEPS in stated else f"the Trainer's {STEPS}": global_batch
            // (layout.dp * layout.micro_batch),
            "the Trainer's gradient_checkpointing": str(layout.recompute == "full").lower(),
        }

    before = keys_of(old) | stated
    after = keys_of(new) | ({TOTAL: global_batch} if TOTAL in stated else {})
    changes = [
        f"change {key} from {before[key]} to {value}" for key, value in after.items() if value != before[key]
    ]
    return [*changes, *pinned_edits(old, new, ("offload_optimizer",))]
