"""Reads Megatron's and MindSpeed's arguments as a layout's optional dimensions."""

from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.trainer.targets import targets_of
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.model import Model
from hf_autosettings._spec.layout import DIMENSIONS, GRAPHED, OFFLOADED, RECOMPUTED, Layout
from hf_autosettings._spec.values import Words

_EP_OVERLAP = (
    "overlap_moe_expert_parallel_comm",
    "moe_fb_overlap",
    "moe_alltoall_overlap_comm",
    "moe_allgather_overlap_comm",
)
_LORA_RANK = 16  # MindSpeed-LLM's default.


def options_in(args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
    """`layout` has the other dimensions. What has no dimension is added to `args.left_out`."""
    copies = args.integer("num_distributed_optimizer_instances", default=1) if layout.zero else 1
    if layout.dp * layout.cp % copies:
        raise args.error(
            f"--num-distributed-optimizer-instances {copies} does not divide dp * cp ({layout.dp * layout.cp})."
        )
    predicting = args.text("hybrid_layer_pattern", default="").count("/")
    return {
        **(_experts(args, layout) if model.experts else {}),
        **_recompute(args, model, layout),
        **_precision(args, layout),
        "offload_layers": _offloaded(args),
        "offload_optimizer": args.on("optimizer_cpu_offload", "swap_optimizer"),
        "reuse_fp32_param": args.on("reuse_fp32_param"),
        "zero_group": layout.dp * layout.cp // copies if copies > 1 else None,
        "cuda_graphs": _graphed(args),
        "optimizer": _optimizer(args),
        "mtp_layers": args.integer("mtp_num_layers", "num_nextn_predict_layers", default=predicting, least=0),
        **_adapters(args),
    }


def _known(args: Arguments, flag: str, words: list[str], vocabulary: Words) -> str:
    known, others = vocabulary.sort_out(" ".join(words))
    args.left_out += [f"{flag} {others}"] * bool(others)
    return known


def _experts(args: Arguments, layout: Layout) -> dict[str, Any]:
    ep, etp = layout.ep, args.integer("expert_tensor_parallel_size", default=layout.tp)
    if args.on("moe_tp_extend_ep"):  # The tensor-parallel ranks then divide the experts among them.
        ep, etp = ep * layout.tp, 1
    dispatcher = args.text("moe_token_dispatcher_type", default="allgather").removesuffix("_seq")
    if dispatcher == "flex":
        dispatcher = args.text("moe_flex_dispatcher_backend", default="deepep")
    if dispatcher not in ("alltoall", "allgather", "deepep", "hybridep"):
        args.notes.append(f"The dispatcher {dispatcher} is costed as alltoall.")
        dispatcher = "alltoall"
    capacity = args.raw("moe_expert_capacity_factor", -1)
    drops = not (isinstance(capacity, int | float) and capacity < 0)  # Megatron takes that for none.
    if drops and not args.on("moe_pad_expert_input_to_capacity"):
        args.notes.append(
            "The experts are costed as if padded to their capacity, which is the most they can take."
        )
    return {
        "ep": ep,
        "etp": None if etp == layout.tp else etp,
        "moe_dispatcher": dispatcher,
        "ep_overlap": args.on(*_EP_OVERLAP),
        "balanced_routing": args.on("moe_router_force_load_balancing", "fix_router"),
        "token_drop": drops,
        "capacity_factor": capacity if drops else 1.0,
    }


def _recompute(args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
    activations = ["mlp_act"] * bool(model.stack.find(Mlp)) + ["moe_act"] * bool(model.experts)
    level = args.text("moe_zero_memory", default="disable")
    args.left_out += [f"--moe-zero-memory {level}"] * (level not in ("disable", "level0"))
    by_flag = {
        "--recompute-norm": ["layernorm"] * args.on("recompute_norm"),
        "--recompute-activation-function": activations * args.on("recompute_activation_function"),
        "--moe-layer-recompute": ["moe"] * args.on("moe_layer_recompute"),
        "--moe-zero-memory level0": ["moe_act"] * (level == "level0"),
    }
    added = [word for words in by_flag.values() for word in words]
    if layout.recompute == "full":  # A layout has one kind of recompute.
        args.left_out += [flag for flag, words in by_flag.items() if words]
        return {}
    if layout.recompute == "none" and not added:
        return {}
    named = []
    if layout.recompute == "selective" or by_flag["--moe-layer-recompute"]:
        named = args.words("recompute_modules") or ["core_attn"] * bool(added)
    modules = _known(args, "--recompute-modules", named + added, RECOMPUTED)
    return {"recompute": "selective" if modules or not named else "none", "recompute_modules": modules}


def _offloaded(args: Arguments) -> int | str:
    if args.on("swap_attention"):
        return "modules: attn"
    if args.on("fine_grained_activation_offloading"):
        words = args.words("offload_modules")
        args.left_out += ["--fine-grained-activation-offloading"] * (not words)
        return f"modules: {_known(args, '--offload-modules', words, OFFLOADED.modules)}"
    return args.integer("cpu_offloading_num_layers", default=0, least=0)


def _graphed(args: Arguments) -> str:
    how = args.text("cuda_graph_impl", default="none")
    if how == "none" and not args.on("enable_cuda_graph", "external_cuda_graph"):
        return "none"
    words = args.words("cuda_graph_modules", "cuda_graph_scope")
    if "full_iteration" in (how, *words):
        return "full_iteration"
    return _known(args, "--cuda-graph-modules", words, GRAPHED) if words else "on"


def _precision(args: Arguments, layout: Layout) -> dict[str, Any]:
    if layout.dtype not in ("fp4", "fp8"):  # A log names a recipe all the same.
        return {}
    recipe = args.text(f"{layout.dtype}_recipe", default="")
    if recipe and recipe not in DIMENSIONS["fp8_recipe"].values.metavar.split("|"):
        args.left_out.append(f"--{layout.dtype}-recipe {recipe}")
        recipe = ""
    return {"fp8_recipe": recipe, "fp8_weights": layout.dtype == "fp8" and args.on("fp8_param_gather")}


def _optimizer(args: Arguments) -> str:
    name = args.text("optimizer", default="adam").removeprefix("dist_")
    if name in ("sgd", "muon"):
        return name
    args.left_out += [f"--optimizer {name}"] * (name not in ("adam", "adamw"))
    moments = ("exp_avg_dtype", "exp_avg_sq_dtype")
    if args.on("o2_optimizer") or all(map(args.is_16_bit, moments)):
        return "adam-bf16-moments"
    if args.on("use_precision_aware_optimizer") and not args.on("optimizer_cpu_offload"):
        args.left_out.append("--use-precision-aware-optimizer")
    return "adam"


def _adapters(args: Arguments) -> dict[str, Any]:
    if not (modules := args.words("lora_target_modules")):
        return {}
    targets = targets_of(modules, args.left_out)
    return {"lora_rank": args.integer("lora_r", default=_LORA_RANK), "lora_targets": targets}
