"""The user's `state`, taken apart into objects with rules of their own and plain values."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from copy import copy
from functools import cached_property
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, objects, tree
from hf_runtime._checkpoint.state.coverage import Coverage
from hf_runtime._checkpoint.state.in_place import InPlace
from hf_runtime._checkpoint.state.parts import KINDS
from hf_runtime._checkpoint.state.parts.base import Part, Stateful
from hf_runtime._checkpoint.state.parts.deepspeed import Engine, EngineOptimizer
from hf_runtime._checkpoint.state.parts.model import Model, Weights
from hf_runtime._checkpoint.state.parts.optimizer import Optimizer
from hf_runtime._checkpoint.state.parts.sharded_optimizers import Fsdp1Optimizer
from hf_runtime._checkpoint.state.source import ANY_CHUNK, HELD, Source
from hf_runtime._checkpoint.state.tree import ABSENT, Path, dotted

_COMPANIONS = ".companions"
"""The key for what an engine owns and the user has not listed. It never shows in `state`."""
_NEVER_PARTS = attributes.ATOMS | {torch.Tensor, torch.nn.Parameter}


class State:
    def __init__(self, state: Mapping[str, Any]) -> None:
        self.tree = dict(state)
        self.warnings: list[str] = []
        self.restored: list[Any] = []
        """The objects that `load` fills."""
        self.parts: dict[Path, Part] = {}
        self._find_parts(self.tree, ())
        self._add_companions()
        self.displaced: set[Path] = set()
        """The tensors whose memory another entry has taken."""
        models = [part for part in self.parts.values() if isinstance(part, Model)]
        for path, part in self.parts.items():
            if type(part) is Optimizer and (model := Fsdp1Optimizer.model_of(part, models)):
                self.parts[path] = Fsdp1Optimizer(part, model)
        self.coverage = Coverage(weakref.proxy(self))

    def read(self) -> "State":
        """Asks each part for its state. Some answer by a collective, so do it before anything can fail."""
        self.current = self._with_parts(self.tree, (), lambda part: part.current)
        return self

    def plain_values(self) -> Any:
        """With None for each part."""
        return self._with_parts(self.tree, (), lambda _: None)

    def _find_parts(self, subtree: Any, path: Path) -> None:
        for inner, value in tree.leaves(subtree, path, stop=_is_part):
            if type(value) in _NEVER_PARTS:
                continue
            if kind := next((kind for kind in KINDS if kind.handles(value)), None):
                self.parts[inner] = kind(value, inner, weakref.proxy(self))  # a cycle would pin device memory

    def _add_companions(self) -> None:
        listed = {id(part.live) for part in self.parts.values()}
        companions = {
            dotted(path): {name: each for name, each in part.companions().items() if id(each) not in listed}
            for path, part in self.parts.items()
            if isinstance(part, Engine)
        }
        if companions:
            self.tree[_COMPANIONS] = companions
            self._find_parts(companions, (_COMPANIONS,))

    def _with_parts(self, subtree: Any, path: Path, open_up: Any) -> Any:
        if path in self.parts:
            return open_up(self.parts[path])
        if path not in self._containers:
            return subtree
        items = {key: self._with_parts(each, (*path, key), open_up) for key, each in _items(subtree).items()}
        return _rebuilt(subtree, items)

    @cached_property
    def _containers(self) -> set[Path]:
        """Those that lead to a part or a parameter."""
        loose = (path for path, leaf in tree.leaves(self.tree) if tensors.is_parameter(leaf))
        return {(), *(path[:length] for path in (*self.parts, *loose) for length in range(len(path)))}

    def part_at(self, path: Path) -> tuple[Part | None, Path]:
        """The part that `path` leads into, and the rest of the path."""
        for length in range(1, len(path) + 1):
            if path[:length] in self.parts:
                return self.parts[path[:length]], path[length:]
        return None, path

    # Parameters

    @cached_property
    def trained(self) -> dict[Any, bool]:
        """For the identity of each parameter, whether it is trained."""
        loose = (leaf for _, leaf in tree.leaves(self.tree) if tensors.is_parameter(leaf))
        found: dict[Any, bool] = {}
        parts = (*self.parts.values(), *self.coverage.held.values())
        listed = (*loose, *(each for part in parts for each in part.parameters()))
        distinct = {id(each): (each, each.requires_grad) for each in listed}
        for part in parts:
            if isinstance(part, Weights):  # a state dict's tensors do not tell
                for name in filter(part.is_trained, part.parameter_names):
                    distinct[id(part.current[name])] = (part.current[name], True)
        for parameter, is_trained in distinct.values():
            identity = tensors.identity(parameter)
            found[identity] = is_trained or found.get(identity, False)
        return found

    def is_parameter(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and tensors.identity(value) in self.trained

    def is_trained(self, tensor: torch.Tensor) -> bool | None:
        """None if it is no parameter."""
        return self.trained.get(tensors.identity(tensor))

    def names_of(self, parameter: torch.Tensor) -> list[str]:
        return self._in_models.get(id(parameter)) or self._elsewhere.get(tensors.identity(parameter), [])

    def is_in_a_model(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._in_models

    def names_in(self, model: Part, name: str) -> list[str]:
        """The second name, in a list of pipeline chunks, lets a layer move to another chunk."""
        return [f"{prefix}.{name}" for prefix in _prefixes(model.path)]

    @cached_property
    def _in_models(self) -> dict[int, list[str]]:
        names: dict[int, list[str]] = defaultdict(list)
        for part in self.parts.values():
            if isinstance(part, Model):
                prefixes = _prefixes(part.path)
                for name, parameter in part.named_parameters.items():
                    names[id(parameter)] += [f"{prefix}.{name}" for prefix in prefixes]
        return dict(names)

    @cached_property
    def _elsewhere(self) -> dict[Any, list[str]]:
        names: dict[Any, list[str]] = defaultdict(list)
        for path, leaf in tree.leaves(self.current):
            if isinstance(leaf, torch.Tensor) and not isinstance(self.part_at(path)[0], Optimizer | Model):
                names[tensors.identity(leaf)].append(dotted(path))
        return dict(names)

    def schedules(self, optimizer: Any) -> bool:
        return id(optimizer) in self._scheduled

    @cached_property
    def _scheduled(self) -> set[int]:
        return {
            id(getattr(part.live, "optimizer", None))
            for part in self.parts.values()
            if type(part) is Stateful
        }

    @cached_property
    def has_deepspeed(self) -> bool:
        return any(isinstance(part, Engine | EngineOptimizer) for part in self.parts.values())

    # Saving

    def capture(self) -> Any:
        """The tree to save. Its tensors are the live ones, not copies."""
        for part in self.parts.values():
            part.check()
            if loss := part.loss():
                self.warnings.append(f"{dotted(part.path)} {loss}.")
        return self._with_parts(self.tree, (), lambda part: part.capture())

    def facts(self) -> dict[Path, dict[str, Any]]:
        return {path: facts for path, part in self.parts.items() if (facts := part.facts())}

    # Restoring

    def choose(self, source: Source) -> dict[str, Any]:
        """The outline of what this rank restores. Refuses what does not fit, and changes nothing."""
        chosen: dict[str, Any] = self._choose(self.tree, (), source)
        for part, outline in self.coverage.choose(source):
            self.parts[part.path] = part
            tree.put(chosen, part.path, outline)
        return chosen

    def _choose(self, live: Any, path: Path, source: Source) -> Any:
        own = source.own(path)
        part = self.parts.get(path)
        if type(part) is Weights and own is not ABSENT and not (isinstance(own, dict) and own):
            del self.parts[path]  # a copy of the weights, which was still None when it was saved
        elif part is not None:
            return part.choose(source)
        is_filter = source.partial and isinstance(live, dict) and live and isinstance(own, dict)
        is_filter = is_filter and not objects.is_packed(own)
        if path not in self._containers and not is_filter:
            return source.value(path, holds_weights=True)
        ours, theirs = _items(live), tree.branches(own) or {}
        chosen = {}
        for key in self._keys(ours, theirs, path, source):
            chosen[key] = self._choose(ours.get(key), (*path, key), source)
        is_alike = type(own) is type(live) or (isinstance(own, dict) and isinstance(live, dict))
        return _rebuilt(own if is_alike else live, chosen)

    def _keys(
        self, ours: dict[Any, Any], theirs: dict[Any, Any], path: Path, source: Source
    ) -> Iterator[Any]:
        is_list = not isinstance(tree.at(self.tree, path), dict)
        if is_list:  # pipeline chunks may have been cut anew
            is_recut = source.all_ranks is not None and all((*path, key) in self.parts for key in ours)
            yield from ours if is_recut or source.partial else range(max(len(ours), len(theirs)))
            return
        for key in {**theirs, **ours}:
            inner = (*path, key)
            if inner == (HELD,):
                continue
            if inner[0] == _COMPANIONS:
                if key in ours and self._has_companion(inner, source):
                    yield key
            elif key not in ours:
                if not source.partial:
                    yield key
            elif key in theirs or not path or source.partial or not self._is_plain(ours[key], inner):
                yield key  # a plain value that was not there yet is dropped

    def _is_plain(self, value: Any, path: Path) -> bool:
        return not (tensors.is_parameter(value) or path in self.parts or path in self._containers)

    def _has_companion(self, path: Path, source: Source) -> bool:
        if len(path) < 3:
            return True
        is_partitioned = isinstance(self.parts[path], EngineOptimizer)
        if source.own(path) is ABSENT or (is_partitioned and source.resized and source.partial):
            source.warnings.append(f"The {path[2]} of the DeepSpeed engine {path[1]} could not be restored.")
            return False
        return True

    def load(self, state: MutableMapping[str, Any], saved: dict[str, Any]) -> None:
        parts = [part for path, part in self.parts.items() if tree.at(saved, path) is not ABSENT]
        self.restored = [part.live for part in parts]
        for part in sorted(parts, key=lambda part: part.load_order):
            part.load(tree.at(saved, part.path))
        in_place = InPlace(self.parts)
        for key, value in saved.items():
            if key not in (_COMPANIONS, HELD):
                state[key] = in_place.put(state.get(key), value, (key,))


def _items(container: Any) -> dict[Any, Any]:
    return tree.branches(container) or {}


def _rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    if not isinstance(container, dict):
        return type(container)(items.values())
    if type(container) is dict:
        return items
    rebuilt = copy(container)  # with its attributes
    rebuilt.clear()
    for key, value in items.items():
        rebuilt[key] = value
    return rebuilt


def _is_part(container: Any) -> bool:
    return type(container) is not dict and (Weights.handles(container) or Stateful.handles(container))


def _prefixes(path: Path) -> list[str]:
    return [dotted(each) for each in (path, (*path[:-1], ANY_CHUNK))[: 1 + (type(path[-1]) is int)]]
