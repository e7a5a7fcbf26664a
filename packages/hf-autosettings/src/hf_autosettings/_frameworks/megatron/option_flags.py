"""Writes the options that trade time against memory, and leave the training result as it is."""

from hf_autosettings._frameworks.words import Flags, words_in
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

_OFFLOADS_IN_FLIGHT = 2  # A whole-step graph needs a bound: one copy under way, and the next queued.


def basic_options(job: Job, layout: Layout) -> Flags:
    """Those that older releases have too."""
    flags: Flags = {"recompute-granularity": None if layout.recompute == "none" else layout.recompute}
    if layout.recompute == "full":
        flags["recompute-method"] = "block" if layout.recompute_layers else "uniform"
        flags["recompute-num-layers"] = layout.recompute_layers or 1
    if job.model.experts:
        flex = layout.moe_dispatcher in ("deepep", "hybridep")
        flags["moe-token-dispatcher-type"] = "flex" if flex else layout.moe_dispatcher
        flags["moe-flex-dispatcher-backend"] = layout.moe_dispatcher if flex else None
    return flags


def option_flags(layout: Layout) -> Flags:
    recomputed, offloaded = words_in(layout.recompute_modules), words_in(layout.offload_layers)
    graphed, whole_step = words_in(layout.cuda_graphs), layout.cuda_graphs == "full_iteration"
    flags: Flags = {
        "recompute-modules": recomputed or None,
        "overlap-moe-expert-parallel-comm": layout.ep_overlap,
        "cpu-offloading-num-layers": None if offloaded else layout.offload_layers or None,
        "fine-grained-activation-offloading": bool(offloaded),
        "offload-modules": offloaded or None,
        "optimizer-cpu-offload": layout.offload_optimizer,
    }
    if whole_step:  # The check waits for the device, which a graph cannot hold.
        flags |= {"cuda-graph-impl": "full_iteration", "no-check-for-nan-in-loss-and-grad": True}
    elif graphed:
        flags["cuda-graph-impl"] = "transformer_engine"
        flags["cuda-graph-modules"] = None if graphed == ("on",) else graphed
    if whole_step and offloaded:
        flags["fine-grained-offloading-max-inflight-offloads"] = _OFFLOADS_IN_FLIGHT
    if layout.offload_optimizer:
        flags["use-precision-aware-optimizer"] = True
    if layout.ep_overlap or "shared_experts" in recomputed or layout.moe_dispatcher == "allgather":
        flags["moe-shared-expert-overlap"] = False  # Megatron refuses it with these.
    return flags
