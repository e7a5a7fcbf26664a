"""DeepSpeed. The user's script builds the model, so no flag states it."""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from hf_autosettings._frameworks.base import Adapter, Written
from hf_autosettings._frameworks.deepspeed import write
from hf_autosettings._frameworks.deepspeed.read import read_deepspeed
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.trainer import flags
from hf_autosettings._frameworks.words import Flags, as_words, words_in
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout


class DeepSpeed(Adapter):
    breadth = 1
    pretrains = False
    reasons: ClassVar[Mapping[str, str | None]] = flags.REASONS

    def recognises(self, text: str, path: PathLike) -> bool:
        is_object = (
            bool(re.match(r'\s*\{\s*"', text)) and "arguments" not in text
        )  # A log may start with one.
        return str(path).lower().endswith(".json") or is_object

    def read(self, text: str, path: PathLike, given: Given) -> Setup:
        return read_deepspeed(path, given)

    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        if "pure-bf16" in words_in(layout.options):
            raise InputError(
                "DeepSpeed keeps an fp32 copy of the weights. Leave out pure-bf16, or use --emit fsdp."
            )
        # The Trainer refuses a config whose batch or dtype differs from its own.
        arguments = as_words({"deepspeed": write.CONFIG_FILE, **flags.trainer_flags(job, layout)})
        config, peft = write.config(job, layout), flags.peft_config(job, layout)
        files = flags.written_files({write.CONFIG_FILE: config, flags.PEFT_FILE: peft})
        return Written("train.py", arguments, files, config, peft)

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        return [*flags.script_notes(layout), *write.notes(layout)]

    def takes(self, setup: Setup) -> bool:
        return flags.is_on_trainer(setup)
