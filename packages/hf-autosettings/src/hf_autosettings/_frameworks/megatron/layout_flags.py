"""Writes a layout as Megatron-LM's flags and environment."""

from hf_autosettings._frameworks.megatron.option_flags import basic_options, option_flags
from hf_autosettings._frameworks.megatron.pipeline_flags import pipeline_flags
from hf_autosettings._frameworks.megatron.setting_flags import setting_flags
from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

SHARDING = {2: "optim_grads", 3: "optim_grads_params"}
FSDP_FORMAT = "fsdp_dtensor"  # Megatron takes this checkpoint format with its FSDP, and only with it.


def layout_flags(job: Job, layout: Layout) -> Flags:
    """A flag that is named here, even as False, replaces that of a user's command."""
    flags = mesh_flags(job, layout, pipeline_flags(job, layout)) | {"tp-comm-overlap": layout.tp_overlap}
    flags |= sharding_flags(layout, needs_it=layout.optimizer == "adam-bf16-moments")
    if layout.cp > 1:
        flags["cp-comm-type"] = "p2p" if layout.cp_mode == "ring" else "a2a"
    return flags | basic_options(job, layout) | option_flags(layout) | setting_flags(job, layout)


def mesh_flags(job: Job, layout: Layout, pipeline: Flags) -> Flags:
    return {
        "tensor-model-parallel-size": layout.tp,
        "pipeline-model-parallel-size": layout.pp,
        **pipeline,
        "context-parallel-size": layout.cp,
        "expert-model-parallel-size": layout.ep if job.model.experts else None,
        "expert-tensor-parallel-size": layout.etp,
        "micro-batch-size": layout.micro_batch,
        "sequence-parallel": layout.sequence_parallel,
    }


def sharding_flags(layout: Layout, needs_it: bool = False) -> Flags:
    # Some options exist only in the distributed optimiser. The rules allow them zero 0 only on a single replica.
    sharded = layout.zero > 0 or layout.offload_optimizer or layout.fp8_weights or needs_it
    copies, fsdp = layout.dp * layout.cp // (layout.zero_group or layout.dp * layout.cp), layout.zero > 1
    gathers_early = layout.dp_overlap and "param_gather_overlap" not in words_in(layout.kernels_off)
    return {
        "use-distributed-optimizer": sharded,
        "num-distributed-optimizer-instances": copies if copies > 1 else None,
        "use-megatron-fsdp": fsdp,
        "data-parallel-sharding-strategy": SHARDING.get(layout.zero),
        **({"ckpt-format": FSDP_FORMAT} if fsdp else {}),
        # Its FSDP does not heed the other flags for the gradients' dtype.
        "megatron-fsdp-main-grads-dtype": layout.grad_dtype if fsdp else None,
        "overlap-grad-reduce": layout.dp_overlap,
        "overlap-param-gather": gathers_early and sharded and layout.layers_impl != "legacy",
    }


def environment(layout: Layout) -> dict[str, str]:
    """Megatron insists on one queue to order its overlapped calls, and under FSDP on more than one."""
    variables = {}
    if layout.ep_overlap:  # Two micro-batches cannot run side by side through one queue.
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    elif layout.zero > 1:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"  # CUDA's default, in case the shell has set 1.
    elif layout.tp * layout.cp > 1:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if layout.cuda_graphs not in ("none", "full_iteration"):
        variables["NCCL_GRAPH_REGISTER"] = "0"  # Else it refuses graphs beside expandable segments.
    if words_in(layout.offload_layers):
        variables["NVTE_CPU_OFFLOAD_V1"] = "1"
    return variables
