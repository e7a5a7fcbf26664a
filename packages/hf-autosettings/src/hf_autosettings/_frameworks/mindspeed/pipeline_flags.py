"""Writes where a pipeline's layers go."""

from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._frameworks.megatron.pipeline_flags import schedule_flags, stage_flags
from hf_autosettings._frameworks.words import Flags
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout


def pipeline_flags(job: Job, layout: Layout) -> Flags:
    if _is_spelt_out(layout):
        return _chunks(job, layout) | schedule_flags(layout)
    flags = stage_flags(job.model, layout)
    return flags | _two_stages(flags, layout) if layout.pp == 2 else flags


def _two_stages(flags: Flags, layout: Layout) -> Flags:
    if flags.get("decoder-first-pipeline-num-layers"):  # With both named, it divides by the 0 stages between.
        return {"decoder-last-pipeline-num-layers": None}
    if (
        "account-for-loss-in-pipeline-split" in flags
    ):  # MindSpeed-LLM would count the chunks without the ends.
        return {
            "num-layers-per-virtual-pipeline-stage": None,
            "num-virtual-stages-per-pipeline-rank": layout.vpp,
        }
    return {}


def _is_spelt_out(layout: Layout) -> bool:
    stated = bool(layout.pipeline_layout) or layout.schedule == "dualpipev"
    return layout.pp > 1 and stated


def empty_slots(job: Job, layout: Layout) -> list[int]:
    """Its chunks are all of one size, so short ones are filled up with layers that do nothing."""
    if not _is_spelt_out(layout):
        return []
    chunks = planned_chunks(job.model, layout)
    if layout.vpp == 1 and all(chunks):  # --num-layer-list does without them.
        return []
    size = max(chunks)
    return [at * size + slot for at, layers in enumerate(chunks) for slot in range(layers, size)]


def _chunks(job: Job, layout: Layout) -> Flags:
    chunks, empty = planned_chunks(job.model, layout), empty_slots(job, layout)
    if layout.vpp == 1 and not empty:
        return {"num-layer-list": ",".join(map(str, chunks))}
    interleaved = layout.vpp > 1 and layout.schedule != "dualpipev"
    padding: Flags = {"num-layers": job.model.layers + len(empty), "noop-layers": ",".join(map(str, empty))}
    return {"num-layers-per-virtual-pipeline-stage": max(chunks) if interleaved else None} | (
        padding if empty else {}
    )
