"""Writes a pipeline's schedule, and where its layers go."""

import re

from hf_autosettings._cost.stages import stage_sizes
from hf_autosettings._frameworks.megatron import hybrid
from hf_autosettings._frameworks.words import Flags
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout
from hf_autosettings._spec.pipeline_layout import read_chunks


def pipeline_flags(job: Job, layout: Layout) -> Flags:
    if hybrid.is_hybrid(job.model):
        flags: Flags = {"hybrid-layer-pattern": hybrid.pattern(job, layout), "hybrid-override-pattern": None}
        return flags | schedule_flags(layout)
    return stage_flags(job.model, layout)


def stage_flags(model: Model, layout: Layout) -> Flags:
    if layout.pp == 1:
        return {}
    if layout.schedule == "zb-v":  # The fork cuts each stage in two by itself.
        return schedule_flags(layout)
    if layout.pipeline_layout:
        return {"pipeline-model-parallel-layout": _unnested(layout.pipeline_layout)} | schedule_flags(layout)
    return _end_stages(model, layout) | schedule_flags(layout)


def schedule_flags(layout: Layout) -> Flags:
    if layout.schedule == "dualpipev":
        return {"schedules-method": "dualpipev"}
    if layout.schedule == "zb-v":
        return {"enable-zero-bubble": True, "zero-bubble-v-schedule": True}
    if layout.schedule in ("zb-1p", "zb-2p"):
        deep = layout.schedule == "zb-2p"
        return {
            "enable-zero-bubble": True,
            "zero-bubble-max-pending-backward": layout.pp * (1 + deep),
            "enable-optimizer-post-validation": deep,  # Else each step ends with all stages in line.
        }
    return {}


def _unnested(text: str) -> str:
    """Megatron expands only one level of brackets."""
    if not re.search(r"\([^)]*\(", text):
        return text
    return f"E{'|'.join('t' * layers + 'm' * mtp for layers, mtp in zip(*read_chunks(text), strict=True))}L"


def _end_stages(model: Model, layout: Layout) -> Flags:
    first, last, vpp = layout.first_stage_layers, layout.last_stage_layers, layout.vpp
    sizes = stage_sizes(model, False, layout.pp, first or 0, last or 0)
    chunk = -(-max(sizes) // vpp)
    if any(size % vpp for size in sizes):
        return {
            "num-layers-per-virtual-pipeline-stage": chunk,
            "account-for-embedding-in-pipeline-split": sizes[0] < chunk * vpp,
            "account-for-loss-in-pipeline-split": sizes[-1] < chunk * vpp,
        }
    if first or last:
        return {
            "decoder-first-pipeline-num-layers": first,
            "decoder-last-pipeline-num-layers": last,
            "num-virtual-stages-per-pipeline-rank": vpp if vpp > 1 else None,
        }
    return {"num-layers-per-virtual-pipeline-stage": chunk if vpp > 1 else None}
