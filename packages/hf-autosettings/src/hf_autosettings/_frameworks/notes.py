"""What a command needs, and what it leaves unsaid, under any framework."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from hf_autosettings._frameworks.base import Adapter
from hf_autosettings._frameworks.words import words_in
from hf_autosettings._search.option_notes import installs
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import DIMENSIONS, Layout, options_of

_ALSO_CHECKED = ("attention", "fused_norm", "grad_dtype", "dp_overlap")
_BY_ITSELF = "that is what runs without one"
_REASONS: dict[str, str | None] = {  # As an adapter's, for all frameworks.
    "routing_imbalance": "it describes your data, not the command",
    "mean_document_len": "the plan assumes that your loader packs documents, and that attention stops at their ends",
    "balanced_routing": "the plan assumes that any router spreads its tokens evenly",
    "schedule 1f1b": _BY_ITSELF,
    "schedule interleaved-1f1b": _BY_ITSELF,
    "optimizer adamw": _BY_ITSELF,
    "recompute_modules per-op": "that is what selective means",
    "zero_group": "the state is sharded over all replicas already",
    "fused_loss": None,
    "lengths": "it describes your data, not the command",
    "stack hf-trainer": None,
    "stack": "the command is not that program's",
    "lora_targets": "the matmuls that share an input have one adapter",
}


def requirements(adapter: Adapter, problem: Problem, layout: Layout) -> Iterator[str]:
    yield from installs(problem, layout)
    if layout.pipeline_layout and (layout.first_stage_layers or layout.last_stage_layers):
        yield "pipeline_layout places the layers, whatever first_stage_layers and last_stage_layers say."
    fp16 = layout.dtype == "fp16"
    if layout.grad_dtype == ("bf16" if fp16 else "fp16") and adapter.grads_follow_weights:
        yield f"16-bit gradients have the weights' dtype, so they are not in {layout.grad_dtype}."


def unstated(adapter: Adapter, layout: Layout, write: Callable[[Layout], object]) -> Iterator[str]:
    """Names each value without which the command would be the same, so that a new dimension cannot go unseen."""
    command, reasons = write(layout), {**_REASONS, **adapter.reasons}
    for name in (*_ALSO_CHECKED, *options_of(layout)):
        value, default = getattr(layout, name), DIMENSIONS[name].default
        without = {str(int(value) if isinstance(value, bool) else value): default} if value != default else {}
        if name in ("kernels_off", "recompute_modules", "options"):
            words = words_in(value)
            without = {word: " ".join(other for other in words if other != word) for word in words}
        for shown, rest in without.items():
            reason = reasons.get(f"{name} {shown}", reasons.get(name, ""))
            if reason is not None and write(replace(layout, **{name: rest})) == command:
                yield f"No flag states {name} {shown}{reason and f': {reason}'}."
