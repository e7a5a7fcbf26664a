"""Writes a layout for torchtitan: as flags for release 0.2, and as the Python recipe's fields for 0.4."""

from collections.abc import Iterator
from typing import Any

from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.words import Flags
from hf_autosettings._input.notes import Caution
from hf_autosettings._model.arithmetic import arithmetic_of
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

FLAGS_RELEASE, RECIPE_RELEASE = "0.2.2", "0.4.0"
_SCHEDULES = {"zb-v": "ZBVZeroBubble", "dualpipev": "DualPipeV"}


def _parallelism(job: Job, layout: Layout) -> dict[str, Any]:
    # cp shards the state too, so it is part of zero_group.
    shards = 1 if layout.zero == 0 else layout.zero_group // layout.cp if layout.zero_group else layout.dp
    return {
        "data_parallel_replicate_degree": layout.dp // shards,
        "data_parallel_shard_degree": shards,
        "fsdp_reshard_after_forward": "always" if layout.zero == 3 else "never",
        "tensor_parallel_degree": layout.tp,
        "pipeline_parallel_degree": layout.pp,
        **(_pipeline(job, layout) if layout.pp > 1 else {}),
        "context_parallel_degree": layout.cp,
        "expert_parallel_degree": layout.ep,
    }


def _pipeline(job: Job, layout: Layout) -> dict[str, Any]:
    """Its chunks are of one size, less what the embedding and the loss count for. The rules see to that."""
    chunks, usual = planned_chunks(job.model, layout), "Interleaved1F1B" if layout.vpp > 1 else "1F1B"
    return {
        "pipeline_parallel_schedule": _SCHEDULES.get(layout.schedule or "", usual),
        "pipeline_parallel_layers_per_stage": max(chunks),
        "pipeline_parallel_first_stage_less_layers": max(chunks) - chunks[0],
        "pipeline_parallel_last_stage_less_layers": max(chunks) - chunks[-1],
    }


def _micro_batches_at_once(job: Job, layout: Layout) -> int:
    """A pipeline takes the whole step at once. Otherwise torchtitan accumulates gradients itself."""
    return job.global_batch // (layout.dp * layout.micro_batch) if layout.pp > 1 else 1


def layout_flags(job: Job, layout: Layout) -> Flags:
    could_overlap = layout.schedule == "dualpipev" and layout.ep > 1  # It then does, unless told not to.
    return {
        **{f"parallelism.{name}": value for name, value in _parallelism(job, layout).items()},
        "parallelism.expert_tensor_parallel_degree": (layout.etp or layout.tp) if layout.ep > 1 else None,
        "parallelism.expert_parallel_comm_backend": "deepep" if layout.moe_dispatcher == "deepep" else None,
        "parallelism.pipeline_parallel_expert_parallel_overlap": layout.ep_overlap,
        "parallelism.no_pipeline_parallel_expert_parallel_overlap": could_overlap and not layout.ep_overlap,
        "parallelism.enable_async_tensor_parallel": layout.tp_overlap,
        "parallelism.pipeline_parallel_microbatch_size": layout.micro_batch if layout.pp > 1 else None,
        "training.local_batch_size": layout.micro_batch * _micro_batches_at_once(job, layout),
        "training.global_batch_size": job.global_batch,
        "training.seq_len": job.seq_len,
        "activation_checkpoint.mode": layout.recompute,
        "activation_checkpoint.selective_ac_option": "op" if layout.recompute == "selective" else None,
        "compile.enable": layout.compile,
        "optimizer.name": "AdamW" if layout.optimizer == "adamw" else None,
        "debug.moe_force_load_balance": layout.balanced_routing and job.model.experts is not None,
        **(_quantised(job, layout) if layout.dtype == "fp8" else {}),
    }


def _quantised(job: Job, layout: Layout) -> Flags:
    """As the cost model has it, the output layer and the router stay in 16 bits."""
    kind, experts = "mx" if layout.fp8_recipe == "mxfp8" else "float8", job.model.experts is not None
    linear, grouped = f"quantize.linear.{kind}", f"quantize.grouped_mm.{kind}"
    return {
        "model.converters": f"{linear},{grouped}" if experts else linear,
        f"{linear}.recipe_name": "rowwise" if layout.fp8_recipe == "rowwise" else None,
        # Scaling by tensor is its default, and the only recipe under which it can gather in fp8.
        f"{linear}.enable_fsdp_float8_all_gather": layout.fp8_recipe in (None, "tensorwise"),
        f"{linear}.filter_fqns": "output,router.gate" if experts else "output",
        f"{grouped}.fqns": "experts" if experts else None,
    }


def recipe(job: Job, layout: Layout) -> dict[str, Any]:
    return {
        "parallelism": {
            **_parallelism(job, layout),
            "num_pp_microbatches": _micro_batches_at_once(job, layout),
        },
        "training": {
            "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * job.seq_len,
            "num_tokens_per_train_step": job.global_batch * job.seq_len,
            "max_context_length": job.seq_len,
        },
    }


def notes(job: Job, layout: Layout) -> Iterator[str]:
    yield (
        f"The flags are torchtitan {FLAGS_RELEASE}'s. For a recipe of {RECIPE_RELEASE}, use the `config` of --json, "
        f"with activation checkpointing {layout.recompute}."
    )
    if (router := arithmetic_of(job.model).router) and router.aux_loss:
        yield Caution(
            "torchtitan balances the experts by a bias on their choice, not by the config's auxiliary loss."
        )
    only_in_flags = {
        "compile": layout.compile,
        "balanced_routing": layout.balanced_routing and job.model.experts is not None,
        "fp8": layout.dtype == "fp8",
        "tp_overlap": layout.tp_overlap,
        "deepep": layout.moe_dispatcher == "deepep",
        "ep_overlap": layout.ep_overlap,
        "the experts' tensor parallelism": layout.ep > 1 and (layout.etp or layout.tp) > 1,
    }
    if left_out := [name for name, is_used in only_in_flags.items() if is_used]:
        yield f"The `config` for 0.4 leaves out {', '.join(left_out)}, which only the flags state."
    if layout.dtype == "fp8":
        yield "fp8 needs torchao."
