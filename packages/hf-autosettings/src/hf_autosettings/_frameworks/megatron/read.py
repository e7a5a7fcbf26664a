"""Reads Megatron's arguments, by their names in its namespace, as a model, a batch and a layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.dialect import Dialect, dialect_of
from hf_autosettings._frameworks.megatron.layout_flags import SHARDING
from hf_autosettings._frameworks.megatron.left_out import note_what_is_left_out
from hf_autosettings._frameworks.megatron.read_model import model_of, unread_parts
from hf_autosettings._frameworks.megatron.read_options import options_in
from hf_autosettings._frameworks.megatron.stages import with_stages
from hf_autosettings._frameworks.setup import Setup
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._model.model import Model
from hf_autosettings._search.rules import largest_chunk
from hf_autosettings._spec.columns import Layouts, columns_of
from hf_autosettings._spec.layout import Layout

_TP_OVERLAP = ("tp_comm_overlap", "use_ascend_mc2", "use_mc2", "use_ascend_coc", "coc_fused_kernel")


def setup_from(
    values: Mapping[str, Any], source: object, devices: int | None = None, model: Model | None = None
) -> Setup:
    args = Arguments(values, source)
    if model and (parts := unread_parts(args)):
        args.notes.append(f"The model that was given is taken to account for {', '.join(parts)}.")
    model = model or model_of(args)
    per_node = args.integer("nproc_per_node") if isinstance(args.values.get("nproc_per_node"), int) else None
    world = args.values.get("world_size")
    if world is not None and not devices:
        world = args.integer("world_size")
    elif not isinstance(world, int) and not devices:
        if args.values.get("nproc_per_node") in (None, "auto", "gpu", "npu"):
            raise args.error("it does not say how many devices it runs on. Give --devices.")
        world = args.integer("nproc_per_node") * args.integer("nnodes", default=1)
    elif not isinstance(world, int):
        nodes = args.values.get("nnodes", 1)
        world = per_node * nodes if per_node and isinstance(nodes, int) else devices
    world = Fields({"world_size": world}, source).integer("world_size")
    dialect = dialect_of(args.values)
    layout = _layout(args, model, world, dialect)
    note_what_is_left_out(args, model, layout)
    return Setup(
        model,
        global_batch=args.integer("global_batch_size", default=layout.dp * layout.micro_batch),
        seq_len=args.integer("seq_length", "encoder_seq_length"),
        devices=world,
        devices_per_node=per_node if per_node and world > per_node else None,
        framework=dialect.name if dialect.marks else None,
        layout=layout,
        notes=tuple(args.notes),
    )


def _layout(args: Arguments, model: Model, devices: int, dialect: Dialect) -> Layout:
    tp, pp, cp = (
        args.integer(f"{name}_size", default=1)
        for name in ("tensor_model_parallel", "pipeline_model_parallel", "context_parallel")
    )
    if devices % (tp * pp * cp):
        raise args.error(
            f"its tp * pp * cp ({tp * pp * cp}) does not divide {devices} devices. "
            "Check --devices, or the launcher's nodes: --set nnodes=VALUE."
        )
    selective = args.flag("recompute_activations", default=False)
    older = "full" if args.flag("checkpoint_activations", default=False) else "none"
    recompute = "selective" if selective else args.text("recompute_granularity", default=older)
    by_block = recompute == "full" and args.text("recompute_method", default="uniform") == "block"
    # Muon has a distributed optimiser of its own, which is all that a log shows.
    sharded = args.on("use_distributed_optimizer", "use_layer_wise_distributed_optimizer")
    zero, fsdp_grads = int(sharded or args.values.get("optimizer") == "dist_muon"), ""
    if args.flag("use_megatron_fsdp", "use_custom_fsdp", default=False):
        usual = SHARDING[3] if args.on("use_megatron_fsdp") else ""
        strategy = args.text("data_parallel_sharding_strategy", default=usual)
        zero = next((stage for stage, name in SHARDING.items() if name == strategy), zero)
        fsdp_grads = args.text("megatron_fsdp_main_grads_dtype", default="")
    fp16 = args.flag("fp16", default=False)
    wide = (
        args.flag("accumulate_allreduce_grads_in_fp32", default=False)
        if fp16
        else not args.on("grad_reduce_in_bf16", "o2_gradient") and not args.is_16_bit("main_grads_dtype")
    )
    if fsdp_grads:
        wide = fsdp_grads in ("fp32", "torch.float32")  # A log has torch's spelling.
    exchange = str(args.raw("cp_comm_type", "")) + args.text("context_parallel_algo", default="")
    sequence_parallel = tp > 1 and args.flag("sequence_parallel", default=False)
    quantised = next((name for name in ("fp4", "fp8") if args.has(name, f"{name}_format")), None)
    try:
        layout = Layout(
            tp=tp,
            pp=pp,
            cp=cp,
            dp=devices // (tp * pp * cp),
            ep=args.integer("expert_model_parallel_size", default=1),
            zero=3 if args.flag("use_torch_fsdp2", default=False) else zero,
            micro_batch=args.integer("micro_batch_size"),
            sequence_parallel=sequence_parallel,
            recompute=recompute,
            recompute_layers=args.integer("recompute_num_layers", default=1) if by_block else None,
            dtype=quantised or ("fp16" if fp16 else "bf16"),
            grad_dtype="fp32" if wide else "fp16" if fp16 else "bf16",
            tp_overlap=sequence_parallel and args.on(*_TP_OVERLAP),
            dp_overlap=args.flag("overlap_grad_reduce", default=False),
            cp_mode="all_to_all" if cp > 1 and ("a2a" in exchange or "ulysses" in exchange) else "ring",
        )
        layout = replace(layout, **dialect.kernels_in(args, model, layout), **options_in(args, model, layout))
        layout = with_stages(args, layout, model.layers) if pp > 1 else layout
        if layout.recompute_layers:  # More than a chunk has means all of it.
            largest = int(largest_chunk(model.layers, Layouts(columns_of([layout])))[0])
            layout = replace(layout, recompute_layers=min(layout.recompute_layers, max(largest, 1)))
        return layout
    except InputError as error:
        raise error if str(args.source) in str(error) else args.error(str(error)) from None
