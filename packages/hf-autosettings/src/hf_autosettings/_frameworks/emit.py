"""A layout as the command that launches it."""

import json
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from hf_autosettings._frameworks import deepspeed, torchtitan
from hf_autosettings._frameworks.megatron import hybrid, mindspeed_llm
from hf_autosettings._frameworks.megatron import layout_flags as megatron
from hf_autosettings._frameworks.megatron.flags import model_flags
from hf_autosettings._frameworks.megatron.notes import notes as megatron_notes
from hf_autosettings._frameworks.megatron.pipeline_flags import empty_slots
from hf_autosettings._frameworks.megatron.setting_flags import kernel_flags
from hf_autosettings._frameworks.notes import requirements, unstated
from hf_autosettings._frameworks.words import as_words
from hf_autosettings._input.errors import InputError
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate
from hf_autosettings._search.rules import broken_rules
from hf_autosettings._spec.layout import Layout

EMITTERS = ("megatron", "mindspeed", "torchtitan", "deepspeed")


@dataclass(frozen=True)
class Emitted:
    framework: str
    arguments: tuple[str, ...]  # For the training script.
    config: dict[str, Any] | None  # DeepSpeed's config, or the fields of a torchtitan recipe.
    command: str  # Shell text with the hf-spawn line.
    notes: tuple[str, ...]


def layout_arguments(job: Job, layout: Layout) -> list[str]:
    writer = torchtitan if job.framework == "torchtitan" else megatron
    return as_words(writer.layout_flags(job, layout))


def emit(job: Job, layout: Layout | Candidate) -> Emitted:
    """For the job's framework. A layout that it cannot run is an error."""
    return emit_for(Problem.of(job), layout.layout if isinstance(layout, Candidate) else layout)


def emit_for(problem: Problem, layout: Layout) -> Emitted:
    job = problem.job
    if job.framework not in EMITTERS:
        raise InputError(
            f"there are no flags to emit for {job.framework}. Plan for one of {', '.join(EMITTERS)}."
        )
    if problems := broken_rules(problem, layout):
        raise InputError(f"{job.framework} cannot run {layout}: {'; '.join(problems)}.")
    return emit_legal(problem, layout)


def emit_legal(problem: Problem, layout: Layout) -> Emitted:
    """For a layout that a search gave, since checking the rules takes longer than the rest."""
    job = problem.job
    preamble, program, arguments, config = _written(job, layout)
    if job.framework == "deepspeed":
        notes = [*deepspeed.notes(layout)]
    elif job.framework == "torchtitan":
        notes = [*torchtitan.notes(job, layout)]
    else:
        notes = [*megatron_notes(problem, layout)]
    if job.framework == "mindspeed":
        notes += mindspeed_llm.notes(job.model, layout, arguments)
    notes += [*requirements(problem, layout), *unstated(job.framework, layout, partial(_written, job))]
    if {"--moe-router-force-load-balancing", "--debug.moe_force_load_balance"}.intersection(arguments):
        notes.append(
            "balanced_routing overrides the router, for benchmarks. Remove its flag to train a model."
        )
    lines = shlex.join(arguments).replace(" --", " \\\n  --")
    command = f"{preamble}{_launcher(job)} {program} \\\n  {lines}"
    if "MASTER_ADDR" in command:
        notes.append("Run the command on every node, with MASTER_ADDR set to the first one's name.")
    return Emitted(job.framework, tuple(arguments), config, command, tuple(notes))


class _Written(NamedTuple):
    preamble: str
    program: str
    arguments: list[str]
    config: dict[str, Any] | None


def _written(job: Job, layout: Layout) -> _Written:
    if job.framework == "deepspeed":
        config = deepspeed.config(job, layout)
        preamble = f"cat > {deepspeed.CONFIG_FILE} <<'EOF'\n{json.dumps(config, indent=2)}\nEOF\n"
        return _Written(preamble, "train.py", as_words(deepspeed.trainer_flags(job, layout)), config)
    if job.framework == "torchtitan":
        return _Written(
            "", "-m torchtitan.train", layout_arguments(job, layout), torchtitan.recipe(job, layout)
        )
    flags = (
        model_flags(job, empty_slots(job, layout))
        | megatron.layout_flags(job, layout)
        | kernel_flags(job, layout)
    )
    preamble = "".join(
        f"export {name}={value}\n" for name, value in megatron.environment(job, layout).items()
    )
    program = hybrid.PROGRAM if hybrid.is_hybrid(job.model, job.framework) else "pretrain_gpt.py"
    return _Written(preamble, program, as_words(flags), None)


def _launcher(job: Job) -> str:
    per_node = max(
        count for count in range(1, min(job.devices_per_host, job.devices) + 1) if job.devices % count == 0
    )
    if per_node == job.devices:
        return f"hf-spawn --nproc-per-node {per_node}"
    meeting = '--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29400"'
    return f"hf-spawn --nnodes {job.devices // per_node} --nproc-per-node {per_node} {meeting}"
