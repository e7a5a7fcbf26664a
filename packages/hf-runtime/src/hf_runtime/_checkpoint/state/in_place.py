"""Puts plain values back into the containers, arrays and objects that the program holds."""

from collections import UserDict, deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, outlines, tree
from hf_runtime._checkpoint.state.parts.base import Generator, Part, Stateful
from hf_runtime._checkpoint.state.parts.optimizer import copy_state
from hf_runtime._checkpoint.state.tree import Path


def write_arrays(live: Any, saved: Any) -> None:
    """Call before any tensor is read. `put` then replaces each array whose memory another value has taken."""
    for path, leaf in reversed([each for each in tree.leaves(saved) if _is_array(each[1])]):
        if _can_hold(array := tree.at(live, path), leaf):
            array[...] = leaf


class InPlace:
    def __init__(self, loaded_already: Mapping[Path, Part]) -> None:
        self._loaded_already = loaded_already
        self._parts = {id(part.live) for part in loaded_already.values()}
        self._filled: dict[int, tuple[Any, Any]] = {}

    def put(self, live: Any, saved: Any, path: Path) -> Any:
        """Returns what the container of `live` should hold from now on."""
        if path in self._loaded_already:
            return live
        if live is saved or type(live) in attributes.ATOMS:  # a tensor that fitted was read in place
            return saved
        if id(live) in self._filled:  # one placeholder under two keys, as from dict.fromkeys(keys, [])
            first = self._filled[id(live)][1]
            return live if first is saved or outlines.dumps(first) == outlines.dumps(saved) else saved
        if type(live) is type(saved) and (type(live) is tuple or _is_named_tuple(live)):
            return tuple.__new__(type(saved), self._items(live, saved, path))
        if _is_array(live):
            return live if _can_hold(live, saved) and live.tobytes() == saved.tobytes() else saved
        self._filled[id(live)] = (live, saved)
        if self._fill(live, saved, path):
            return live
        del self._filled[id(live)]
        return saved

    def _fill(self, live: Any, saved: Any, path: Path) -> bool:
        is_same_kind = type(live) is type(saved)
        if is_same_kind and tensors.is_parameter(live) and tensors.is_composite(live):
            with torch.no_grad():  # an optimiser holds this very object
                live.copy_(saved)
            return True
        if is_same_kind and (Stateful.handles(live) or Generator.handles(live)):
            return self._load(live, saved)
        if isinstance(live, MutableMapping) and (
            isinstance(saved, dict) or (is_same_kind and type(live) is UserDict)
        ):
            restored = {key: self.put(live.get(key), value, (*path, key)) for key, value in saved.items()}
            live.clear()
            for key, value in restored.items():
                live[key] = value
            if is_same_kind and isinstance(live, dict):
                self._fill_attributes(live, saved, path)
        elif not is_same_kind:
            return False
        elif type(live) is list:
            live[:] = self._items(live, saved, path)
        elif type(live) is deque and live.maxlen == saved.maxlen:
            items = self._items(live, saved, path) if _holds_live_objects(live) else saved
            live.clear()
            live.extend(items)
        elif type(live) is set:
            live.clear()
            live |= saved
        elif type(live).__name__ == "RandomState":
            live.set_state(saved.get_state(legacy=False))
        elif hasattr(live, "random_raw"):  # one of NumPy's bit generators
            live.state = saved.state
        elif attributes.is_object(live) and not torch.is_tensor(live) and _holds_live_objects(live):
            if isinstance(live, list):
                live[:] = self._items(live, saved, path)
            self._fill_attributes(live, saved, path)
        else:
            return False
        return True

    def _items(self, live: Any, saved: Any, path: Path) -> list[Any]:
        ours = dict(enumerate(live))
        return [self.put(ours.get(index), value, (*path, index)) for index, value in enumerate(saved)]

    def _fill_attributes(self, live: Any, saved: Any, path: Path) -> None:
        ours, theirs = attributes.of(live), attributes.of(saved)
        items = live if isinstance(live, dict) else {}
        for name in ours.keys() - theirs.keys() - items.keys():
            if type(ours[name]) in attributes.ATOMS:  # anything else may be what `__getstate__` leaves out
                object.__delattr__(live, name)
        for name, value in theirs.items():
            if name not in items or ours.get(name) is not items[name]:  # some dicts show items as attributes
                object.__setattr__(live, name, self.put(ours.get(name), value, (*path, f".{name}")))

    def _load(self, live: Any, copy: Any) -> bool:
        """For a model or the like, inside an object that was pickled whole."""
        if id(live) in self._parts:  # it has an entry of its own, and was here perhaps only as a placeholder
            is_module = isinstance(live, torch.nn.Module)
            return not is_module or all(map(torch.equal, live.parameters(), copy.parameters()))
        if isinstance(live, torch.optim.Optimizer):
            copy_state(copy, live)
        elif Stateful.handles(live):
            live.load_state_dict(copy.state_dict())
        else:
            Generator.put(live, Generator.state_of(copy))
        return True


def _holds_live_objects(value: Any) -> bool:
    """The program goes on with those, so a copy of `value` would not do."""
    found = (each for _, each in attributes.reach(value, attributes.is_object))
    return any(Stateful.handles(each) or tensors.is_parameter(each) for each in found)


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields") and not attributes.of(value)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "flags")


def _can_hold(array: Any, saved: Any) -> bool:
    is_alike = type(array) is type(saved) and (array.shape, array.dtype) == (saved.shape, saved.dtype)
    return bool(is_alike and array.flags.writeable)
