"""A layout as the command that launches it."""

import json
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from hf_autosettings._frameworks.deepspeed import write as deepspeed
from hf_autosettings._frameworks.megatron import hybrid
from hf_autosettings._frameworks.megatron import layout_flags as megatron
from hf_autosettings._frameworks.megatron.arithmetic_flags import Part, arithmetic_parts
from hf_autosettings._frameworks.megatron.flags import inexpressible, model_flags
from hf_autosettings._frameworks.megatron.notes import notes as megatron_notes
from hf_autosettings._frameworks.megatron.pipeline_flags import empty_slots
from hf_autosettings._frameworks.megatron.script_arithmetic import script_parts
from hf_autosettings._frameworks.megatron.setting_flags import kernel_flags
from hf_autosettings._frameworks.mindspeed import layer_specs
from hf_autosettings._frameworks.notes import requirements, unstated
from hf_autosettings._frameworks.torchtitan import write as torchtitan
from hf_autosettings._frameworks.torchtitan.flavors import flavor_of
from hf_autosettings._frameworks.words import Flags, as_words
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.notes import Caution
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate
from hf_autosettings._search.rules import broken_rules
from hf_autosettings._spec.layout import Layout

if TYPE_CHECKING:
    from hf_autosettings._frameworks.setup import Setup

EMITTERS = ("megatron", "mindspeed", "torchtitan", "deepspeed")


@dataclass(frozen=True)
class Emitted:
    framework: str
    arguments: tuple[str, ...]  # For the training script.
    config: dict[str, Any] | None  # DeepSpeed's config, or the fields of a torchtitan recipe.
    command: str  # Shell text with the hf-spawn line.
    notes: tuple[str, ...]
    peft: dict[str, Any] | None = None  # Under DeepSpeed with LoRA: the arguments of `LoraConfig`.


def layout_arguments(job: Job, layout: Layout) -> list[str]:
    writer = torchtitan if job.framework == "torchtitan" else megatron
    return as_words(writer.layout_flags(job, layout))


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
    if framework not in EMITTERS:
        raise InputError(
            f"there are no flags to emit for {framework}. Plan for one of {', '.join(EMITTERS)}."
        )
    parts: list[Part] = ["LoRA"] * (has_adapters and framework in ("megatron", "torchtitan"))
    if framework == "torchtitan":
        flavor, lacking = flavor_of(model, job.seq_len)
        parts += [*lacking, dict(zip(("model.name", "model.flavor"), (flavor or "").split(), strict=False))]
    elif framework != "deepspeed":  # There, the script builds the model.
        parts += inexpressible(model, framework)
        is_config = model.flags is None
        parts += (
            arithmetic_parts(model, framework == "mindspeed")
            if is_config
            else script_parts(model.flags or {}, framework)
        )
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
    job = problem.job
    if layout.mtp_layers and stated.get("position-embedding-type") == "yarn":
        raise InputError(
            "megatron has no MTP layers with YaRN outside latent attention. Leave out --mtp-layers."
        )
    is_per_sequence = stated.get("moe-router-load-balancing-type") == "seq_aux_loss"
    if layout.token_drop and is_per_sequence and job.framework == "mindspeed":
        raise InputError("mindspeed drops no tokens under a loss for each sequence. Leave out --token-drop.")
    said = unstated(job.framework, layout, partial(_written, job, stated))
    return _emitted(problem, layout, _written(job, stated, layout), said)


def emit_script(setup: "Setup", job: Job, old: Layout, new: Layout) -> Emitted:
    """The script's own command, which had the old layout."""
    from hf_autosettings._frameworks.megatron.script_command import script_command

    program, arguments, notes = script_command(setup, job, old, new)
    written = _Written(_exports(job, new), shlex.join(program), arguments, None)
    return _emitted(Problem.of(job), new, written, notes)


def _emitted(problem: Problem, layout: Layout, written: "_Written", more_notes: Iterable[str]) -> Emitted:
    job = problem.job
    preamble, program, arguments, config = written
    if job.framework == "deepspeed":
        notes = [*deepspeed.notes(layout)]
    elif job.framework == "torchtitan":
        notes = [*torchtitan.notes(job, layout)]
    else:
        notes = [*megatron_notes(problem, layout)]
    notes += [*requirements(problem, layout), *more_notes]
    if {"--moe-router-force-load-balancing", "--debug.moe_force_load_balance"}.intersection(arguments):
        notes.append(
            Caution(
                "balanced_routing overrides the router, for benchmarks. Remove its flag to train a model."
            )
        )
    words = (" \\\n " * word.startswith("--") + f" {shlex.quote(word)}" for word in arguments)
    command = f"{preamble}{_launcher(job)} {program}{''.join(words)}"
    peft = deepspeed.peft(layout) if job.framework == "deepspeed" else None
    return Emitted(job.framework, tuple(arguments), config, command, tuple(notes), peft)


class _Written(NamedTuple):
    preamble: str
    program: str
    arguments: list[str]
    config: dict[str, Any] | None


def _written(job: Job, stated: Flags, layout: Layout) -> _Written:
    if job.framework == "deepspeed":
        config = deepspeed.config(job, layout)
        files = {deepspeed.CONFIG_FILE: config, deepspeed.PEFT_FILE: deepspeed.peft(layout)}
        preamble = "".join(
            f"cat > {name} <<'EOF'\n{json.dumps(content, indent=2)}\nEOF\n"
            for name, content in files.items()
            if content
        )
        return _Written(preamble, "train.py", as_words(deepspeed.trainer_flags(job, layout)), config)
    if job.framework == "torchtitan":
        arguments = [*as_words(stated), *layout_arguments(job, layout)]
        return _Written("", "-m torchtitan.train", arguments, torchtitan.recipe(job, layout))
    flags = model_flags(job, empty_slots(job, layout), layout.tp) | stated
    # Beside the sizes, and then once more: a kernel that would change the arithmetic gives way to it.
    flags |= megatron.layout_flags(job, layout) | kernel_flags(job, layout) | stated
    if isinstance(most := flags["max-position-embeddings"], int):  # A script's own may be too few.
        flags["max-position-embeddings"] = max(most, job.seq_len)
    if job.framework == "mindspeed":
        flags |= layer_specs.layer_flags(flags)
    program = hybrid.PROGRAM if hybrid.is_hybrid(job.model, job.framework) else "pretrain_gpt.py"
    return _Written(_exports(job, layout), program, as_words(flags), None)


def _exports(job: Job, layout: Layout) -> str:
    return "".join(f"export {name}={value}\n" for name, value in megatron.environment(job, layout).items())


def _launcher(job: Job) -> str:
    per_node = max(
        count for count in range(1, min(job.devices_per_host, job.devices) + 1) if job.devices % count == 0
    )
    if per_node == job.devices:
        return f"hf-spawn --nproc-per-node {per_node}"
    meeting = '--rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29400"'
    return f"hf-spawn --nnodes {job.devices // per_node} --nproc-per-node {per_node} {meeting}"
