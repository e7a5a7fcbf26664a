"""What the flags that a script keeps ask of its layout, and which of them cannot outlast a change."""

from collections.abc import Callable, Sequence

from hf_autosettings._frameworks.megatron.dialect import Demanding, Demands, Script
from hf_autosettings._frameworks.words import names
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

_OF_TRANSFORMER_ENGINE = ("tp_overlap", "cp", "cuda_graphs", "ep_overlap", "recompute_modules")


def _any_of(*flags: str) -> Callable[[Script], bool]:
    return lambda script: any(script.get(flag) for flag in flags)


def _is_above_one(flag: str) -> Callable[[Script], bool]:
    return lambda script: script.get(flag, 1) != 1


_is_interleaved = _any_of("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank")
# Flags that only tune another, and what the parsers demand beside them. One may depend on those above it.
_TUNING: dict[frozenset[str], Callable[[Script], bool]] = {
    names("mla-up-proj-tp-overlap"): _any_of("sequence-parallel"),
    names("recompute-mla-up-proj"): _any_of("mla-up-proj-tp-overlap"),
    names("mla-swap-core-attn-out"): lambda script: bool(
        script.get("moe-fb-overlap") and script.get("schedules-method")
    ),
    names("moe-unperm2-mem-optim-swap balanced-moe-experts"): _any_of("moe-fb-overlap"),
    names("moe-zero-memory"): _any_of("moe-fb-overlap", "moe-alltoall-overlap-comm"),
    names("moe-zero-memory-num-layers"): _any_of("moe-zero-memory"),
    names("moe-shared-expert-overlap"): lambda script: script.get("moe-token-dispatcher-type") != "allgather",
    names("overlap-param-gather"): lambda script: bool(
        script.get("overlap-grad-reduce") and script.get("use-distributed-optimizer")
    ),
    names("reset-bucket-group-order"): _any_of("overlap-param-gather"),
    names("overlap-param-gather-with-optimizer-step"): lambda script: (
        bool(script.get("overlap-param-gather")) and _is_interleaved(script)
    ),
    names("defer-embedding-wgrad-compute wgrad-deferral-limit"): _is_above_one(
        "pipeline-model-parallel-size"
    ),
    names("overlap-p2p-communication-warmup-flush"): _is_interleaved,
    names("no-overlap-p2p-communication"): lambda script: (
        not _is_interleaved(script) or script.get("pipeline-model-parallel-size") != 2
    ),
    names("distribute-saved-activations"): lambda script: (
        script.get("recompute-granularity") == "full"
        and _is_above_one("tensor-model-parallel-size")(script)
        and not script.get("sequence-parallel")
    ),
}


def orphans(script: Script) -> list[str]:
    """The flags that have lost what they tune."""
    left = dict(script)
    for flags, is_in_place in _TUNING.items():
        if not is_in_place(left):
            left = {name: value for name, value in left.items() if name not in flags}
    return [name for name in script if name not in left]


def of_alibi(script: Script, job: Job, layout: Layout) -> Demands:
    if script.get("position-embedding-type") == "alibi":
        yield "cp", [1], "--position-embedding-type alibi"


def of_sizes(script: Script, job: Job, layout: Layout) -> Demands:
    if script.get("tp-2d"):  # --tp-x and --tp-y factor tp.
        for name in ("tp", "cp", "ep", "sequence_parallel"):
            yield name, [getattr(layout, name)], "--tp-2d"
    if isinstance(dense := script.get("first-k-dense-replace"), int) and dense > 0:
        layers = job.model.layers
        stages = [pp for pp in range(1, layers + 1) if pp in (1, layout.pp) or layers // pp > dense]
        yield "pp", stages, "--first-k-dense-replace"


def _of_libraries(script: Script, job: Job, layout: Layout) -> Demands:
    for flag in ("--transformer-impl local", "--use-legacy-models"):
        name, _, value = flag[2:].partition(" ")
        if script.get(name) == (value or True):
            yield from ((name, [getattr(layout, name)], flag) for name in _OF_TRANSFORMER_ENGINE)
    if job.model.experts and script.get("moe-token-dispatcher-type") != "flex":  # It needs DeepEP.
        yield "moe_dispatcher", sorted({"alltoall", layout.moe_dispatcher}), "lack of DeepEP's flags"


def _of_optimizer(script: Script, job: Job, layout: Layout) -> Demands:
    if script.get("use-precision-aware-optimizer"):  # It is a part of the distributed optimiser.
        yield "zero", sorted({1, layout.zero} - {0}), "--use-precision-aware-optimizer"


def of_router(script: Script, job: Job, layout: Layout) -> Demands:
    if not (experts := job.model.experts):
        return
    if script.get("fix-router"):
        yield "ep", [ep for ep in range(2, experts.count + 1) if experts.count % ep == 0], "--fix-router"
    if script.get("moe-router-load-balancing-type") == "group_limited_greedy":  # Each device is a group.
        for name in ("tp", "ep", "etp") if script.get("moe-tp-extend-ep") else ("ep",):
            yield name, [getattr(layout, name)], "--moe-router-load-balancing-type group_limited_greedy"


def of_dispatcher(script: Script, job: Job, layout: Layout) -> Demands:
    is_older = script.get("moe-token-dispatcher-type") == "alltoall_seq"
    if job.model.experts and is_older and not script.get("moe-tp-extend-ep"):
        yield "etp", [None], "--moe-token-dispatcher-type alltoall_seq"


DEMANDS: Sequence[Demanding] = (of_alibi, of_sizes, _of_libraries, _of_optimizer, of_router, of_dispatcher)
