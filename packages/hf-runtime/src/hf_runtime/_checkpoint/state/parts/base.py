"""The seam for a kind of object in `state`, and the kinds that need no more than a few lines."""

import inspect
import random
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, tree
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import Path, dotted
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError


class Siblings(Protocol):
    """What a part may know of the rest of `state`."""

    parts: dict[Path, "Part"]
    warnings: list[str]
    restored: list[Any]
    displaced: set[Path]

    @property
    def trained(self) -> dict[Any, bool]: ...
    @property
    def has_deepspeed(self) -> bool: ...
    def is_parameter(self, value: Any) -> bool: ...
    def is_in_a_model(self, parameter: torch.Tensor) -> bool: ...
    def names_of(self, parameter: torch.Tensor) -> list[str]: ...
    def names_in(self, model: "Part", name: str) -> list[str]: ...
    def schedules(self, optimizer: Any) -> bool: ...


class Part:
    """One object of the user's, for the length of one save or restore."""

    converts = False
    """Whether a saved tensor of another dtype is converted to the live one, or handed over as it was."""
    load_order: float = 1

    reads_in_place = True
    """Whether tensors are read into the live ones, or into new ones like them."""
    reads_to_host = False
    """Whether those new ones wait in host memory."""

    def __init__(self, live: Any, path: Path, state: Siblings) -> None:
        self.live, self.path, self.state = live, path, state

    @staticmethod
    def handles(value: Any) -> bool:
        raise NotImplementedError

    def check(self) -> None:
        """Refuses what could never be restored, as far as that shows without a call of `state_dict`."""

    def starts(self) -> None:
        """The job starts, and has not used it yet."""

    def loss(self) -> str | None:
        """Why no resume could find its position in the data, with the fix."""
        return None

    @cached_property
    def current(self) -> Any:
        """Its state now, as a tree whose tensors are the live ones."""
        raise NotImplementedError

    def capture(self) -> Any:
        """What to save. Refuses what could not be restored."""
        return self.current

    def facts(self) -> dict[str, Any]:
        """Plain values that a restore needs beside the state."""
        return {}

    def parameters(self) -> Iterator[torch.Tensor]:
        """Those that must be finite, in whichever part they are saved."""
        return iter(())

    def choose(self, source: Source) -> Any:
        """The outline of what `load` will get. Refuses what does not fit, and changes nothing."""
        return source.value(self.path, holds_weights=False)

    def existing(self, inner: Path) -> Any:
        """The live tensor that the one at `inner`, in what `choose` returned, can be read into."""
        return tree.at(self.current, inner)

    def pattern(self, inner: Path) -> Any:
        """Without such a tensor, one whose sharding and device a new one should follow."""
        return None

    def load(self, saved: Any) -> None:
        raise NotImplementedError

    def refuse(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{dotted(self.path)} {reason}")


class Generator(Part):
    @staticmethod
    def handles(value: Any) -> bool:
        return isinstance(value, torch.Generator | random.Random) or hasattr(type(value), "bit_generator")

    @cached_property
    def current(self) -> Any:
        return self.state_of(self.live)

    def load(self, saved: Any) -> None:
        self.put(self.live, saved)

    @staticmethod
    def state_of(generator: Any) -> Any:
        if isinstance(generator, random.Random):
            return generator.getstate()
        return generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state

    @staticmethod
    def put(generator: Any, saved: Any) -> None:
        if isinstance(generator, random.Random):
            generator.setstate(saved)
        elif hasattr(generator, "set_state"):
            generator.set_state(saved)
        else:
            generator.bit_generator.state = saved


class Stateful(Part):
    """Anything else with `state_dict` and `load_state_dict`."""

    load_order: float = 2  # a scheduler may read its optimiser

    @staticmethod
    def handles(value: Any) -> bool:
        return attributes.has_state_dict(value)

    @cached_property
    def current(self) -> Any:
        saved = self.live.state_dict()
        return dict(saved) if saved is self.live else saved

    def check(self) -> None:
        try:
            inspect.signature(self.live.load_state_dict).bind(None)
        except TypeError as error:
            raise self.refuse(
                f"could never be restored, since its load_state_dict takes more than the state ({error}). "
                "Wrap it in an object whose method takes only that"
            ) from None
        except ValueError:  # a native method may have no signature
            pass

    def parameters(self) -> Iterator[torch.Tensor]:
        for value in holdings(self.live, torch.nn.Module, torch.optim.Optimizer):
            if isinstance(value, torch.nn.Module):
                yield from value.parameters()
            else:
                yield from (parameter for group in value.param_groups for parameter in group["params"])

    @cached_property
    def reads_in_place(self) -> bool:  # type: ignore[override]
        """Only weights are too large to hold twice. Other loaders may clear their tensors before they copy."""
        return any(True for _ in self.parameters())

    def choose(self, source: Source) -> Any:
        saved = source.value(self.path, holds_weights=self.reads_in_place)
        for inner, leaf in tree.leaves(self.current):
            if self.state.is_parameter(leaf) and tensors.is_dense(leaf):
                stored = tree.at(saved, inner)
                if not isinstance(stored, Stored) or stored.shape != tuple(leaf.shape):
                    raise self.refuse(
                        f"was saved without a {dotted(inner)} of shape {tuple(leaf.shape)} on this rank. "
                        "To cut a pipeline anew, put the models and optimisers themselves in `state`"
                    )
        if source.resized and self._steps_for_each_rank():
            raise self.refuse(
                f"has stepped once for each of {source.saved_ranks} ranks, so its count means something else on "
                f"{source.ranks}. Resume on as many ranks, or put its `.scheduler` in `state` to keep the count"
            )
        if source.resized and not self._is_independent_of_ranks():
            source.warnings.append(
                f"{dotted(self.path)} is restored as it was on {source.saved_ranks} ranks. "
                f"If it counts one rank's samples, it is wrong on {source.ranks}."
            )
        return saved

    def _steps_for_each_rank(self) -> bool:
        is_prepared = is_a(self.live, "accelerate.", "AcceleratedScheduler")
        return is_prepared and self.live.step_with_optimizer and not self.live.split_batches

    def _is_independent_of_ranks(self) -> bool:
        is_known = type(self.live).__module__.startswith(("torch.", "deepspeed.", "hf_runtime."))
        return is_known or self.reads_in_place or is_scaler(self.live)

    def load(self, saved: Any) -> None:
        is_whole = isinstance(saved, dict) and type(saved) is type(self.live)  # as versions 1 and 2 kept it
        self.live.load_state_dict(saved.state_dict() if is_whole else saved)


def holdings(value: Any, *kinds: type) -> Iterator[Any]:
    """Its attributes of those kinds, also inside containers."""
    return (
        each for _, each in attributes.reach(value, lambda each: isinstance(each, kinds), lambda _: False)
    )


def is_scaler(value: Any) -> bool:
    return type(value).__name__.endswith("Scaler") and Stateful.handles(value)


def is_a(value: Any, package: str, name: str) -> bool:
    """`isinstance`, without importing the package."""
    return any(cls.__name__ == name and cls.__module__.startswith(package) for cls in type(value).__mro__)
