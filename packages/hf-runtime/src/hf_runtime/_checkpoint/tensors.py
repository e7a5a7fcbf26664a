"""Splits a tree into tensors, for `torch.distributed.checkpoint`, and an outline of all the rest.

Each rank keeps its own outline, so the structure on restore comes from the checkpoint: an optimiser
needs no state yet, and a list may have grown.
"""

import ctypes
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from . import tree
from .tree import Path

_SAMPLE_ELEMENTS = 4096


class Stored(NamedTuple):
    """Stands for a tensor in an outline. Outlines are pickled, so this name is part of the format."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def find(captured: Any) -> dict[Path, torch.Tensor]:
    """Sparse and quantised tensors stay in the outline."""
    return {
        path: value
        for path, value in tree.leaves(captured).items()
        if tree.has_shape(value)
        and value.layout == torch.strided
        and not value.is_quantized
        and value.numel() > 0
    }


def fingerprints(state: Mapping[str, Any], tensors: Mapping[Path, torch.Tensor]) -> dict[Path, bytes]:
    """torch takes a plain tensor to be the same on every rank. These show where it is not.

    Floating-point tensors of models and optimisers are most of the bytes, so they are sampled.
    """
    owners = [
        path for kind in (torch.nn.Module, torch.optim.Optimizer) for path, _ in tree.instances(state, kind)
    ]
    prints = {}
    for path, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            flat = tensor.detach().reshape(-1)
            if flat.is_floating_point() and any(path[: len(owner)] == owner for owner in owners):
                flat = flat[:: len(flat) // _SAMPLE_ELEMENTS | 1]
            flat = flat.cpu().contiguous()
            digest = hashlib.sha256(repr((tensor.shape, tensor.dtype)).encode())
            digest.update((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))
            prints[path] = digest.digest()[:12]
    return prints


def number_variants(by_rank: list[dict[Path, bytes]]) -> list[dict[Path, int]]:
    """For each rank, which of a tensor's distinct values it holds, where that is not the first."""
    seen: dict[Path, dict[bytes, int]] = {}
    numbered = []
    for prints in by_rank:
        mine = {}
        for path, digest in prints.items():
            variants = seen.setdefault(path, {})
            if number := variants.setdefault(digest, len(variants)):
                mine[path] = number
        numbered.append(mine)
    return numbered


def split(
    captured: Any, tensors: Mapping[Path, torch.Tensor], variants: Mapping[Path, int], *, copy: bool
) -> tuple[Any, dict[str, torch.Tensor]]:
    by_key: dict[str, torch.Tensor] = {}

    def replace(path: Path, value: Any) -> Any:
        if path not in tensors:
            return value
        key = tree.dotted(path) + (f"@{variants[path]}" if path in variants else "")
        while key in by_key:  # {"a.b": x} and {"a": {"b": y}} spell the same
            key += "'"
        by_key[key] = value.detach().to("cpu", copy=True) if copy else value.detach()
        return Stored(key, tuple(value.shape), value.dtype)

    return tree.map_leaves(captured, replace), by_key


def targets(state: Mapping[str, Any], live: Any, outline: Any) -> dict[str, torch.Tensor]:
    """Where to read each tensor to. The target's sharding decides which part of it this rank reads."""
    existing = find(live)
    parameters: dict[Path, torch.Tensor] = {}
    for path, optimizer in tree.instances(state, torch.optim.Optimizer):
        labels = tree.subtree(outline, path).get("labels", ())
        for label, parameter in zip(labels, tree.parameters_of(optimizer), strict=False):
            parameters[(*path, "state", label)] = parameter

    def target(path: Path, stored: Stored) -> torch.Tensor:
        tensor, parameter = existing.get(path), parameters.get(path[:-1])
        if tensor is not None and tensor.shape == stored.shape:
            return tensor
        if parameter is not None and parameter.shape == stored.shape and stored.shape:
            return torch.empty_like(parameter, dtype=stored.dtype)
        return torch.empty(
            stored.shape, dtype=stored.dtype, device="cpu" if tensor is None else tensor.device
        )

    return {
        leaf.key: target(path, leaf)
        for path, leaf in tree.leaves(outline).items()
        if isinstance(leaf, Stored)
    }


def join(outline: Any, by_key: Mapping[str, torch.Tensor]) -> Any:
    return tree.map_leaves(outline, lambda _, leaf: by_key[leaf.key] if isinstance(leaf, Stored) else leaf)
