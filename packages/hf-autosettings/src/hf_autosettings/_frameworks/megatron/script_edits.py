"""What to add, change and remove in a script's own flags, to give it another layout.

The flags fall into groups, each for one part of a layout. Where that part stays, so does the script's spelling
of it, such as CoC for tp_overlap. Where it changes, the whole group is written anew.
"""

import shlex
from collections.abc import Mapping
from typing import Any

from hf_autosettings._frameworks.megatron.dialect import Dialect, Script
from hf_autosettings._frameworks.megatron.edits import LAYOUT_FLAGS, environment_changes
from hf_autosettings._frameworks.megatron.flags import dense_first, layer_patterns
from hf_autosettings._frameworks.megatron.kept_flags import orphans
from hf_autosettings._frameworks.megatron.layout_flags import FSDP_FORMAT
from hf_autosettings._frameworks.words import Flags, as_text, names
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

# The dimensions that a group's flags depend on, and the flags.
_GROUPS = {
    "pp vpp schedule pipeline_layout first_stage_layers last_stage_layers": names("""
        num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank
        decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers
        account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split num-layer-list noop-layers
        pipeline-num-transformer-layers pipeline-model-parallel-layout microbatch-group-size-per-virtual-pipeline-stage
        schedules-method dualpipev-dw-detach enable-zero-bubble zero-bubble-max-pending-backward
        zero-bubble-v-schedule enable-optimizer-post-validation
    """),
    "tp_overlap": names("""
        tp-comm-overlap tp-comm-overlap-cfg use-ascend-mc2 use-mc2 use-ascend-coc coc-fused-kernel coc-mode
        coc-parallel-num
    """),
    "cp cp_mode": names("""
        cp-comm-type hierarchical-context-parallel-sizes context-parallel-algo use-cp-send-recv-overlap
        use-fused-ring-attention-update cp-window-size ulysses-degree-in-cp use-ulysses-allgather-kv
        context-parallel-kv-cache-policy context-parallel-cache-interval
    """),
    "tp ep etp moe_dispatcher ep_overlap": names("""
        expert-model-parallel-size expert-tensor-parallel-size moe-tp-extend-ep moe-token-dispatcher-type
        moe-flex-dispatcher-backend moe-enable-deepep moe-alltoall-mc2
    """),
    "tp ep etp moe_dispatcher ep_overlap pp vpp schedule": names("""
        overlap-moe-expert-parallel-comm delay-wgrad-compute ep-overlap-early-attn-memory-release moe-fb-overlap
        moe-alltoall-overlap-comm moe-allgather-overlap-comm
    """),
    "recompute recompute_layers recompute_modules pp vpp ep_overlap": names("""
        checkpoint-activations recompute-activations recompute-granularity recompute-method recompute-num-layers
        recompute-modules recompute-norm recompute-norm-num-layers recompute-activation-function
        recompute-activation-function-num-layers moe-layer-recompute moe-zero-memory moe-zero-memory-num-layers
        enable-recompute-layers-per-pp-rank recompute-in-advance recompute-in-bubble
    """),
    "offload_layers": names("""
        cpu-offloading-num-layers fine-grained-activation-offloading offload-modules swap-attention swap-modules
    """),
    "zero": names("""
        use-distributed-optimizer use-megatron-fsdp use-custom-fsdp use-torch-fsdp2 data-parallel-sharding-strategy
        megatron-fsdp-main-grads-dtype
    """),
    "cuda_graphs": names("""
        cuda-graph-impl cuda-graph-modules cuda-graph-scope enable-cuda-graph external-cuda-graph
    """),
}
_SIZES = {f"{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "context", "expert-model")}


def as_script(flags: Mapping[str, Any]) -> dict[str, Any]:
    """From the names in Megatron's namespace."""
    return {name.replace("_", "-"): value for name, value in flags.items() if _is_given(value)}


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def edited(dialect: Dialect, script: Script, job: Job, old: Layout, new: Layout) -> Flags:
    """All flags of a script that had the old layout, once it has the new one."""
    before, after = dialect.layout_flags(job, old), dialect.layout_flags(job, new)
    stale = {name for name in {**before, **after} if before.get(name) != after.get(name)}
    for dimensions, group in _GROUPS.items():
        if any(getattr(old, name) != getattr(new, name) for name in dimensions.split()):
            stale |= group
    # Of the others, one that the layout has no use for is the user's own, such as --transformer-impl.
    stale = {
        name
        for name in stale
        if name in after or name in LAYOUT_FLAGS or any(name in group for group in _GROUPS.values())
    }
    flags = {**script, **{name: after.get(name) for name in (*after, *script) if name in stale}}
    if script.get("ckpt-format") == FSDP_FORMAT and new.zero < 2:
        flags["ckpt-format"] = None
    if "noop-layers" in stale and (script.get("noop-layers") or after.get("noop-layers")):
        flags["num-layers"] = after.get("num-layers", job.model.layers)
        empty = [int(slot) for slot in str(after.get("noop-layers", "")).split(",") if slot]
        patterns = layer_patterns(job.model, empty)
        flags |= {name: text for name, text in patterns.items() if "[" in str(script.get(name))}
        if script.get("first-k-dense-replace") and job.model.experts:  # It counts the empty layers too.
            flags |= dense_first(job.model, empty)
    if _keeps_its_dispatcher(script, new):
        flags["moe-token-dispatcher-type"] = script["moe-token-dispatcher-type"]
    flags = as_script(flags)
    lost = set(orphans(flags)) - set(orphans(script))  # What ran without its partner still does.
    return {
        name: value
        for name, value in flags.items()
        if name not in lost and (name in script or name not in _SIZES or value != 1)
    }


def _keeps_its_dispatcher(script: Script, new: Layout) -> bool:
    """MindSpeed's older all-to-all has no etp, and overlaps only with flags of its own."""
    is_older = script.get("moe-token-dispatcher-type") == "alltoall_seq"
    return is_older and new.moe_dispatcher == "alltoall" and new.etp in (None, new.tp) and not new.ep_overlap


def script_changes(dialect: Dialect, script: Script, job: Job, old: Layout, new: Layout) -> list[str]:
    """One flag or variable a line."""
    flags, changes = edited(dialect, script, job, old, new), []
    for name in {**script, **flags}:
        was, now = _text(name, script.get(name)), _text(name, flags.get(name))
        if was and now and was != now:
            changes.append(f"change {was} to {now.partition(' ')[2]}")
        elif was != now:
            changes.append(f"add {now}" if now else f"remove {was}")
    return changes + environment_changes(dialect, old, new)


def _text(name: str, value: object) -> str:
    if isinstance(value, str) and name.endswith(("-modules", "-scope")):  # A reader joins their words.
        return shlex.join([f"--{name}", *value.split()])
    return as_text({name: value})
