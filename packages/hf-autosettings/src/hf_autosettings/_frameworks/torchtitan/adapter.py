"""torchtitan."""

from collections.abc import Iterable

from hf_autosettings._frameworks.base import Adapter, Written
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.torchtitan import read_log, write
from hf_autosettings._frameworks.torchtitan.flavors import flavor_of
from hf_autosettings._frameworks.torchtitan.keys import FLAG, is_toml
from hf_autosettings._frameworks.torchtitan.read import read_torchtitan
from hf_autosettings._frameworks.words import Flags, Part, as_words
from hf_autosettings._input.files import MIB, PathLike
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import Layout


class Torchtitan(Adapter):
    breadth = 1
    balancing_flag = "--debug.moe_force_load_balance"
    grads_follow_weights = False

    def recognises(self, text: str, path: PathLike) -> bool:
        return is_toml(path) or (len(text) <= MIB and bool(FLAG.search(text)))

    def read(self, text: str, path: PathLike, given: Given) -> Setup:
        return read_torchtitan(text, path, given)

    def read_log(self, text: str, path: PathLike, given: Given) -> Setup | None:
        return read_log.read_setup(text, path, given.model) if read_log.is_torchtitans(text) else None

    def model_parts(self, job: Job) -> Iterable[Part]:
        flavor, lacking = flavor_of(job.model, job.seq_len)
        return [*lacking, dict(zip(("model.name", "model.flavor"), (flavor or "").split(), strict=False))]

    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        arguments = as_words(stated | write.layout_flags(job, layout))
        return Written("-m torchtitan.train", arguments, config=write.recipe(job, layout))

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        return write.notes(problem.job, layout)

    def layout_flags(self, job: Job, layout: Layout) -> Flags:
        return write.layout_flags(job, layout)
