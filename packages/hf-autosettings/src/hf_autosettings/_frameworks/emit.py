"""A layout as the command that launches it."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hf_autosettings._frameworks.base import Adapter, Rewriter, Written
from hf_autosettings._frameworks.notes import requirements, unstated
from hf_autosettings._frameworks.registry import adapter_named, find_adapter, usual_adapter
from hf_autosettings._frameworks.words import Flags, Part, as_words
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.notes import Caution
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate
from hf_autosettings._search.rules import broken_rules
from hf_autosettings._spec.framework import load_framework
from hf_autosettings._spec.layout import Layout


@dataclass(frozen=True)
class Emitted:
    framework: str
    arguments: tuple[str, ...]  # For the training script.
    config: dict[str, Any] | None  # DeepSpeed's or Accelerate's config, or the fields of a torchtitan recipe.
    command: str  # Shell text with the launcher's line.
    notes: tuple[str, ...]
    peft: dict[str, Any] | None = None  # Under DeepSpeed or FSDP with LoRA: the arguments of `LoraConfig`.


def layout_arguments(job: Job, layout: Layout) -> list[str]:
    """A framework without flags of its own gets the usual ones, for a script that reads those."""
    adapter = find_adapter(job.framework)
    return as_words(
        (adapter and adapter.layout_flags(job, layout)) or usual_adapter().layout_flags(job, layout)
    )


def emit(job: Job, layout: Layout | Candidate) -> Emitted:
    """For the job's framework. A model that it cannot state, or a layout that it cannot run, is an error."""
    problem, layout = Problem.of(job), layout.layout if isinstance(layout, Candidate) else layout
    stated = statement_of(job, bool(layout.lora_rank))
    if problems := broken_rules(problem, layout):
        raise InputError(f"{job.framework} cannot run {layout}: {'; '.join(problems)}.")
    return emit_legal(problem, layout, stated)


def statement_of(job: Job, has_adapters: bool) -> Flags:
    """The flags that say what the model computes. Raises if a command would train another model."""
    model, framework = job.model, job.framework
    parts: list[Part] = ["LoRA"] * (has_adapters and "lora_rank" in load_framework(framework).without_flags)
    parts += adapter_named(framework).model_parts(job)
    if missing := [part for part in parts if isinstance(part, str)]:
        alone = " For the language model alone, give its text_config as the model." * bool(model.vision)
        raise InputError(
            f"a {framework} command would not train {model.name}, since no flag that we know states "
            f"{'; '.join(missing)}. Leave out --emit to get the layout for your own script, "
            f"or use --emit deepspeed, under which transformers builds the model.{alone}"
        )
    return {name: value for part in parts if isinstance(part, dict) for name, value in part.items()}


def emit_legal(problem: Problem, layout: Layout, stated: Flags) -> Emitted:
    """For a layout that a search gave, since checking the rules takes longer than the rest."""
    adapter = adapter_named(problem.job.framework)
    write = partial(adapter.write, problem.job, stated=stated)
    return _emitted(adapter, problem, layout, write(layout), unstated(adapter, layout, write))


def emit_script(rewrite: Rewriter, job: Job, old: Layout, new: Layout) -> Emitted:
    """A script's own command, which had the old layout."""
    return _emitted(adapter_named(job.framework), Problem.of(job), new, *rewrite(old, new))


def _emitted(
    adapter: Adapter, problem: Problem, layout: Layout, written: Written, more_notes: Iterable[str]
) -> Emitted:
    notes = [*adapter.notes(problem, layout), *requirements(adapter, problem, layout), *more_notes]
    if adapter.balancing_flag in written.arguments:
        notes.append(
            Caution(
                "balanced_routing overrides the router, for benchmarks. Remove its flag to train a model."
            )
        )
    words = (" \\\n " * word.startswith("--") + f" {shlex.quote(word)}" for word in written.arguments)
    command = (
        f"{written.preamble}{written.launcher or _launcher(problem.job)} {written.program}{''.join(words)}"
    )
    return Emitted(
        adapter.name, tuple(written.arguments), written.config, command, tuple(notes), written.peft
    )


def _launcher(job: Job) -> str:
    per_node = job.ranks_per_launcher
    if per_node == job.devices:
        return f"hf-spawn --nproc-per-node {per_node}"
    meeting = '--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29400"'
    return f"hf-spawn --nnodes {job.devices // per_node} --nproc-per-node {per_node} {meeting}"
