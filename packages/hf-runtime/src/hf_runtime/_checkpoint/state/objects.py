"""Objects that are pickled, with their tensors taken out to be stored as any other tensor is."""

import contextlib
import io
import pickle
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, outlines, tree

PICKLE = ".pickle"
"""A packed object is a dict of its tensors by name, with the rest of it under this key."""
_tried: "weakref.WeakSet[type]" = weakref.WeakSet()
"""The classes that have been seen to unpickle."""


def is_packed(value: Any) -> bool:
    return type(value) is dict and PICKLE in value


def is_stored_apart(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and tensors.is_dense(value)


def may_hold_tensors(value: Any) -> bool:
    """A quick no for arrays and the like, which are too large to pickle twice."""
    return isinstance(value, deque | tuple | set | frozenset) or attributes.is_object(value)


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    """By their attributes' names, those that a restore may fill. A `load_state_dict` may clear its own."""

    def opens(each: Any) -> bool:
        if torch.is_tensor(each):
            return tensors.is_composite(each)
        return isinstance(each, torch.nn.Module) or not attributes.has_state_dict(each)

    found = attributes.reach(value, attributes.is_object, opens) if opens(value) else ()
    return {tree.dotted(path): each for path, each in found if is_stored_apart(each)}


def pack(value: Any, look: Callable[[Any], None]) -> Any:
    """`value` itself if it holds no tensor."""
    names = {id(tensor): name for name, tensor in tensors_in(value).items()}
    taken: dict[str, Any] = {}
    kinds = {type(value)}

    class Pickler(outlines.Pickler):
        def persistent_id(self, each: Any) -> Any:
            if not is_stored_apart(each):
                return None
            taken[name := names.setdefault(id(each), f"#{len(taken)}")] = each
            return name, type(each), each.requires_grad, vars(each)

    def note(each: Any) -> None:
        kinds.add(type(each))
        look(each)

    Pickler(buffer := io.BytesIO(), note).dump(value)
    if not taken:
        return value
    if not all(kind in _tried for kind in kinds):  # only once, since it takes copies
        unpack(
            {
                PICKLE: buffer.getvalue(),
                **{name: each.detach().to("cpu", copy=True) for name, each in taken.items()},
            }
        )
        _tried.update(kinds)
    return {PICKLE: buffer.getvalue(), **taken}


def unpack(packed: dict[str, Any]) -> Any:
    made: dict[str, torch.Tensor] = {}

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            name, kind, requires_grad, own = reference
            if name not in made:
                tensor = packed[name]
                if type(tensor) is not kind and kind is torch.nn.Parameter:
                    tensor = kind(tensor, requires_grad)
                vars(tensor).update(own)
                made[name] = tensor.requires_grad_() if requires_grad else tensor
            return made[name]

    return Unpickler(io.BytesIO(packed[PICKLE])).load()


def preview(packed: dict[str, Any]) -> Any:
    """The object before any tensor is read, or None if it needs them. Refuses a class that this program lacks."""
    classes, found = [], None

    class Unpickler(outlines.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            classes.append(super().find_class(module, name))
            return classes[-1]

        def persistent_load(self, reference: Any) -> Any:
            stored = packed[reference[0]]
            return torch.empty(stored.shape, dtype=stored.dtype, device="meta")

    with contextlib.suppress(Exception):  # its `__setstate__` may want the values
        found = Unpickler(io.BytesIO(packed[PICKLE])).load()
    with contextlib.suppress(Exception):  # or the next torch.load would check our empty sparse tensors
        torch._utils._validate_loaded_sparse_tensors()
    for each in classes:
        outlines.refuse_unknown(each)
    return found
