"""Megatron-LM."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from hf_autosettings._frameworks.base import Rewriter, Written
from hf_autosettings._frameworks.megatron import advice, hybrid
from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.megatron.arithmetic_flags import SPELLING, Spelling, arithmetic_parts
from hf_autosettings._frameworks.megatron.dialect import Dialect, dialects
from hf_autosettings._frameworks.megatron.edits import relaid
from hf_autosettings._frameworks.megatron.flags import inexpressible, model_flags
from hf_autosettings._frameworks.megatron.kept_flags import DEMANDS
from hf_autosettings._frameworks.megatron.layout_flags import environment, layout_flags
from hf_autosettings._frameworks.megatron.notes import notes
from hf_autosettings._frameworks.megatron.read_kernels import kernels_in
from hf_autosettings._frameworks.megatron.script import DUMP_MARKS, read_megatron
from hf_autosettings._frameworks.megatron.script_arithmetic import ARITHMETIC, script_parts
from hf_autosettings._frameworks.megatron.script_command import keeps_command, script_command
from hf_autosettings._frameworks.megatron.setting_flags import kernel_flags
from hf_autosettings._frameworks.megatron.swift import read_swift
from hf_autosettings._frameworks.setup import Given, Setup, noting_unused
from hf_autosettings._frameworks.trainer.source import runs_megatron
from hf_autosettings._frameworks.words import Flags, Part, as_words
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike
from hf_autosettings._model.model import Model
from hf_autosettings._search.explain import Explanation, explain
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Plan
from hf_autosettings._spec.layout import Layout


class Megatron(Dialect):
    breadth = 2
    balancing_flag = "--moe-router-force-load-balancing"
    reasons: ClassVar[Mapping[str, str | None]] = {
        "fused_norm": "Transformer Engine's norms are always fused"
    }
    arithmetic = ARITHMETIC
    demands = DEMANDS
    spelling: ClassVar[Spelling] = SPELLING
    is_older: ClassVar[bool] = False  # It patches a release without hybrids and the newer kinds of attention.

    def recognises(self, text: str, path: PathLike) -> bool:
        return not self.marks  # The reader finds a dialect's marks.

    def read(self, text: str, path: PathLike, given: Given) -> Setup:
        return (read_swift if runs_megatron(text, path) else read_megatron)(text, path, given)

    def read_log(self, text: str, path: PathLike, given: Given) -> Setup | None:
        has_dump = self.recognises(text, path) and any(mark in text for mark in DUMP_MARKS)
        return noting_unused(partial(self.read, text, path), given) if has_dump else None

    def kernels_in(self, args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
        return kernels_in(args, model, layout)

    def model_parts(self, job: Job) -> Iterable[Part]:
        model = job.model
        yield from inexpressible(model, self.is_older)
        yield from (
            arithmetic_parts(model, self.spelling) if model.flags is None else script_parts(model.flags, self)
        )

    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        if layout.mtp_layers and stated.get("position-embedding-type") == "yarn":
            raise InputError(
                "megatron has no MTP layers with YaRN outside latent attention. Leave out --mtp-layers."
            )
        flags = self.all_flags(job, layout, stated)
        if isinstance(most := flags["max-position-embeddings"], int):  # A script's own may be too few.
            flags["max-position-embeddings"] = max(most, job.seq_len)
        program = hybrid.PROGRAM if "hybrid-layer-pattern" in flags else "pretrain_gpt.py"
        return Written(program, as_words(flags), self.exports(layout))

    def all_flags(self, job: Job, layout: Layout, stated: Flags) -> Flags:
        """`stated` stands beside the sizes, and once more: a kernel that would change the arithmetic gives way."""
        return (
            model_flags(job, layout.tp)
            | stated
            | layout_flags(job, layout)
            | kernel_flags(job, layout)
            | stated
        )

    def environment(self, layout: Layout) -> dict[str, str]:
        return environment(layout)

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        return notes(problem, layout)

    def layout_flags(self, job: Job, layout: Layout) -> Flags:
        return layout_flags(job, layout)

    def trial_command(self, words: Sequence[str], job: Job, layout: Layout) -> list[str]:
        # The job may differ from what the command says, as it does when `profile` shrinks the batch and depth.
        # Megatron takes only one of its two flags for the length, and by default logs one step in 100.
        by_encoder = any(word.startswith("--encoder-seq-length") for word in words)
        kept, flags = relaid(self, words, job, layout)
        flags["log-interval"] = 1
        flags["encoder-seq-length" if by_encoder else "seq-length"] = job.seq_len
        flags["global-batch-size"] = job.global_batch
        flags.setdefault("num-layers", job.model.layers)  # MindSpeed's empty slots count too.
        return [*kept, *as_words(flags)]

    def trial_environment(self, job: Job, layout: Layout) -> dict[str, str]:
        return self.environment(layout)  # Without these it refuses the layout.

    def takes(self, setup: Setup) -> bool:
        return setup.framework in (None, *(each.name for each in dialects()))

    def limits(
        self, job: Job, layout: Layout, flags: Mapping[str, Any]
    ) -> tuple[dict[str, list[Any]], list[str]]:
        return advice.limits(self, job, layout, flags)

    def compare(self, setup: Setup, plan: Plan) -> tuple[Explanation, list[str]]:
        job, best = plan.job, next(iter(plan.layouts), None)
        planned = next((each for each in dialects() if each.name == job.framework), None)
        theirs = job if planned else replace(job, framework=self.name)
        yours = explain(theirs, setup.layout_on(job.devices), against=best)
        return yours, advice.changes(planned, job, yours, best, setup.flags) if planned and best else []

    def rewriter(self, setup: Setup, job: Job) -> Rewriter | None:
        if setup.editing:
            raise InputError(
                "the script fine-tunes with ms-swift, and a command written anew would pre-train. "
                "Leave out --emit, and make the edits that are listed."
            )
        return partial(script_command, self, setup, job) if keeps_command(self, setup, job) else None
