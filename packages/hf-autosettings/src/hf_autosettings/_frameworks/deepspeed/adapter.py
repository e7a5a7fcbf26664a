"""DeepSpeed. The user's script builds the model, so no flag states it."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from hf_autosettings._frameworks.base import Adapter, Written
from hf_autosettings._frameworks.deepspeed import write
from hf_autosettings._frameworks.deepspeed.read import read_deepspeed
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.words import Flags, as_words
from hf_autosettings._input.files import PathLike
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout


class DeepSpeed(Adapter):
    breadth = 1
    pretrains = False
    reasons: ClassVar[Mapping[str, str | None]] = {
        "attention": "your script chooses it, with attn_implementation",
        "optimizer": "your script must build that optimiser",
    }

    def recognises(self, text: str, path: PathLike) -> bool:
        is_object = (
            bool(re.match(r'\s*\{\s*"', text)) and "arguments" not in text
        )  # A log may start with one.
        return str(path).lower().endswith(".json") or is_object

    def read(self, text: str, path: PathLike, given: Given) -> Setup:
        return read_deepspeed(path, given)

    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        config, peft = write.config(job, layout), write.peft(layout)
        preamble = "".join(
            f"cat > {name} <<'EOF'\n{json.dumps(content, indent=2)}\nEOF\n"
            for name, content in {write.CONFIG_FILE: config, write.PEFT_FILE: peft}.items()
            if content
        )
        return Written("train.py", as_words(write.trainer_flags(job, layout)), preamble, config, peft)

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        return write.notes(layout)
