"""What the flags that a script keeps ask of its layout."""

from hf_autosettings._frameworks.megatron.dialect import Demands, Script
from hf_autosettings._frameworks.megatron.kept_flags import of_alibi, of_dispatcher, of_router, of_sizes
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout


def _of_masks(script: Script, job: Job, layout: Layout) -> Demands:
    """Under cp, these need a particular algorithm, mask or padding, which only their user can choose."""
    modes = sorted({"ring", layout.cp_mode}) if layout.cp == 1 else [layout.cp_mode]
    for flag in ("reset-attention-mask", "enable-dsa-indexer", "mtp-num-layers", "sliding-window"):
        if script.get(flag):
            yield "cp", sorted({1, layout.cp}), f"--{flag}"
            yield "cp_mode", modes, f"--{flag}"


def _of_grouped_experts(script: Script, job: Job, layout: Layout) -> Demands:
    if job.model.experts and script.get("moe-grouped-gemm") and not layout.tp_overlap:
        yield "tp_overlap", [False], "--moe-grouped-gemm"


DEMANDS = (of_alibi, _of_masks, of_sizes, of_router, _of_grouped_experts, of_dispatcher)
