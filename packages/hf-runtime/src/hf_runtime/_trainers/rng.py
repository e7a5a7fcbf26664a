"""Everything that decides a rank's next random draws: the global generators, and its loaders' own and epochs."""

import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from hf_runtime._checkpoint.state import randomness
from hf_runtime._checkpoint.state.parts.base import Generator

_log = logging.getLogger("hf_runtime")
_PARTS = ("generator", "sampler", "batch_sampler", "_sampler", "dataset")
_GENERATORS = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)


def capture(loaders: Sequence[Any] = ()) -> dict[str, Any]:
    parts = list(_parts(loaders))
    return {
        "global": randomness.capture(),
        "generators": {
            name: Generator.state_of(part) for name, part in parts if isinstance(part, _GENERATORS)
        },
        "running": [index for index, loader in enumerate(loaders) if workers_run(loader)],
        "epochs": {name: part.epoch for name, part in parts if type(getattr(part, "epoch", None)) is int},
        # Accelerate's seedable sampler takes this from the process, which need not be seeded.
        "seeds": {name: part.initial_seed for name, part in parts if _is_seedable(part)},
    }


def restore(state: dict[str, Any], loaders: Sequence[Any] = ()) -> None:
    for index, loader in enumerate(map(inner, loaders)):
        # Persistent workers draw a seed only when they start.
        if index in state["running"] and _persists(loader) and not workers_run(loader):
            iter(loader)
    restore_loaders(state, loaders)
    randomness.restore(state["global"])


def restore_loaders(state: dict[str, Any], loaders: Sequence[Any]) -> None:
    """Leaves the global generators, of which each rank needs its own."""
    for name, part in _parts(loaders):
        if name in state["generators"]:
            Generator.put(part, state["generators"][name])
        if name in state.get("seeds", {}):
            part.initial_seed = state["seeds"][name]
        if (epoch := state.get("epochs", {}).get(name)) not in (None, getattr(part, "epoch", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
            elif "epoch" in getattr(part, "__dict__", ()):
                part.epoch = epoch


def state_of(generator: torch.Generator | None, state: dict[str, Any], loader: Any) -> torch.Tensor:
    """What `capture([loader])` found in one of the loader's generators, or for None in torch's own."""
    names = (name for name, part in _parts([loader]) if part is generator and name in state["generators"])
    found: torch.Tensor = state["global"]["torch"] if generator is None else state["generators"][next(names)]
    return found


def storable(value: Any) -> Any:
    """`value` without NumPy's arrays, which `torch.load` refuses by default."""
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(storable, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def are_same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_same(first[key], second[key]) for key in first)
    return bool(first.equal(second) if torch.is_tensor(first) else storable(first) == storable(second))


def warn_of_workers(loaders: Sequence[Any], *, mid_epoch: bool) -> None:
    if any(getattr(loader, "num_workers", 0) and (mid_epoch or _persists(loader)) for loader in loaders):
        _log.warning(
            "The data loader's workers start anew. If the data set or the collator draws random numbers "
            "in them, those differ from an uninterrupted run's. To avoid that, derive them from the sample."
        )


def inner(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)  # Accelerate wraps torch's loader


def workers_run(loader: Any) -> bool:
    return _persists(loader) and getattr(inner(loader), "_iterator", None) is not None


def _persists(loader: Any) -> bool:
    return bool(getattr(loader, "persistent_workers", False))


def _is_seedable(part: Any) -> bool:
    return type(part).__name__ == "SeedableRandomSampler"


def _parts(loaders: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The loaders, their samplers and data sets, and the generators that those hold. Names are stored."""
    parts = [(str(index), inner(loader)) for index, loader in enumerate(loaders)]
    seen = set()
    while parts:
        name, part = parts.pop()
        if isinstance(part, _GENERATORS):
            if not isinstance(part, random.SystemRandom):
                yield name, part
        elif part is not None and id(part) not in seen:
            seen.add(id(part))
            yield name, part
            own = (
                key for key, each in getattr(part, "__dict__", {}).items() if isinstance(each, _GENERATORS)
            )
            parts += [(f"{name}.{key}", getattr(part, key, None)) for key in dict.fromkeys((*own, *_PARTS))]
