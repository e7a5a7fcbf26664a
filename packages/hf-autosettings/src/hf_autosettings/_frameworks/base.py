"""All that the planner asks of a framework, beyond the data in its `spec.json`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.words import Flags, Part
from hf_autosettings._input.files import PathLike
from hf_autosettings._search.explain import Explanation, explain
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Plan
from hf_autosettings._spec.layout import Layout


class Written(NamedTuple):
    """A command, without its launcher."""

    program: str
    arguments: list[str]
    preamble: str = ""  # Lines of shell that come before it.
    config: dict[str, Any] | None = None
    peft: dict[str, Any] | None = None
    launcher: str = ""  # In place of hf-spawn, where that one reads the config.


# From a script's layout and a new one, to its own command with the new one, and notes.
Rewriter = Callable[[Layout, Layout], tuple[Written, list[str]]]


@dataclass(frozen=True)
class Adapter(ABC):
    """A framework's folder has one subclass, in `adapter.py`. Only the abstract methods are required."""

    name: str  # The folder's.

    # Adapters are asked for a file in this order: 0 knows its own, 1 takes all of a suffix, and 2 takes any.
    breadth: ClassVar[int] = 0
    # Why no flag states a dimension, by its name with or without a value. None says that it needs no note.
    reasons: ClassVar[Mapping[str, str | None]] = {}
    balancing_flag: ClassVar[str | None] = None  # It forces even routing.
    grads_follow_weights: ClassVar[bool] = True  # 16-bit gradients have the weights' dtype.
    pretrains: ClassVar[bool] = True  # Else its command runs the user's own program, which may fine-tune.

    # Reading.

    @abstractmethod
    def recognises(self, text: str, path: PathLike) -> bool:
        """Whether `read` is for this file."""

    @abstractmethod
    def read(self, text: str, path: PathLike, given: Given) -> Setup: ...

    def read_log(self, text: str, path: PathLike, given: Given) -> Setup | None:
        """What ran last, if the training log is this framework's."""
        return None

    # Writing.

    def model_parts(self, job: Job) -> Iterable[Part]:
        """The flags that say what the model computes, and the name of each part that none states."""
        return ()

    @abstractmethod
    def write(self, job: Job, layout: Layout, stated: Flags) -> Written:
        """`stated` has the flags of `model_parts`."""

    def notes(self, problem: Problem, layout: Layout) -> Iterable[str]:
        """What a user must know before running the command."""
        return ()

    # Trials.

    def layout_flags(self, job: Job, layout: Layout) -> Flags:
        """What `{flags}` stands for."""
        return {}

    def trial_command(self, words: Sequence[str], job: Job, layout: Layout) -> list[str]:
        """A user's command that has no placeholders, made to run the layout."""
        return list(words)

    def trial_environment(self, job: Job, layout: Layout) -> dict[str, str]:
        return {}

    # Planning from a user's script.

    def takes(self, setup: Setup) -> bool:
        """Whether the script's numerics and kernels mean the same here."""
        return setup.framework == self.name

    def limits(
        self, job: Job, layout: Layout, flags: Mapping[str, Any]
    ) -> tuple[dict[str, list[Any]], list[str]]:
        """Pins that keep a search to what the script's other flags allow, and a note for each such flag."""
        return {}, []

    def compare(self, setup: Setup, plan: Plan) -> tuple[Explanation, list[str]]:
        """The layout of a script of this framework's, and the edits that lead from it to the plan's best."""
        job = replace(plan.job, framework=self.name)
        return explain(job, setup.layout_on(job.devices)), []

    def rewriter(self, setup: Setup, job: Job) -> Rewriter | None:
        """None unless a script of this framework's can keep its own command for the job."""
        return None
