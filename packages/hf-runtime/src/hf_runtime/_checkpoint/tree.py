"""Between the user's live objects and a tree of plain containers, values and tensors."""

import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from copy import copy
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from .._errors import CheckpointError

Path = tuple[Any, ...]


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(tree, dict):
        changed = copy(tree)  # keeps the class, and a state dict's `_metadata`
        for key, value in tree.items():
            changed[key] = map_leaves(value, change, (*path, key))
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, change, (*path, index)) for index, value in enumerate(tree))
    return change(path, tree)


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    map_leaves(tree, found.__setitem__)
    return found


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def capture(state: Mapping[str, Any]) -> Any:
    """The tree of `state`. Its tensors are the live ones, not copies."""
    names = {
        id(parameter): dotted((*path, name))
        for path, module in instances(state, torch.nn.Module)
        for name, parameter in module.named_parameters()
    }

    def open_up(path: Path, value: Any) -> Any:
        if isinstance(value, torch.nn.Module):
            return get_model_state_dict(value)  # without the prefixes that DDP and torch.compile add
        if isinstance(value, torch.optim.Optimizer):
            return _capture_optimizer(value, names)
        if isinstance(value, torch.Generator):
            return value.get_state()
        if isinstance(value, random.Random):
            return value.getstate()
        if hasattr(value, "bit_generator"):
            return value.bit_generator.state
        return value.state_dict() if _is_stateful(value) else value

    return map_leaves(dict(state), open_up)


def instances(state: Mapping[str, Any], kind: type) -> Iterator[tuple[Path, Any]]:
    return ((path, value) for path, value in leaves(dict(state)).items() if isinstance(value, kind))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _capture_optimizer(optimizer: torch.optim.Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Keyed by parameter name, since pipeline stages all count their parameters from 0.

    torch's own helper takes a step to fill in missing state, which would change the run.
    """
    labels = [
        names.get(id(parameter), str(index)) for index, parameter in enumerate(parameters_of(optimizer))
    ]
    saved = optimizer.state_dict()
    if "state" not in saved:  # a wrapper with a layout of its own
        return saved
    by_label = {labels[key] if isinstance(key, int) else key: value for key, value in saved["state"].items()}
    return {**saved, "state": by_label, "labels": labels}


def apply(live: Any, saved: Any) -> Any:
    """Puts `saved` into `live` in place where possible, and returns what its container should hold."""
    if isinstance(live, torch.nn.Module):
        set_model_state_dict(live, saved)
    elif isinstance(live, torch.optim.Optimizer) and "labels" in saved:
        positions = {label: index for index, label in enumerate(saved.pop("labels"))}
        live.load_state_dict({**saved, "state": {positions.get(k, k): v for k, v in saved["state"].items()}})
    elif isinstance(live, torch.Generator):
        live.set_state(saved)
    elif isinstance(live, random.Random):
        live.setstate(saved)
    elif hasattr(live, "bit_generator"):
        live.bit_generator.state = saved
    elif _is_stateful(live):
        live.load_state_dict(saved)
    elif isinstance(live, MutableMapping) and isinstance(saved, dict):
        restored = {key: apply(live.get(key), value) for key, value in saved.items()}
        live.clear()
        for key, value in restored.items():
            live[key] = value
    elif type(live) in (list, tuple) and type(saved) is type(live):
        items = [
            apply(live[index] if index < len(live) else None, value) for index, value in enumerate(saved)
        ]
        if isinstance(live, tuple):
            return tuple(items)
        live[:] = items
    elif _is_array(live) and _is_array(saved) and (live.shape, live.dtype) == (saved.shape, saved.dtype):
        live[...] = saved
    else:  # a tensor that fitted was read in place, and is `live` itself
        return saved
    return live


def check_fit(state: Mapping[str, Any], live: Any, saved: Any) -> None:
    """Refuses a checkpoint of something else before any of `state` has changed."""
    if missing := [key for key in state if key not in saved]:
        raise CheckpointError(f"it holds {list(saved)}, but not {missing}. Leave those out of `state`")
    for path, _ in instances(state, torch.nn.Module):
        wanted, held = subtree(live, path), subtree(saved, path)
        if different := sorted(set(wanted) ^ set(held)):
            raise CheckpointError(
                f"it is of another model: only one of the two has {dotted((*path, different[0]))}"
            )
        for key, tensor in wanted.items():
            if has_shape(tensor) and tuple(tensor.shape) != held[key].shape:
                raise CheckpointError(
                    f"it is of another model: {dotted((*path, key))} has shape {held[key].shape} "
                    f"there and {tuple(tensor.shape)} here"
                )
    for path, _ in instances(state, torch.optim.Optimizer):
        wanted, held = (
            [len(group["params"]) for group in subtree(tree, path).get("param_groups", ())]
            for tree in (live, saved)
        )
        if wanted != held:
            raise CheckpointError(f"{dotted(path)} has groups of {held} parameters there and {wanted} here")


def subtree(tree: Any, path: Path) -> Any:
    try:
        for key in path:
            tree = tree[key]
    except (LookupError, TypeError):
        tree = None
    if not isinstance(tree, dict):
        raise CheckpointError(f"it holds no model or optimiser at {dotted(path)}")
    return tree


def has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and value.ndim > 0
