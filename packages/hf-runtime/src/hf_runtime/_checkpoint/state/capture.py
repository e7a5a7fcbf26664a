"""One rank's state at one moment: its outline, pickled, and the tensors that the outline leaves out."""

import functools
import pickle
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import attributes, objects, outlines, randomness, tree
from hf_runtime._checkpoint.state.coverage import Saved, TrainedWeights
from hf_runtime._checkpoint.state.live import State
from hf_runtime._checkpoint.state.parts.model import Model
from hf_runtime._checkpoint.state.parts.optimizer import Optimizer
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError

_SIMPLE = attributes.ATOMS | {torch.dtype}
_HIDDEN_LOADER = (
    "`state` holds a DataLoader inside an object that is pickled whole, which loses its position. "
    "Put the loader in a dict or a list, or keep it out of `state` to begin its epoch again."
)


class CapturedTensor(NamedTuple):
    stored: Stored
    leader: int
    pieces: list[Any]
    """Each piece's offsets, and its tensor or something that stands for it."""
    is_parameter: bool
    is_trained: bool


class Capture(NamedTuple):
    pickled: bytes
    taken: dict[str, CapturedTensor]
    warnings: list[str]
    optimizers: Sequence[Any] = ()
    stepped: Collection[str] = ()
    """The names of the tensors that those optimisers write."""


def check(live: Mapping[str, Any], *, is_fresh: bool = False) -> None:
    """Refuses at the start of a job what a save would refuse. It calls no `state_dict`, and so no collective.

    Only a job that `is_fresh`, and so has no run to lose, is refused over its position in the data.
    """
    state = State(live)
    for path, part in (*state.parts.items(), *state.coverage.held.items()):
        part.check()
        part.starts()
        if is_fresh and (loss := part.loss()):
            raise part.refuse(loss)
        for name, parameter in part.live.named_parameters() if isinstance(part, Model) else ():
            if tensors.is_dense(parameter):
                tensors.pieces_of(tree.dotted((*path, name)), parameter)
    outline = _Outline(state, 0, {})
    outline.pickled({"outline": tree.map_leaves(state.plain_values(), outline.replace)})
    if is_fresh and _HIDDEN_LOADER in state.warnings:
        raise CheckpointError(_HIDDEN_LOADER.rstrip("."))


def capture(live: Mapping[str, Any], rank: int, *, with_optimizers: bool = False) -> Capture:
    """Its tensors are the live ones."""
    state = State(live).read()
    outline = _Outline(state, rank, state.trained)
    whole = {"outline": tree.map_leaves(state.capture(), outline.replace)}
    for part, more in state.coverage.left_out(outline.saved):
        replace = functools.partial(outline.replace, is_trained=isinstance(part, TrainedWeights) or None)
        tree.put(whole["outline"], part.path, tree.map_leaves(more, replace, part.path))
    whole |= {"random": randomness.capture(), "facts": state.facts()}
    parts = [
        part
        for part in (*state.parts.values(), *state.coverage.held.values())
        if with_optimizers and isinstance(part, Optimizer) and isinstance(part.local, torch.optim.Optimizer)
    ]
    values = (each for part in parts for each in (*part.parameters(), *part.live_values()))
    stepped = {
        outline.names.get(tensors.identity(each), "") for value in values for each in _memory_of(value)
    }
    return Capture(
        outline.pickled(whole), outline.taken, state.warnings, [each.local for each in parts], stepped
    )


def _memory_of(value: Any) -> Iterable[torch.Tensor]:
    if tensors.is_composite(value):
        return objects.tensors_in(value).values()
    return [value] if torch.is_tensor(value) else []


class _Outline:
    """Takes the tensors out of a tree, and pickles the rest."""

    def __init__(self, state: State, rank: int, trained: Mapping[Any, bool]) -> None:
        self._state, self._rank, self._trained = state, rank, trained
        self.taken: dict[str, CapturedTensor] = {}
        self.names: dict[Any, str] = {}
        """By identity, the first of each tensor."""
        self.saved = Saved()
        self._has_objects = False
        """Whether the outline has more than the values of which we know that they unpickle."""

    def replace(self, path: tree.Path, leaf: Any, *, is_trained: bool | None = None) -> Any:
        if type(leaf) in _SIMPLE:
            return leaf
        if not tensors.is_dense(leaf):
            self._has_objects = True
            return self._packed(path, leaf) if objects.may_hold_tensors(leaf) else leaf
        name = tree.dotted(path)
        pieces = tensors.pieces_of(name, leaf)
        while name in self.taken:  # {"a.b": x} and {"a": {"b": y}} spell the same
            name += "'"
        device_type = pieces[0].tensor.device.type if pieces and not pieces[0].tensor.is_cpu else "cpu"
        sharding, leader = tensors.spread(leaf, self._rank)
        stored = Stored(name, tuple(leaf.shape), leaf.dtype, device_type, sharding)
        self.saved.by_identity[identity := tensors.identity(leaf)] = leaf
        self.names.setdefault(identity, name)
        trained = is_trained or self._trained.get(identity, is_trained)
        self.taken[name] = CapturedTensor(stored, leader, pieces, trained is not None, bool(trained))
        return stored

    def _packed(self, path: tree.Path, value: Any) -> Any:
        try:
            packed = objects.pack(value, self._look)
        except Exception as error:
            raise _unpicklable(path, error) from error
        if packed is value:
            return value

        def is_trained(inner: Any) -> bool | None:
            if tensors.is_composite(value):  # the padding of its scales may hold anything
                is_value = torch.is_tensor(inner) and inner.shape == value.shape
                return self._trained.get(tensors.identity(value)) if is_value else None
            return inner.requires_grad if tensors.is_parameter(inner) else None

        return {
            name: self.replace((*path, name), each, is_trained=is_trained(each))
            for name, each in packed.items()
        }

    def pickled(self, whole: dict[str, Any]) -> bytes:
        try:
            pickled = outlines.dumps(whole, self._look)
            if self._has_objects:
                pickle.loads(pickled)
        except Exception as error:
            leaves = tree.leaves(whole["outline"], stop=lambda each: not _pickles(attributes.of(each)))
            raise _unpicklable(
                next((path for path, leaf in leaves if not _pickles(leaf)), ()), error
            ) from error
        return pickled

    def _look(self, value: Any) -> None:
        if isinstance(value, dict) and type(value) is not OrderedDict:
            self._has_objects = True
        if isinstance(value, torch.utils.data.DataLoader):
            self._state.warnings.append(_HIDDEN_LOADER)


def _unpicklable(path: tree.Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{tree.dotted(path) or 'a value'} does not survive pickling ({type(error).__name__}: {error}). "
        "Give it state_dict and load_state_dict, or leave it out of `state`"
    )


def on_host(live: Capture, buffers: list[torch.Tensor]) -> Capture:
    """With copies of its tensors. They reuse `buffers` where those fit, and then take their place."""
    spare: dict[Any, list[torch.Tensor]] = {}
    while buffers:
        spare.setdefault((buffers[-1].shape, buffers[-1].dtype), []).append(buffers.pop())
    copies: dict[Any, torch.Tensor] = {}

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if (identity := tensors.identity(tensor)) not in copies:  # tied weights are copied once
            fitting = spare.get((tensor.shape, tensor.dtype))
            with torch.inference_mode(False):
                copies[identity] = (
                    fitting.pop().copy_(tensor) if fitting else tensors.on_host(tensor, copy=True)
                )
            buffers.append(copies[identity])
        return copies[identity]

    taken = {
        name: each._replace(pieces=[(offsets, copy_of(tensor)) for offsets, tensor in each.pieces])
        for name, each in live.taken.items()
    }
    return live._replace(taken=taken)


def _pickles(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # noqa: BLE001 - a user's class may raise anything
        return False
    return True
