"""Reads who shards the model: DeepSpeed or FSDP, from their own configs or from Accelerate's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hf_autosettings._frameworks.settings import Settings
from hf_autosettings._frameworks.trainer.keys import Keys

BATCH = TOTAL, MICRO, STEPS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_DEEPSPEED_FREE = """
    optimizer.params.* scheduler.* gradient_clipping steps_per_print dump_state prescale_gradients
    gradient_predivide_factor fp16.*scale* fp16.*hysteresis tensorboard.* wandb.* comet.* csv_monitor.* checkpoint.*
    flops_profiler.* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer *.pin_memory *_on_model_save
    *.contiguous_gradients *.reduce_scatter *.allgather_partitions *.round_robin_gradients
"""
# The plan has room for buffers of these sizes, which are DeepSpeed's defaults.
_DEEPSPEED_BUFFERS = {
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": 5e8,
    "sub_group_size": 1e9,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_param_persistence_threshold": 1e5,
}
_OPTIMIZERS = {"Adam": "adam", "AdamW": "adam", "FusedAdam": "adam", "SGD": "sgd", "Muon": "muon"}
_FSDP_FREE = """
    *version auto_wrap_policy transformer_layer_cls_to_wrap *_prefetch cpu_ram_efficient_loading *state_dict_type
    sync_module_states use_orig_params limit_all_gathers transformer_cls_names_to_wrap _*
"""
_STRATEGIES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}
_ACCELERATE_FREE = """
    compute_environment debug downcast_bf16 machine_rank main_* rdzv_* same_network tpu_* use_cpu gpu_ids
    enable_cpu_affinity num_processes num_machines multi_gpu deepspeed_config.*clipping deepspeed_config.zero3_*
    deepspeed_config.deepspeed_multinode_launcher deepspeed_config.deepspeed_hostfile
"""


@dataclass
class Engine:
    """As it stands, it is DDP."""

    is_fsdp: bool = True
    layout: dict[str, Any] = field(default_factory=dict)  # The dimensions that it decides.
    options: list[str] = field(default_factory=list)
    is_hybrid: bool = False  # It shards only within a node.
    shards: int | None = None  # Or within groups of this many devices.
    preset: str = ""  # The name that stands for its config, which then cannot be edited.
    stage_key: str = "in DeepSpeed's config, set zero_optimization.stage"  # How an edit names its stage.
    dtype: str | None = None
    batch: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def deepspeed_engine(values: Mapping[str, Any], source: object) -> Engine:
    """A value of "auto" is the Trainer's to fill in."""
    keys = Settings({key: value for key, value in values.items() if value != "auto"}, source)
    if values.get(stage := "zero_optimization.stage") == "auto":
        raise keys.error(
            f'{stage} is "auto", which the program fills in. State it there, or with --set {stage}=VALUE.'
        )
    zero = keys.integer(stage, default=0, least=0, most=3)
    weights, state = (
        keys.choice(f"zero_optimization.offload_{part}.device", {"none": False, "cpu": True}, "none")
        for part in ("param", "optimizer")
    )
    engine = Engine(is_fsdp=False, options=["offload-params"] * (weights and zero == 3))
    engine.layout = {
        "zero": zero,
        "dp_overlap": keys.flag("zero_optimization.overlap_comm", default=zero == 3),
        "offload_optimizer": state,
    }
    if keys.has("optimizer.type"):
        engine.layout["optimizer"] = keys.choice("optimizer.type", _OPTIMIZERS, "Adam")
    if keys.has("data_types.grad_accum_dtype"):
        dtypes = {name: name for name in ("bf16", "fp16", "fp32")}
        engine.layout["grad_dtype"] = keys.choice("data_types.grad_accum_dtype", dtypes, "fp32")
    bf16, fp16 = (
        keys.flag("bf16.enabled", "bfloat16.enabled", default=False),
        keys.flag("fp16.enabled", default=False),
    )
    engine.dtype = "bf16" if bf16 else "fp16" if fp16 else None
    engine.batch = {key: keys.integer(key) for key in BATCH if keys.has(key)}
    for name, most in _DEEPSPEED_BUFFERS.items():
        size = keys.values.get(key := f"zero_optimization.{name}")
        if isinstance(size, int | float) and size <= most:
            keys.accept(key)
    engine.notes = keys.left_out(_DEEPSPEED_FREE, {})
    return engine


def deepspeed_preset(stage: int, offloads_state: bool, offloads_weights: bool = False) -> dict[str, Any]:
    devices = {"optimizer": offloads_state, "param": offloads_weights}
    offloads = {
        f"zero_optimization.offload_{part}.device": "cpu" for part, leaves in devices.items() if leaves
    }
    return {"zero_optimization.stage": stage, **offloads}


def fsdp_engine(words: list[str], config: Mapping[str, Any], source: object) -> Engine:
    """`words` are the Trainer's older way to name a strategy."""
    keys = Keys({re.sub("^fsdp_", "", key): value for key, value in config.items()}, source)
    strategy = next((word for word in words if word in _STRATEGIES), "full_shard")
    strategy = keys.word("sharding_strategy", "reshard_after_forward", default=strategy)
    names = {"true": "full_shard", "false": "shard_grad_op"} | {
        str(at): name for at, name in enumerate(_STRATEGIES, 1)
    }
    if (strategy := names.get(strategy, strategy)) not in _STRATEGIES:
        raise keys.error(f"the FSDP strategy {strategy!r} is none of {', '.join(_STRATEGIES)}. Correct it.")
    keys.only_costs("auto_wrap_policy", "TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP")
    engine = Engine(layout={"zero": _STRATEGIES[strategy]}, is_hybrid=strategy.startswith("hybrid"))
    engine.options = ["offload-params"] * (keys.on("offload_params", "cpu_offload") or "offload" in words)
    if keys.on("activation_checkpointing"):
        engine.layout["recompute"] = "full"
    engine.notes = keys.left_out(_FSDP_FREE, {})
    return engine


def shards_of(keys: Keys, *prefixes: str) -> int | None:
    """The devices that share one copy, where a mesh is stated. The others are its replicas."""
    names = [f"{prefix}dp_shard_size" for prefix in prefixes]
    if not keys.has(*names):
        return None
    keys.accept(*(f"{prefix}dp_replicate_size" for prefix in prefixes))
    size = keys.integer(*names, least=-1)
    return size if size > 0 else None


def accelerate_engine(values: Mapping[str, Any], source: object) -> Engine:
    keys = Keys(values, source)
    # The launcher's flags have the names of the config's sections' keys.
    fsdp = keys.under("fsdp_config") | {
        key: keys.values[key] for key in keys.unread() if key.startswith("fsdp_")
    }
    keys.accept(*fsdp)
    kind = keys.word("distributed_type")
    if "DEEPSPEED" in kind.upper() or keys.on("use_deepspeed"):
        engine = _accelerates_deepspeed(keys)
    elif "FSDP" in kind.upper() or keys.on("use_fsdp"):
        engine = fsdp_engine([], fsdp, source)
        engine.shards = shards_of(keys, "parallelism_config_", "parallelism_config.parallelism_config_")
    else:
        keys.only_costs("distributed_type", "MULTI_GPU", "MULTI_NPU", "NO", False)
        engine = Engine()
    precision = keys.word("mixed_precision")
    engine.dtype = engine.dtype or (precision if precision in ("bf16", "fp16", "fp8") else None)
    engine.notes += keys.left_out(_ACCELERATE_FREE, {"dynamo_backend": "no"})
    return engine


def _accelerates_deepspeed(keys: Keys) -> Engine:
    def spellings(name: str) -> tuple[str, str]:
        return name, f"deepspeed_config.{name}"

    for key in spellings("deepspeed_config_file"):
        if keys.has(key):
            return deepspeed_engine(keys.under(key), keys.source)
    config = {"zero_optimization.stage": keys.integer(*spellings("zero_stage"), default=2, least=0, most=3)}
    devices = {
        f"zero_optimization.offload_{part}.device": keys.word(
            *spellings(f"offload_{part}_device"), default="none"
        )
        for part in ("optimizer", "param")
    }
    keys.accept(*spellings(STEPS))  # The Trainer's own counts.
    return replace(
        deepspeed_engine(config | devices, keys.source), stage_key="in Accelerate's config, set zero_stage"
    )
