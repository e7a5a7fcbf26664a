"""A hybrid, whose layers hold one block each. One flag gives their kinds and their places in the pipeline."""

from itertools import accumulate, pairwise

from hf_autosettings._frameworks.chunks import planned_chunks
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.mamba import Mamba
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.model import Model
from hf_autosettings._model.stack import Blocks
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

PROGRAM = "pretrain_hybrid.py"
SPEC = ("megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec")
_SYMBOLS = {Mamba: "M", Attention: "*", Mlp: "-", Experts: "E"}


def _symbols(blocks: Blocks) -> str:
    return "".join(_SYMBOLS.get(type(block), "") for block in blocks)


def is_hybrid(model: Model) -> bool:
    """Whether it has Mamba layers, and the flag can state the rest."""
    kinds = model.stack.kinds
    known = all(type(block) in (*_SYMBOLS, Residuals) for blocks in kinds for block in blocks)
    single = all(len(_symbols(blocks)) == 1 for blocks in kinds)
    return known and single and model.stack.find(Mamba) is not None


def pattern(job: Job, layout: Layout) -> str:
    stack = job.model.stack
    layers = "".join(_symbols(stack.kinds[kind]) for kind in stack.kind_of_layer)
    ends = [0, *accumulate(planned_chunks(job.model, layout))]
    main = "|".join(layers[start:end] for start, end in pairwise(ends))
    return "/".join([main, *[_symbols(job.model.mtp)] * layout.mtp_layers])
