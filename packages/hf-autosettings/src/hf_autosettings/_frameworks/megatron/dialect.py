"""The frameworks that take Megatron-LM's arguments. One reader serves all, since a script may mix their flags."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from hf_autosettings._frameworks.base import Adapter
from hf_autosettings._frameworks.megatron.arguments import Arguments
from hf_autosettings._frameworks.registry import adapters
from hf_autosettings._model.model import Model
from hf_autosettings._search.job import Job
from hf_autosettings._spec.layout import Layout

Script = Mapping[str, Any]  # By flag, without its dashes in front. True is a switch.
Demands = Iterator[tuple[str, list[Any], str]]  # A dimension, its values, and the flag that allows no others.
Demanding = Callable[[Script, Job, Layout], Demands]


class Dialect(Adapter):
    marks: ClassVar[frozenset[str]] = (
        frozenset()
    )  # The arguments that show it, by their names in a namespace.
    # Those of its own that say what a model computes, each with its default if that is not empty: a log lists them all.
    arithmetic: ClassVar[Mapping[str, Any]]
    own_values: ClassVar[re.Pattern[str] | None] = None  # Of shared flags: those that no other dialect takes.
    demands: ClassVar[Sequence[Demanding]]  # Of the flags that a script keeps.

    @abstractmethod
    def environment(self, layout: Layout) -> dict[str, str]: ...

    def exports(self, layout: Layout) -> str:
        return "".join(f"export {name}={value}\n" for name, value in self.environment(layout).items())

    @abstractmethod
    def kernels_in(self, args: Arguments, model: Model, layout: Layout) -> dict[str, Any]:
        """The dimensions that say which kernels these arguments select."""


def dialects() -> list[Dialect]:
    """Megatron-LM's own is the last."""
    return [each for each in adapters() if isinstance(each, Dialect)]


def dialect_of(values: Mapping[str, Any]) -> Dialect:
    return next((each for each in dialects() if any(map(values.get, each.marks))), dialects()[-1])
