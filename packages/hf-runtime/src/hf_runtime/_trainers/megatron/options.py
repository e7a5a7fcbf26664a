"""Megatron's and MindSpeed's options, by what they mean for a resume. A release may lack any of them."""

from typing import Any

from hf_runtime._trainers.files import is_url

_REFUSED = {
    "no_save_optim": "its checkpoints would lack the optimiser",
    "lora_ckpt_filter": "its checkpoints would lack the frozen weights",
    "non_persistent_save_interval": "Megatron would prefer those checkpoints, and snapshots take their place",
    "perform_rl_step": "its rollouts are in no checkpoint",
    "enable_high_availability": "MindIO then runs the loop and recovers it",
    "inprocess_restart": "Megatron then restarts inside the process",
}
# These keep state where a snapshot would not find it, or could not put it back.
_NO_SNAPSHOTS = """
    fp4_param_gather fp8_param_gather layerzero optimizer_cpu_offload quant_states reuse_fp32_param swap_optimizer
    use_custom_fsdp use_megatron_fsdp use_precision_aware_optimizer use_torch_fsdp2 virtual_optimizer"""
_KNOWN_OPTIMIZERS = {"DistributedOptimizer", "FP32Optimizer", "Float16OptimizerWithFloat16Params"}
_LAYOUT = """
    world_size tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    context_parallel_size expert_model_parallel_size expert_tensor_parallel_size use_distributed_optimizer
    num_distributed_optimizer_instances overlap_grad_reduce ddp_bucket_size ddp_num_buckets use_tp_pp_dp_mapping
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers pipeline_model_parallel_layout
    num_layer_list noop_layers schedules_method fp16 bf16"""
FOR_THE_FIRST_LOAD = {
    **dict.fromkeys(["finetune", "no_load_optim", "no_load_rng", "moe_use_upcycling"], False),
    **dict.fromkeys(["load", "ckpt_step", "pretrained_checkpoint", "override_ckpt_iteration", "lora_load"]),
}
"""With the values that turn them off. A restart that obeyed them would begin again."""
COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


def check(args: Any) -> None:
    if not args.save or is_url(args.save):
        raise ValueError("Give Megatron `--save`, with a folder on a file system that all nodes share.")
    if args.dataloader_type == "external":
        raise ValueError(
            "With `--dataloader-type external`, the place in the data is unknown. Use single or cyclic."
        )
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise ValueError(f"A job with `{_flag(name)}` cannot be resumed exactly: {reason}. Leave it out.")


def why_no_snapshots(args: Any) -> str | None:
    given = (name for name in _NO_SNAPSHOTS.split() if getattr(args, name, None))
    return next((f"`{_flag(name)}` keeps state out of their reach" for name in given), None)


def why_unknown(optimizer: Any) -> str | None:
    kinds = {type(each).__name__ for each in getattr(optimizer, "chained_optimizers", [optimizer])}
    return next(
        (f"Megatron's {kind} is not known to resume from one" for kind in kinds - _KNOWN_OPTIMIZERS), None
    )


def layout(args: Any) -> dict[str, Any]:
    """An option that a release lacks reads as one that is not set."""
    return {_flag(name): str(getattr(args, name, None) or None) for name in _LAYOUT.split()}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
