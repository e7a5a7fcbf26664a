"""A rank's file: the outline of its state, in which `Stored` stands for each tensor.

The structure on restore comes from there, so an optimiser needs no state yet and a list may have grown.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hf_runtime._checkpoint.state import tree
from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.manifest import rank_file
from hf_runtime._checkpoint.tensors import Sharding, Stored
from hf_runtime._errors import CheckpointError

_OURS = (Stored, Sharding)


class RankFile(NamedTuple):
    outline: dict[str, Any]
    random: dict[str, Any]
    facts: dict[tree.Path, dict[str, Any]] | None
    """What the parts noted beside their state. None in version 1."""


class Unknown:
    """Stands for an object whose class this program cannot import."""

    name = ""

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Unknown":
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return type("Unknown", (Unknown,), {"name": f"{module}.{name}"})


def is_unknown(value: Any) -> bool:
    return isinstance(value, Unknown) or (isinstance(value, type) and Unknown in value.__bases__)


def refuse_unknown(value: Any) -> None:
    if is_unknown(value):
        raise CheckpointError(
            f"it holds a {value.name or 'value'} whose class this program cannot import. "
            "Import or define it, or leave its key out with partial=True"
        )


def loads(data: bytes) -> Any:
    """A program that reads only part of a checkpoint may lack classes, which become `Unknown`."""
    return Unpickler(io.BytesIO(data)).load()


class Pickler(pickle.Pickler):
    """Shows `look` every object whose type is neither built in nor ours."""

    def __init__(self, file: io.BytesIO, look: Callable[[Any], None]) -> None:
        super().__init__(file, protocol=4)
        self._look = look

    def reducer_override(self, each: Any) -> Any:
        if type(each) in _OURS:
            return NotImplemented
        self._look(each)
        if isinstance(each, torch.Tensor) and _is_part_of_a_buffer(each):  # torch would pickle all of that
            alone = each.detach().clone().requires_grad_(each.requires_grad)
            vars(alone).update(vars(each))
            return alone.__reduce_ex__(4)
        return (Unknown, ()) if is_unknown(each) else NotImplemented


def _is_part_of_a_buffer(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, torch.nn.Parameter):  # it pickles its `data`
        return False
    has_storage = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_strided = has_storage and tensor.layout is torch.strided and not tensor.is_nested
    return is_strided and tensor.untyped_storage().nbytes() > tensor.nbytes


def dumps(value: Any, look: Callable[[Any], None] = lambda _: None) -> bytes:
    Pickler(buffer := io.BytesIO(), look).dump(value)
    return buffer.getvalue()


def read(entry: Entry, rank: int) -> RankFile:
    own = loads(entry.read(rank_file(rank)))
    if "keys" not in own:
        return RankFile(own["outline"], own["random"], None)
    return decode(own["state"], own["keys"])


def decode(state: bytes, keys: dict[str, Any]) -> RankFile:
    def with_key(_: tree.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        key, digest, holders = keys[leaf.key]
        return Stored(key, leaf.shape, leaf.dtype, leaf.device_type, leaf.sharding, digest, holders)

    taken = loads(state)
    return RankFile(tree.map_leaves(taken["outline"], with_key), taken["random"], taken["facts"])


def encode(state: bytes, keys: dict[str, Any]) -> bytes:
    """`state` is pickled when the save begins; which tensors are replicas is known only later."""
    return pickle.dumps({"state": state, "keys": keys}, protocol=4)


def stored_in(outline: Any) -> list[Stored]:
    return [leaf for _, leaf in tree.leaves(outline) if isinstance(leaf, Stored)]


@dataclass(frozen=True)
class Differs:
    """In merged outlines, a value on which the ranks disagree."""

    first: Any


def merge(outlines: Iterable[Any]) -> Any:
    """All that any of them has."""
    merged = tree.ABSENT
    for outline in outlines:
        if outline is not merged:  # the parameters of a group all bring the same options
            merged = _merge(merged, outline)
    return merged


def _merge(one: Any, other: Any) -> Any:
    if one is tree.ABSENT or other is tree.ABSENT:
        return other if one is tree.ABSENT else one
    if isinstance(one, dict) and isinstance(other, dict):
        merged = copy(one)
        for key, value in other.items():
            merged[key] = _merge(one.get(key, tree.ABSENT), value)
        return merged
    if type(one) is type(other) and type(one) in (list, tuple):
        # Ranks may hold different numbers of pipeline chunks.
        if len(one) == len(other) or all(isinstance(each, dict) for each in (*one, *other)):
            count = max(len(one), len(other))
            return type(one)(_merge(tree.at(one, (i,)), tree.at(other, (i,))) for i in range(count))
    elif not isinstance(one, Differs) and not isinstance(other, Differs) and _same(one, other):
        return one
    return Differs(first(one))


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Stored) and isinstance(other, Stored):
        return (one.digest or one.key) == (other.digest or other.key)
    return one is other or dumps(one) == dumps(other)


def first(merged: Any) -> Any:
    """The lowest rank's value."""
    return tree.map_leaves(merged, lambda _, leaf: leaf.first if isinstance(leaf, Differs) else leaf)


def differs(merged: Any) -> bool:
    return any(isinstance(leaf, Differs) for _, leaf in tree.leaves(merged))


def differences(own: Any, merged: Any, path: tree.Path) -> Iterator[tuple[tree.Path, Any]]:
    """Where some rank saved something else than `own`, and what `own` has there."""
    ours, theirs = tree.branches(own), tree.branches(merged)
    if isinstance(merged, Differs) or (ours is not None and theirs is not None and len(ours) != len(theirs)):
        yield path, own
    if ours is not None and theirs is not None:
        for key, value in ours.items():
            yield from differences(value, theirs.get(key), (*path, key))
