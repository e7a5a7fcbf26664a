"""What a user must know before running a MindSpeed command."""

from collections.abc import Iterator
from dataclasses import replace

from hf_autosettings._frameworks.megatron.notes import arithmetic_notes
from hf_autosettings._frameworks.mindspeed.layout_flags import layout_flags
from hf_autosettings._frameworks.words import words_in
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout


def notes(job: Job, layout: Layout) -> Iterator[str]:
    model = job.model
    yield from arithmetic_notes(job, layout)
    if layout.lora_rank:
        yield "LoRA needs peft, and a --lora-alpha."
    flags = layout_flags(job, layout)
    if (
        layout_flags(job, replace(layout, layers_impl="mcore"))["overlap-param-gather"]
        != flags["overlap-param-gather"]
    ):
        yield (
            "Legacy layers no longer take --overlap-param-gather, which the plan counts on. "
            "To plan without it, add param_gather_overlap to --kernels-off."
        )
    if "use-ascend-coc" in flags:
        yield "tp_overlap is CoC here, since MindSpeed-LLM refuses MC2 beside grouped experts. It is costed as MC2."
    if layout.optimizer == "muon":
        yield "--optimizer muon needs MindSpeed 26.1 or later."
    if layout.pipeline_layout and layout.mtp_layers:
        yield "MindSpeed puts the MTP layers beside the loss, wherever pipeline_layout has them."
    named = {"mlp_act", "moe_act"}.intersection(words_in(layout.recompute_modules))
    present = {
        word for word, block in (("mlp_act", model.stack.find(Mlp)), ("moe_act", model.experts)) if block
    }
    if named and named != present:
        yield (
            f"--recompute-activation-function covers {' and '.join(sorted(present)) or 'nothing'} in this model, "
            f"and the plan counts {' and '.join(sorted(named))}."
        )
