"""What a user should know about a layout that offloads or fine-tunes."""

from collections.abc import Iterator

from hf_autosettings._input.notes import Caution
from hf_autosettings._model.eager_family import eager_family
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate


def tuning_notes(problem: Problem, pick: Candidate) -> Iterator[str]:
    layout, model = pick.layout, problem.job.model
    if pick.host_gib >= 0.05:
        yield f"What is offloaded takes {pick.host_gib:.1f} GiB of each host's memory."
    if layout.lengths == "varied":
        yield "The figures are for sequences of the full length. Steps with shorter ones are faster."
    if layout.lengths == "packed-documents" and not layout.mean_document_len:
        yield "Attention is costed over whole sequences. Give --mean-document-len for its real time."
    if layout.lora_rank and layout.quantization == "none" and model.config.get("quantization_config"):
        yield Caution(
            "The model's config is of quantised weights. The figures are for 16 bits: give --quantization."
        )
    if not (layout.stack and problem.framework.usual_stack):
        return
    family = eager_family(model)
    if family.lacks_sdpa and layout.attention == "flash":
        yield Caution(
            f"transformers runs {model.name} with unfused attention, unless your script asks for FlashAttention. "
            "If it does not, give --attention unfused."
        )
    if not family.checked:
        yield f"What transformers saves in the layers of {model.name} is estimated from similar families."
