"""What a command needs, and what it leaves unsaid, under any framework."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from hf_autosettings._frameworks.words import words_in
from hf_autosettings._search.option_notes import installs
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import DIMENSIONS, Layout, options_of

_OLDER = ("attention", "fused_norm", "grad_dtype", "dp_overlap")
_IN_THE_DATA = "it describes your data, not the command"
_BY_ITSELF = "that is what runs without one"
# By dimension, with or without its value; and by framework, or for all.
_REASONS = {
    ("", "routing_imbalance"): _IN_THE_DATA,
    (
        "",
        "mean_document_len",
    ): "the plan assumes that your loader packs documents, and that attention stops at their ends",
    ("", "balanced_routing"): "the plan assumes that any router spreads its tokens evenly",
    ("", "schedule 1f1b"): _BY_ITSELF,
    ("", "schedule interleaved-1f1b"): _BY_ITSELF,
    ("", "optimizer adamw"): _BY_ITSELF,
    ("", "recompute_modules per-op"): "that is what selective means",
    ("", "zero_group"): "the state is sharded over all replicas already",
    ("megatron", "fused_norm"): "Transformer Engine's norms are always fused",
    ("mindspeed", "recompute_modules core_attn"): "that is what selective means",
    ("deepspeed", "attention"): "your script chooses it, with attn_implementation",
    ("deepspeed", "optimizer"): "your script must build that optimiser",
}


def requirements(problem: Problem, layout: Layout) -> Iterator[str]:
    yield from installs(problem, layout)
    if layout.pipeline_layout and (layout.first_stage_layers or layout.last_stage_layers):
        yield "pipeline_layout places the layers, whatever first_stage_layers and last_stage_layers say."
    fp16 = layout.dtype == "fp16"
    if layout.grad_dtype == ("bf16" if fp16 else "fp16") and problem.framework.name != "torchtitan":
        yield f"16-bit gradients have the weights' dtype, so they are not in {layout.grad_dtype}."


def unstated(framework: str, layout: Layout, write: Callable[[Layout], object]) -> Iterator[str]:
    """Names each value without which the command would be the same, so that a new dimension cannot go unseen."""
    command = write(layout)
    for name in (*_OLDER, *options_of(layout)):
        value, default = getattr(layout, name), DIMENSIONS[name].default
        without = {str(int(value) if isinstance(value, bool) else value): default} if value != default else {}
        if name in ("kernels_off", "recompute_modules"):
            words = words_in(value)
            without = {word: " ".join(other for other in words if other != word) for word in words}
        for shown, rest in without.items():
            if write(replace(layout, **{name: rest})) == command and not _is_covered(framework, name, shown):
                keys = [(who, what) for what in (f"{name} {shown}", name) for who in (framework, "")]
                reason = next((f": {_REASONS[key]}" for key in keys if key in _REASONS), "")
                yield f"No flag states {name} {shown}{reason}."


def _is_covered(framework: str, name: str, shown: str) -> bool:
    """The usual loss needs no word, and MindSpeed's one flag for both activations has a note of its own."""
    if name == "fused_loss":
        return True
    return framework == "mindspeed" and name == "recompute_modules" and shown in ("mlp_act", "moe_act")
