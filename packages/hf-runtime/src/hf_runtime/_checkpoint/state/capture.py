"""One rank's state at one moment: its outline, pickled, and the tensors that the outline leaves out."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import outlines, randomness, tree
from hf_runtime._checkpoint.state.live import State
from hf_runtime._checkpoint.state.parts.model import Model
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError


class Taken(NamedTuple):
    stored: Stored
    leader: int
    pieces: list[Any]
    """Each piece's offsets, and its tensor or something that stands for it."""
    is_parameter: bool
    is_trained: bool


class Capture(NamedTuple):
    pickled: bytes
    taken: dict[str, Taken]
    warnings: list[str]


def check(live: Mapping[str, Any], *, is_fresh: bool = False) -> None:
    """Refuses at the start of a job what a save would refuse. It calls no `state_dict`, and so no collective.

    Only a job that `is_fresh`, and so has no run to lose, is refused over its position in the data.
    """
    state = State(live)
    for path, part in state.parts.items():
        part.check()
        if is_fresh and (loss := part.loss()):
            raise part.refuse(loss)
        for name, parameter in part.live.named_parameters() if isinstance(part, Model) else ():
            if tensors.is_dense(parameter):
                tensors.pieces_of(tree.dotted((*path, name)), parameter)
    outline = tree.map_leaves(state.plain_values(), lambda _, leaf: None if tensors.is_dense(leaf) else leaf)
    _pickled({"outline": outline}, state)


def capture(live: Mapping[str, Any], rank: int) -> Capture:
    """Its tensors are the live ones."""
    state = State(live).read()
    taken: dict[str, Taken] = {}

    def replace(path: tree.Path, leaf: Any) -> Any:
        if not tensors.is_dense(leaf):
            return leaf
        name = tree.dotted(path)
        pieces = tensors.pieces_of(name, leaf)
        while name in taken:  # {"a.b": x} and {"a": {"b": y}} spell the same
            name += "'"
        device_type = pieces[0].tensor.device.type if pieces and not pieces[0].tensor.is_cpu else "cpu"
        sharding, leader = tensors.spread(leaf, rank)
        stored = Stored(name, tuple(leaf.shape), leaf.dtype, device_type, sharding)
        trained = state.is_trained(leaf)
        taken[name] = Taken(stored, leader, pieces, trained is not None, bool(trained))
        return stored

    outline = tree.map_leaves(state.capture(), replace)
    whole = {"outline": outline, "random": randomness.capture(), "facts": state.facts()}
    return Capture(_pickled(whole, state), taken, state.warnings)


def _pickled(whole: dict[str, Any], state: State) -> bytes:
    try:
        pickled = outlines.dumps(whole, lambda each: _look_for_live_objects(each, state))
        pickle.loads(pickled)
    except Exception as error:
        leaves = tree.leaves(whole["outline"])
        name = next((tree.dotted(path) for path, leaf in leaves if not _pickles(leaf)), "a value")
        raise CheckpointError(
            f"{name} does not survive pickling ({type(error).__name__}: {error}). "
            "Give it state_dict and load_state_dict, or leave it out of `state`"
        ) from error
    return pickled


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


def _look_for_live_objects(value: Any, state: State) -> None:
    name = type(value).__name__
    if isinstance(value, torch.utils.data.DataLoader):
        state.warnings.append(
            f"`state` holds a {name}, which has no position to save: a resumed run begins its epoch again. "
            "Use torchdata's StatefulDataLoader."
        )
    elif isinstance(value, torch.optim.Optimizer) or (
        tensors.is_parameter(value) and tensors.is_dense(value)
    ):
        state.warnings.append(
            "`state` holds a model, parameter or optimiser inside an object that is pickled whole. A restore replaces "
            "that object, and leaves the one that you built as it is. Put them in a dict or a list."
        )


def _pickles(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:  # noqa: BLE001 - a user's class may raise anything
        return False
    return True
