"""Reads a DeepSpeed JSON. It holds no model, sequence length or device count, so the user gives those."""

from hf_autosettings._frameworks.launch import as_value
from hf_autosettings._frameworks.settings import Settings, flattened
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._input.files import PathLike, read_object
from hf_autosettings._spec.layout import Layout

_BATCH = _TOTAL, _MICRO, _STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_FREE = """
    optimizer.params.* scheduler.* gradient_clipping steps_per_print dump_state prescale_gradients
    gradient_predivide_factor fp16.*scale* fp16.*hysteresis tensorboard.* wandb.* comet.* csv_monitor.* checkpoint.*
    flops_profiler.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer *.pin_memory *_on_model_save
"""
_USUAL = {
    f"zero_optimization.{key}": value
    for key, value in {
        "contiguous_gradients": True,
        "reduce_scatter": True,
        "allgather_partitions": True,
        "offload_param.device": "none",
        "reduce_bucket_size": 5e8,
        "allgather_bucket_size": 5e8,
        "sub_group_size": 1e9,
        "stage3_max_live_parameters": 1e9,
        "stage3_max_reuse_distance": 1e9,
    }.items()
}
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adam", "FusedAdam": "adam", "SGD": "sgd", "Muon": "muon"}


def read_deepspeed(path: PathLike, given: Given) -> Setup:
    changes, devices, model, seq_len = given
    values = dict(flattened(read_object(path, "DeepSpeed config")))
    keys = Settings(values, path)
    if not any(key.startswith((*_BATCH, "zero_optimization")) for key in keys.values):
        raise keys.error("it is no DeepSpeed config. If it is a model's, give it as --model.")
    # Any two of the batch's sizes give the third.
    values = {key: value for key, value in values.items() if key not in _BATCH or value != "auto"}
    keys = Settings(values | {name: as_value(value) for name, value in changes.items()}, path)
    if not devices and all(map(keys.has, _BATCH)):
        devices = max(keys.integer(_TOTAL) // (keys.integer(_MICRO) * keys.integer(_STEPS)), 1)
    if not (model and seq_len and devices):
        needed = {"--model": model, "--seq-len": seq_len, "--devices": devices}
        missing = ", ".join(flag for flag, value in needed.items() if not value)
        raise keys.error(f"a DeepSpeed config does not describe the whole job. Give {missing}.")
    total, micro = _batch(keys, devices)
    zero, notes = keys.integer("zero_optimization.stage", default=0, least=0, most=3), []
    bf16 = keys.flag("bf16.enabled", "bfloat16.enabled", default=False)
    dtype = "bf16" if bf16 or not keys.flag("fp16.enabled", default=False) else "fp16"
    if dtype == "bf16" and not bf16:
        notes.append("Neither bf16 nor fp16 is enabled, which means fp32. The figures are for bf16.")
    if not keys.has("gradient_checkpointing"):
        notes.append(
            "The config does not show recompute, so none is costed. For it, use --set gradient_checkpointing=true."
        )
    dtypes = {name: name for name in ("bf16", "fp16", "fp32")}
    layout = Layout(
        dp=devices,
        zero=zero,
        micro_batch=micro,
        recompute="full" if keys.flag("gradient_checkpointing", default=False) else "none",
        dtype=dtype,
        grad_dtype=keys.choice("data_types.grad_accum_dtype", dtypes, dtype),
        dp_overlap=keys.flag("zero_optimization.overlap_comm", default=zero == 3),
        offload_optimizer=keys.choice(
            "zero_optimization.offload_optimizer.device", {"none": False, "cpu": True}, "none"
        ),
        optimizer=keys.choice("optimizer.type", _OPTIMIZERS, "Adam"),
    )
    keys.accept("fp16.enabled")
    return Setup(
        model, total, seq_len, devices, None, "deepspeed", layout, (*notes, *keys.left_out(_FREE, _USUAL))
    )


def _batch(keys: Settings, devices: int) -> tuple[int, int]:
    """The global batch and the micro-batch."""
    if keys.has(_TOTAL) and keys.has(_STEPS) and not keys.has(_MICRO):
        micro = max(keys.integer(_TOTAL) // (keys.integer(_STEPS) * devices), 1)
    else:
        micro = keys.integer(_MICRO)
    keys.accept(_STEPS)
    return keys.integer(_TOTAL) if keys.has(_TOTAL) else micro * keys.integer(_STEPS) * devices, micro
