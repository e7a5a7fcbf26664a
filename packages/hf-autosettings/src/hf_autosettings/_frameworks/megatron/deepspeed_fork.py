"""Megatron-DeepSpeed's dump of arguments, in Megatron-LM's terms."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.known_flags import flag_of
from hf_autosettings._frameworks.megatron.read import setup_from
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.trainer.deepspeed_log import STAGE, logged_config
from hf_autosettings._frameworks.words import names
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.config import MAX_LAYERS

MARK = "zero_stage"
_COSTLY = names("""
    partition_activations checkpoint_in_cpu synchronize_each_layer kd mos random_ltd curriculum_learning_legacy
    data_efficiency_curriculum_learning compression_training enable_zbh1_pipeline ds_sequence_parallel_fpdt use_tutel
""")
# What later releases of Megatron-LM added, and interleaving, which DeepSpeed's pipeline lacks.
_LACKING = ("vpp", "pipeline_layout", "cp", "tp_overlap", "recompute_modules", "cuda_graphs", "ep_overlap")


def fork_setup(values: Mapping[str, Any], text: str, source: object, given: Given) -> Setup:
    """`text` is the log from its dump on."""
    args, config = Arguments(values, source), logged_config(text)
    zero = _stage(args, config)
    ours = {
        "transformer_impl": args.text("transformer_impl", default="local"),
        **dict.fromkeys(("deepspeed", "expert_interval", "num_experts", "moe_train_capacity_factor")),
        "optimizer_cpu_offload": args.on("cpu_optimizer")
        or config.get("zero_optimization.offload_optimizer.device") == "cpu",
        "overlap_grad_reduce": config.get("zero_optimization.overlap_comm", args.on("overlap_grad_reduce")),
        "fp8": "hybrid" if args.on("fp8_e4m3", "fp8_hybrid") else None,
        "context_parallel_size": args.integer("ds_sequence_parallel_size", default=1),
        "cp_comm_type": "a2a",
        **_experts(args, given),
    }
    setup = setup_from({**values, **ours}, source, given.devices, given.model)
    layout = replace(setup.layout, zero=zero or setup.layout.zero)
    used = [flag_of(key) for key in sorted(_COSTLY) if args.on(key)]
    used += [
        key for key, device in config.items() if device == "nvme" or ("param" in key and device == "cpu")
    ]
    notes = [Caution(f"The figures leave out the effect of {', '.join(used)}.")] * bool(used)
    limits = {name: [getattr(layout, name)] for name in (*_LACKING, "moe_dispatcher", "etp")}
    return replace(setup, layout=layout, notes=(*setup.notes, *notes), limits=limits)


def _stage(args: Arguments, config: Mapping[str, Any]) -> int:
    """DeepSpeed's config decides. The flag only tells Megatron, and its default of 1.0 is no statement."""
    if not args.on("deepspeed"):
        return 0
    if STAGE in config:
        return int(config[STAGE])
    if isinstance(args.values[MARK], float):
        raise args.error("it does not show DeepSpeed's ZeRO stage. Set it with --set zero-stage=VALUE.")
    return args.integer(MARK, least=0, most=3)


def _experts(args: Arguments, given: Given) -> dict[str, Any]:
    """It lists a count for each layer with experts, or one for all. A count of 1 is a dense layer."""
    counts = {int(count) for count in re.findall(r"\d{1,6}", str(args.raw("num_experts", 1)))}
    if not counts - {1}:
        return {}
    if not given.model and (len(counts) > 1 or args.text("mlp_type", default="standard") != "standard"):
        raise args.unreadable("--num-experts with several counts, or --mlp-type residual")
    layers = args.integer("num_layers", "encoder_num_layers", most=MAX_LAYERS)
    interval = args.integer("expert_interval", default=2)
    drops = args.flag("moe_token_dropping", default=True)
    return {
        "num_experts": max(counts),
        "moe_router_topk": args.integer("topk", default=1),
        "moe_layer_freq": str([int(layer % interval == 0) for layer in range(1, layers + 1)]),
        "expert_model_parallel_size": max(args.integer("moe_expert_parallel_size", default=1, least=-1), 1),
        "expert_tensor_parallel_size": None if args.on("enable_expert_tensor_parallelism") else 1,
        "moe_token_dispatcher_type": "alltoall",
        "moe_expert_capacity_factor": args.number("moe_train_capacity_factor", default=1) if drops else None,
        "moe_pad_expert_input_to_capacity": drops,
    }
