"""MindSpeed, under MindSpeed-LLM."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from hf_autosettings._frameworks.megatron.adapter import Megatron
from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.mindspeed import read
from hf_autosettings._frameworks.mindspeed.kept_flags import DEMANDS
from hf_autosettings._frameworks.mindspeed.layer_specs import layer_flags
from hf_autosettings._frameworks.mindspeed.layout_flags import layout_flags
from hf_autosettings._frameworks.mindspeed.model_flags import SPELLING, model_flags
from hf_autosettings._frameworks.mindspeed.notes import notes
from hf_autosettings._frameworks.mindspeed.setting_flags import kernel_flags
from hf_autosettings._frameworks.words import Flags
from hf_autosettings._input.errors import InputError
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout


class MindSpeed(Megatron):
    breadth = 0
    reasons: ClassVar[Mapping[str, str | None]] = {
        "recompute_modules core_attn": "that is what selective means",
        # Its one flag for both has a note of its own.
        "recompute_modules mlp_act": None,
        "recompute_modules moe_act": None,
    }
    marks = read.MARKS
    arithmetic = read.ARITHMETIC
    own_values = read.OWN_VALUES
    demands = DEMANDS
    spelling = SPELLING
    is_older = True

    def kernels_in(self, args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
        return read.kernels_in(args, model, layout)

    def all_flags(self, job: Job, layout: Layout, stated: Flags) -> Flags:
        if layout.token_drop and stated.get("moe-router-load-balancing-type") == "seq_aux_loss":
            raise InputError(
                "mindspeed drops no tokens under a loss for each sequence. Leave out --token-drop."
            )
        flags = (
            model_flags(job, layout) | stated | layout_flags(job, layout) | kernel_flags(job, layout) | stated
        )
        return flags | layer_flags(flags)

    def environment(self, layout: Layout) -> dict[str, str]:
        """Its own overlap and offload need no variable."""
        return super().environment(replace(layout, ep_overlap=False, offload_layers=0))

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        return notes(problem.job, layout)

    def layout_flags(self, job: Job, layout: Layout) -> Flags:
        return layout_flags(job, layout)

    def trial_environment(self, job: Job, layout: Layout) -> dict[str, str]:
        return {}
