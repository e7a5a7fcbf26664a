"""ms-swift's `megatron sft`, as of commit 3602360a. It has Megatron's flags, with values and defaults of its own."""

from dataclasses import replace
from functools import partial
from typing import Any

from hf_autosettings._frameworks.megatron.known_flags import known_flags
from hf_autosettings._frameworks.megatron.read import setup_from
from hf_autosettings._frameworks.setup import Editing, Given, Setup
from hf_autosettings._frameworks.trainer import swift
from hf_autosettings._frameworks.trainer.edits import key_edits, pinned_edits
from hf_autosettings._frameworks.trainer.source import Source, read_source
from hf_autosettings._frameworks.trainer.targets import targets_of
from hf_autosettings._frameworks.trainer.tuning import FREE, model_of
from hf_autosettings._input.files import PathLike
from hf_autosettings._input.notes import Caution
from hf_autosettings._spec.layout import Layout

_DEFAULTS = {
    "recompute_granularity": "selective",
    "use_distributed_optimizer": True,
    "cross_entropy_loss_fusion": True,
    "apply_rope_fusion": False,
    "expert_tensor_parallel_size": 1,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
}
_FREE = "moe_aux_loss_coeff finetune train_iters min_lr attn_impl"
# Its switches that Megatron has only the opposite of.
_OPPOSITES = ("gradient_accumulation_fusion", "masked_softmax_fusion", "apply_rope_fusion")
_KEPT = ("vpp", "schedule", "cuda_graphs", "moe_dispatcher", "ep_overlap", "dp_overlap", "offload_optimizer")
_EDITED = ("pp", "cp", "etp", "pipeline_layout", "recompute_modules")


def read_swift(text: str, path: PathLike, given: Given) -> Setup:
    source = read_source(text, path, given)
    keys, left_out = source.keys, list[str]()
    has_adapters, model = (
        swift.is_lora(keys, default="full"),
        model_of(keys, given, "model", "mcore_model", "load"),
    )
    world, per_node = source.processes(given)
    if not (world or given.devices):
        raise keys.error("it does not say how many devices it runs on. Give --devices.")
    is_fp16 = keys.on("fp16") or keys.word("torch_dtype") == "float16"
    ours = {
        "seq_length": swift.length_of(keys, given, model),
        "micro_batch_size": keys.size("micro_batch_size", given=given.micro_batch, default=1, flag=""),
        "global_batch_size": keys.size("global_batch_size", given=given.global_batch, default=16, flag=""),
        "world_size": world or given.devices,
        "nproc_per_node": per_node,
        "fp16": is_fp16,
        "bf16": not is_fp16,
    }
    keys.accept("lora_rank", "lora_dropout", "target_modules", "virtual_pipeline_model_parallel_size")
    megatrons = {
        key: value
        for key, value in keys.values.items()
        if (key in known_flags() and not key.startswith("lora_"))
        or key in (*_OPPOSITES, "virtual_pipeline_model_parallel_size")
    }
    keys.accept(*megatrons)
    setup = setup_from(_DEFAULTS | megatrons | ours, path, given.devices, model)
    layout = replace(setup.layout, lengths=swift.lengths_of(keys))
    if has_adapters:
        targets = targets_of(keys.words("target_modules"), left_out)
        layout = replace(layout, lora_rank=keys.integer("lora_rank", default=8), lora_targets=targets)
    left_out += [f"training {name}" for name in keys.words("modules_to_save")]
    left_out += ["the frozen vision encoder"] * (keys.on("freeze_vit", default=True) and bool(model.vision))
    left_out += ["the classifier's smaller head"] * (keys.word("task_type") == "seq_cls")
    notes = [*source.notes, *setup.notes, *keys.left_out(f"{FREE} {swift.FREE} {_FREE}", {})]
    notes += [Caution(f"The figures leave out the effect of {', '.join(left_out)}.")] * bool(left_out)
    editing = Editing({name: [getattr(layout, name)] for name in _KEPT}, partial(_edits, source))
    return replace(setup, layout=layout, notes=tuple(notes), editing=editing)


def _edits(source: Source, old: Layout, new: Layout, global_batch: int) -> list[str]:
    before = _keys_of(old) | {"global_batch_size": source.keys.values.get("global_batch_size", 16)}
    after = _keys_of(new) | {"global_batch_size": global_batch}
    for key, value in after.items():  # An edit of None removes a key, and needs one to remove.
        before[key] = None if value is None and key not in source.keys.values else before[key]
    return [*key_edits(source, before, after), *pinned_edits(old, new, _EDITED)]


def _keys_of(layout: Layout) -> dict[str, Any]:
    is_full = layout.recompute == "full"
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": (layout.etp or layout.tp) if layout.ep > 1 or layout.etp else None,
        "micro_batch_size": layout.micro_batch,
        "sequence_parallel": layout.sequence_parallel,
        "tp_comm_overlap": layout.tp_overlap,
        "cp_comm_type": "a2a" if layout.cp_mode == "all_to_all" else None,
        "use_distributed_optimizer": layout.zero > 0,
        "recompute_granularity": layout.recompute,
        "recompute_method": ("block" if layout.recompute_layers else "uniform") if is_full else None,
        "recompute_num_layers": (layout.recompute_layers or 1) if is_full else None,
        "recompute_modules": layout.recompute_modules,
        "decoder_first_pipeline_num_layers": layout.first_stage_layers,
        "decoder_last_pipeline_num_layers": layout.last_stage_layers,
        "pipeline_model_parallel_layout": layout.pipeline_layout,
    }
