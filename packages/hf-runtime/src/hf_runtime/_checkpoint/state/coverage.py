"""What the objects in `state` train with, and leave out of their state dicts.

A wrapper may leave out its optimiser's moments, and an optimiser leaves out the weights that it trains, such as
fp32 masters. No class is taken at its word: whatever of that is in no saved tensor is saved as well.
"""

import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, objects, outlines, overlaps, tree
from hf_runtime._checkpoint.state.parts import metrics
from hf_runtime._checkpoint.state.parts.base import Part, Siblings, Stateful, is_a, is_scaler
from hf_runtime._checkpoint.state.parts.loader import Loader
from hf_runtime._checkpoint.state.parts.model import Model, Weights
from hf_runtime._checkpoint.state.parts.optimizer import Optimizer
from hf_runtime._checkpoint.state.parts.sharded_optimizers import ZeroRedundancy
from hf_runtime._checkpoint.state.source import HELD, Source
from hf_runtime._checkpoint.state.tree import Path, dotted
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError

_WEIGHTS = ".weights"


class Saved:
    """The tensors that a capture has so far."""

    def __init__(self) -> None:
        self.by_identity: dict[Any, Any] = {}

    def has(self, tensor: Any) -> bool:
        if tensors.is_composite(tensor):  # it leaves its caches out
            return any(map(self.has, objects.tensors_in(tensor).values()))
        return tensors.identity(tensor) in self.by_identity or self._memory.holds(tensor)

    def has_all(self, values: list[Any]) -> bool:
        """Of the tensors among them, but for scalars, which a state dict may well have as numbers."""
        others = (each for each in values if id(each) not in self._by_id)
        return all(map(self.has, filter(_is_large, others)))

    @cached_property
    def _by_id(self) -> dict[int, Any]:
        """A short cut, which need not be complete."""
        return {id(each): each for each in self.by_identity.values()}

    @cached_property
    def _memory(self) -> overlaps.Memory:
        memory = overlaps.Memory()
        for piece in (piece for each in self.by_identity.values() for _, piece in tensors.pieces(each)):
            if overlaps.span_bytes(piece) == piece.nbytes:  # so it has no gaps
                memory.add(piece)
        return memory


class TrainedWeights(Part):
    """Some parameters of a model or an optimiser, by label."""

    load_order = 4  # a wrapper's loader may make its masters anew from the model
    reads_in_place = False
    reads_to_host = True

    def __init__(self, owner: Model | Optimizer, state: Siblings) -> None:
        *prefix, name = owner.path if owner.path[0] == HELD else (HELD, dotted(owner.path), "")
        super().__init__(None, (*prefix, name + _WEIGHTS), state)
        self._owner = owner

    @cached_property
    def current(self) -> Any:
        return self._owner.labelled()

    def choose(self, source: Source) -> Any:
        saved = source.value(self.path, holds_weights=True)
        for label, stored in saved.items():
            if label not in self.current or tuple(self.current[label].shape) != stored.shape:
                raise CheckpointError(
                    f"{self.path[1]} trained a weight of shape {stored.shape} as its parameter {label}, and does not "
                    "now. Build it from the same parameters, on as many ranks, or leave it out with partial=True"
                )
        return saved

    def load(self, saved: Any) -> None:
        weights = self._owner.labelled()
        for label, tensor in saved.items():
            overlaps.copy(tensor, weights[label])


class Coverage:
    def __init__(self, state: Siblings) -> None:
        self._state = state
        self._owners = list(state.parts.values())
        listed = {id(part.live) for part in self._owners}
        found = [
            (inner, owner, value)
            for owner in self._owners
            if (root := _root(owner)) is not None
            for inner, value in attributes.reach(root, _is_near, lambda each: _opens(each, listed))
        ]
        self.held: dict[Path, Part] = {}
        """The optimisers, loss scalers and metrics that `state` reaches and does not list, each under its nearest owner."""
        for inner, owner, value in sorted(found, key=lambda each: len(each[0])):
            kind = next((each for each in (ZeroRedundancy, Optimizer) if each.handles(value)), None)
            if id(value) not in listed and (kind or is_scaler(value)):
                listed.add(id(value))
                part = (kind or Stateful)(value, (HELD, dotted(owner.path), dotted(inner)), state)
                part.load_order, self.held[part.path] = 3, part  # after its owner, which may reset it
                if isinstance(part, Optimizer):
                    part.is_held_by(_root(owner), inner)
        for model in (each for each in self._owners if isinstance(each, Model)):
            for name, metric in metrics.inside(model):
                sums = metrics.Sums(metric, (HELD, dotted(model.path), name), state)
                self.held[sums.path] = sums

    @property
    def _optimizers(self) -> list[Optimizer]:
        return [part for part in (*self._owners, *self.held.values()) if isinstance(part, Optimizer)]

    def left_out(self, saved: Saved) -> Iterator[tuple[Part, Any]]:
        """Each part that has more to save, and that. Add it to `saved` before you take the next."""
        for part in self.held.values():
            if not (isinstance(part, Optimizer) and _is_covered(part, saved)):
                yield part, part.capture()
        if self._state.trained.keys() <= saved.by_identity.keys():
            return
        optimizers = self._optimizers
        trained = {id(each): each for part in optimizers for each in part.parameters()}
        suspects = {key for key, each in trained.items() if not self._state.is_in_a_model(each)}
        for model in (part for part in self._owners if isinstance(part, Model)):
            yield from self._missing(model, model.unlisted(trained if optimizers else None), saved)
        if not self._has_weights(trained, saved):  # so the program keeps its model elsewhere
            suspects = {key for key in suspects if not isinstance(trained[key], torch.nn.Parameter)}
        for optimizer in optimizers:
            if any(id(each) in suspects and not saved.has(each) for each in optimizer.parameters()):
                weights = {
                    label: each for label, each in optimizer.labelled().items() if id(each) in suspects
                }
                yield from self._missing(optimizer, weights, saved)

    def _has_weights(self, trained: dict[int, Any], saved: Saved) -> bool:
        has_model = any(isinstance(part, Weights) for part in self._owners)
        return has_model or any(tensors.identity(each) in saved.by_identity for each in trained.values())

    def _missing(
        self, owner: Model | Optimizer, weights: dict[str, Any], saved: Saved
    ) -> Iterator[tuple[Part, Any]]:
        for label, each in weights.items():
            if tensors.is_composite(each) and not saved.has(each):
                raise owner.refuse(
                    f"trains the quantised weight {label}, which no state dict lists. Put it in `state`"
                )
        missing = {
            label: each
            for label, each in weights.items()
            # FSDP1 hands out copies of these.
            if tensors.is_dense(each) and not hasattr(each, "_fsdp_flattened") and not saved.has(each)
        }
        if missing:
            yield TrainedWeights(owner, self._state), missing

    def choose(self, source: Source) -> Iterator[tuple[Part, Any]]:
        """Each part for which more was saved, and its outline."""
        trainers = (
            part for part in (*self._owners, *self.held.values()) if isinstance(part, Model | Optimizer)
        )
        weights = [TrainedWeights(each, self._state) for each in trainers]
        parts = {part.path: part for part in (*self.held.values(), *weights)}
        owners = {dotted(part.path): part for part in self._owners}
        for owner, entries in (tree.branches(source.own((HELD,))) or {}).items():
            for name, saved in entries.items():
                if part := parts.get((HELD, owner, name)):
                    yield from self._chosen(part, owners[owner], source)
                elif name.endswith(metrics.SUFFIX):
                    continue  # the script has dropped that metric
                elif _elements(saved) and owner in owners:
                    raise owners[owner].refuse(
                        f"held an optimiser's state at {name}, and has no optimiser there now. "
                        "Build it as it was, or leave it out with partial=True"
                    )
                elif _elements(saved) and not source.partial:
                    source.warnings.append(
                        f"What {owner} trains with is left behind, since that object is not in `state`."
                    )

    def _chosen(self, part: Part, owner: Part, source: Source) -> Iterator[tuple[Part, Any]]:
        claims = source.claims.copy() if source.resized else source.claims
        try:
            yield part, part.choose(source)
        except CheckpointError:
            # A state dict of gathered or converted copies covers what it does not seem to.
            may_have_copies = type(owner) is Stateful and not isinstance(part, TrainedWeights)
            if not (source.resized and may_have_copies):
                raise
            if (elements := _elements(source.own(part.path))) > _elements(source.own(owner.path)):
                raise
            source.claims = claims
            if elements:
                source.warnings.append(
                    f"On other ranks, {dotted(owner.path)} gets only what its own state_dict holds."
                )


def _is_covered(optimizer: Optimizer, saved: Saved) -> bool:
    """One that has not stepped is saved, so that a rollback clears it. One that only wraps others is not."""
    state = optimizer.live_values()
    if any(map(_is_large, state)):
        return saved.has_all(state)
    inner = (
        attributes.reach(optimizer.live, _is_near, lambda _: False) if _root(optimizer) is not None else ()
    )
    return any(Optimizer.handles(each) for _, each in inner)


def _is_large(value: Any) -> bool:
    return tensors.is_dense(value) and math.prod(value.shape) > 1


def _elements(outline: Any) -> int:
    found: list[Stored] = outlines.stored_in(outline)
    return sum(size for each in found if (size := math.prod(each.shape)) > 1)


def _root(owner: Part) -> Any:
    """Where to look for optimisers. None for what is known to save all that it has."""
    if isinstance(owner, Model):
        root = owner.unwrapped
    elif isinstance(owner, Stateful) and not isinstance(owner, Loader):
        root = owner.live
    else:
        return None
    return root if owner.path[0] != ".companions" and _opens(root, set()) else None


def _is_near(value: Any) -> bool:
    """Whether it may be an optimiser, or hold one."""
    kind = type(value)
    is_record = kind is SimpleNamespace or dataclasses.is_dataclass(kind)
    if not (is_record or hasattr(kind, "state_dict") or hasattr(kind, "step")):
        return False
    is_data = isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)
    return not (
        is_data or isinstance(value, torch.nn.Module) or is_a(value, "deepspeed.", "DeepSpeedOptimizer")
    )


def _opens(value: Any, listed: set[int]) -> bool:
    is_known = type(value).__module__.startswith(("torch.optim", "torch.distributed", "deepspeed."))
    return not (is_known or id(value) in listed or isinstance(value, torch.optim.lr_scheduler.LRScheduler))
