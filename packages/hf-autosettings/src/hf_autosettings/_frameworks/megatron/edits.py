"""Moves a user's command, or script, from one layout to another."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from hf_autosettings._frameworks.megatron.dialect import Dialect
from hf_autosettings._frameworks.megatron.layout_flags import FSDP_FORMAT
from hf_autosettings._frameworks.words import Flags, as_text, names
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

# These state or qualify part of a layout, and are never written, so no list of changes names them.
OTHER_SPELLINGS = names("""
    moe-tp-extend-ep moe-enable-deepep moe-layer-recompute moe-zero-memory moe-zero-memory-num-layers
    delay-wgrad-compute ep-overlap-early-attn-memory-release moe-unperm2-mem-optim-swap dualpipev-dw-detach
    moe-expert-rank-capacity-factor moe-paged-stash enable-cuda-graph external-cuda-graph cuda-graph-scope
    recompute-activation-function-num-layers recompute-norm-num-layers use-mc2
    coc-fused-kernel use-torch-fsdp2
""")
# Every flag that states part of a layout. A command that is given a new layout loses these first.
LAYOUT_FLAGS = OTHER_SPELLINGS | names("""
    tensor-model-parallel-size pipeline-model-parallel-size context-parallel-size micro-batch-size
    sequence-parallel tp-comm-overlap use-ascend-mc2 use-ascend-coc cp-comm-type context-parallel-algo
    use-cp-send-recv-overlap use-fused-ring-attention-update

    num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank
    decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers
    account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split num-layer-list noop-layers
    pipeline-model-parallel-layout schedules-method enable-zero-bubble zero-bubble-max-pending-backward
    zero-bubble-v-schedule enable-optimizer-post-validation

    expert-model-parallel-size expert-tensor-parallel-size moe-token-dispatcher-type
    moe-flex-dispatcher-backend overlap-moe-expert-parallel-comm moe-fb-overlap moe-alltoall-overlap-comm
    moe-allgather-overlap-comm

    use-distributed-optimizer num-distributed-optimizer-instances use-megatron-fsdp
    data-parallel-sharding-strategy megatron-fsdp-main-grads-dtype overlap-grad-reduce overlap-param-gather

    checkpoint-activations recompute-activations recompute-granularity recompute-method recompute-num-layers
    recompute-modules recompute-norm recompute-activation-function cpu-offloading-num-layers
    fine-grained-activation-offloading offload-modules swap-attention
    fine-grained-offloading-max-inflight-offloads optimizer-cpu-offload swap-optimizer reuse-fp32-param
    cuda-graph-impl cuda-graph-modules

    bf16 fp16 fp8-format fp4-format grad-reduce-in-bf16 accumulate-allreduce-grads-in-fp32 use-flash-attn
    attention-backend
""")
# A layout needs these, but has no say in their values.
_USERS_CHOICE = {"fp8-format", "lora-target-modules", "fine-grained-offloading-max-inflight-offloads"}
_OLDER_SPELLING = {"--recompute-granularity selective": " (or --recompute-activations)"}


def _name(word: str) -> str:
    return word[2:].partition("=")[0].replace("_", "-")


def without_layout_flags(words: Sequence[str], dropped: Collection[str] = LAYOUT_FLAGS) -> list[str]:
    kept, dropping = [], False
    for word, following in pairwise([*words, ""]):
        if word.startswith("--"):
            value = word.partition("=")[2] or following
            dropping = _name(word) in dropped or (_name(word), value) == ("ckpt-format", FSDP_FORMAT)
        if not dropping:
            kept.append(word)
    return kept


def relaid(dialect: Dialect, words: Sequence[str], job: Job, layout: Layout) -> tuple[list[str], Flags]:
    """What stays of a command, and the flags that then give it this layout."""
    flags, given = dialect.layout_flags(job, layout), {_name(word) for word in words if word.startswith("--")}
    theirs = {name for name in _USERS_CHOICE & given if flags.get(name)}
    if "moe-expert-capacity-factor" in given:  # Padded or not, as the user has it.
        theirs.add("moe-pad-expert-input-to-capacity")
    kept = without_layout_flags(words, (LAYOUT_FLAGS | flags.keys()) - theirs)
    return kept, {name: value for name, value in flags.items() if name not in theirs}


def flag_changes(dialect: Dialect, job: Job, old: Layout, new: Layout) -> list[str]:
    """What to edit in a Megatron script, one flag or variable a line."""
    before, after = (
        {"num-layers": job.model.layers, **dialect.layout_flags(job, layout)} for layout in (old, new)
    )
    changes = []
    for name in {**before, **after}:
        was, now = (as_text({name: flags.get(name)}) for flags in (before, after))
        if was != now:
            was += _OLDER_SPELLING.get(was, "")
            value = now.partition(" ")[2]
            changes.append(
                f"change {was} to {value}" if was and now else f"add {now}" if now else f"remove {was}"
            )
    return changes + environment_changes(dialect, old, new)


def environment_changes(dialect: Dialect, old: Layout, new: Layout) -> list[str]:
    had, needed = dialect.environment(old), dialect.environment(new)
    return [f"export {name}={value}" for name, value in needed.items() if had.get(name) != value]
