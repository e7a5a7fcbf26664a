"""Where each saved tensor is read to. The target's sharding decides which part of it this rank reads."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.state import objects, overlaps, tree
from hf_runtime._checkpoint.state.live import State
from hf_runtime._checkpoint.state.parts.base import Part, Stateful
from hf_runtime._checkpoint.state.parts.model import Model
from hf_runtime._checkpoint.state.source import Source
from hf_runtime._checkpoint.state.tree import Path, dotted
from hf_runtime._checkpoint.tensors import Stored
from hf_runtime._errors import CheckpointError


class _Shared(NamedTuple):
    """A live tensor with memory that an earlier entry fills, and the one that its value is read into."""

    live: Any
    spare: Any
    is_weight: bool


class Targets:
    def __init__(self, state: State, source: Source) -> None:
        self._state, self._source = state, source
        self._filled: dict[Any, tuple[Path, Stored]] = {}
        self._memory = overlaps.Memory()
        self._in_objects: dict[Path, dict[str, Any]] = {}
        self.shared: dict[Path, _Shared] = {}
        self._displaced: list[tuple[Path, Any, list[bytes]]] = []
        live = (leaf for _, leaf in tree.leaves(state.current) if isinstance(leaf, DTensor))
        meshes = {id(tensor.device_mesh): tensor.device_mesh for tensor in live}
        self._meshes = {tensors.mesh_layout(mesh): mesh for mesh in meshes.values()}

    def make(self, chosen: dict[str, Any]) -> Iterator[tuple[Path, Stored, Any]]:
        """A target for each tensor. Where several want the same memory, weights and then models keep it."""
        wanted = []
        for path, stored in tree.leaves(chosen):
            if isinstance(stored, Stored):
                part, inner = self._state.part_at(path)
                existing = part.existing(inner) if part else tree.at(self._state.tree, path)
                is_model = isinstance(part, Model)
                is_weight = tensors.is_parameter(existing) and not (part and part.reads_to_host)
                is_weight |= isinstance(part, Model) and inner[0] in part.parameter_names
                if objects.is_packed(tree.at(chosen, path[:-1])):
                    existing = self._in_object(path, stored)
                    is_weight &= part is not None
                order = (not is_weight, not is_model, bool(part and not part.reads_in_place))
                wanted.append((order, path, stored, existing, is_weight))
        for _, path, stored, existing, is_weight in sorted(wanted, key=lambda each: each[0]):
            yield path, stored, self._make(path, stored, existing, is_weight)

    def _in_object(self, path: Path, stored: Stored) -> Any:
        """Of a part's objects, only FP8 weights and the like are filled. Their `copy_` then renews any cache."""
        part, inner = self._state.part_at(holder := path[:-1])
        live = part.existing(inner) if part and inner else tree.at(self._state.tree, holder)
        is_composite = tensors.is_composite(live)
        if holder not in self._in_objects:
            self._in_objects[holder] = objects.tensors_in(live) if is_composite or not part else {}
        found = self._in_objects[holder].get(path[-1])
        return None if is_composite and found is not None and found.dtype != stored.dtype else found

    def _make(self, path: Path, stored: Stored, existing: Any, is_weight: bool) -> Any:
        part, inner = self._state.part_at(path)
        pattern = part.pattern(inner) if part else None
        is_alike = tensors.is_dense(existing) and tuple(existing.shape) == stored.shape
        if is_alike:
            self._check_sharding(path, stored, existing)
            if is_weight or self._can_fill(stored, existing, part):
                return self._claim(path, stored, existing, is_weight, part)
        elif part is None and tensors.is_parameter(existing) and tensors.has_shape(existing):
            raise CheckpointError(
                f"it is of another model: {dotted(path)} has shape {stored.shape} there and {tuple(existing.shape)} here"
            )
        like = existing if is_alike else pattern
        if (
            part
            and part.reads_to_host
            and torch.is_tensor(like)
            and not (stored.sharding or tensors.is_sharded(like))
        ):
            return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        if is_alike:
            return tensors.empty_like(existing, stored.dtype)
        is_wanted = path[0] in self._state.tree or part is not None
        target = self._new(stored, existing, pattern, is_wanted=is_wanted)
        self._check_sharding(path, stored, target)
        return target

    def _can_fill(self, stored: Stored, existing: Any, part: Part | None) -> bool:
        if part and (part.reads_to_host or not (part.converts or existing.dtype == stored.dtype)):
            return False
        if part is None and not _holds_exactly(existing.dtype, stored.dtype):
            self._source.warnings.append(
                f"{stored.key} was saved as {stored.dtype}, so it replaces your tensor of {existing.dtype}."
            )
            return False
        if tensors.is_sharded(existing):
            return True
        return not (overlaps.overlaps_itself(existing) or existing.is_meta or existing.is_inference())

    def _claim(self, path: Path, stored: Stored, existing: Any, is_weight: bool, part: Part | None) -> Any:
        tensors.pieces_of(dotted(path), existing)
        is_taken = self._memory.meets(existing)
        if part and not (is_weight or part.reads_in_place):  # but its loader may copy into this one
            spare = tensors.empty_like(existing, stored.dtype)
            if is_taken:
                self.shared[path] = _Shared(existing, spare, is_weight)
            return spare
        if existing.dtype != stored.dtype:
            self._source.warnings.append(
                f"{dotted(path[:1])} was saved as {stored.dtype} and is converted to {existing.dtype}."
            )
        other_path, other = self._filled.setdefault(tensors.identity(existing), (path, stored))
        if is_weight and other.digest != stored.digest:
            raise CheckpointError(
                f"it is of another model: {dotted(other_path)} and {dotted(path)} are tied here, but differ there"
            )
        is_tied = other_path != path and (is_weight or (stored.digest and other.digest == stored.digest))
        self._memory.add(existing)
        if not is_taken or (is_tied and other_path not in self.shared):
            return existing
        is_plain = not tensors.is_sharded(existing)
        spare = (
            torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
            if is_plain
            else tensors.empty_like(existing, stored.dtype)
        )
        self.shared[path] = _Shared(existing, spare, is_weight)
        return spare

    def write_shared(self) -> None:
        """Call once their spares are read, and before the other targets are: so the earlier entry wins."""
        for each in reversed(self.shared.values()):
            overlaps.copy(each.spare, each.live)

    def settle(self) -> Iterator[tuple[Path, Any]]:
        """Call after all reads. Views that agreed with each other stay views, and any other gets its own memory."""
        for path, (live, spare, is_weight) in self.shared.items():
            part, found = self._state.part_at(path)[0], overlaps.digests(live, live.dtype)
            if found == overlaps.digests(spare, live.dtype):
                yield path, live if is_weight or part is None or part.reads_in_place else spare
                continue
            if is_weight:
                raise CheckpointError(
                    f"it is of another model: {dotted(path)} shares memory with another weight here, and differs "
                    "from it there. The model is now partly restored"
                )
            own = spare if tensors.is_sharded(spare) else spare.to(live.device)
            self._state.displaced.add(path)
            if isinstance(part, Stateful):
                self._displaced.append((path, live.detach(), found))
                if not (tensors.is_parameter(live) or tensors.is_sharded(live) or id(live) in self._owned):
                    live.data = own.clone()  # for its loader to copy into
            yield path, own

    @cached_property
    def _owned(self) -> set[int]:
        """The tensors that other entries hold as the very same object."""
        models = (part.live for part in self._state.parts.values() if isinstance(part, Model))
        listed = (leaf for path, leaf in tree.leaves(self._state.current) if path not in self.shared)
        return {*(id(each) for model in models for each in model.buffers()), *map(id, listed)}

    def check_loaded(self) -> None:
        for path, memory, before in self._displaced:
            if overlaps.digests(memory, memory.dtype) != before:
                raise CheckpointError(
                    f"{dotted(path)} shares memory with another entry of `state`, and its load_state_dict has "
                    "overwritten that one. Give it a clone() to begin with"
                )

    def _new(self, stored: Stored, existing: Any, pattern: Any, *, is_wanted: bool) -> Any:
        mesh = self._meshes.get(stored.sharding[:2]) if stored.sharding else None
        if pattern is not None and tuple(pattern.shape) == stored.shape and stored.shape:
            # ZeRO by DTensor splits the moments of a parameter that is itself whole.
            is_split_alone = mesh is not None and isinstance(pattern, DTensor) and pattern.device_mesh == mesh
            if not (is_split_alone and all(each.is_replicate() for each in pattern.placements)):
                return tensors.empty_like(pattern, stored.dtype)
        elif isinstance(pattern, DTensor) and stored.sharding:  # such as Adafactor's rows and columns
            mesh = (
                pattern.device_mesh if pattern.device_mesh.ndim == len(stored.sharding.mesh_shape) else None
            )
        if mesh is not None and is_wanted:
            return tensors.empty_on(mesh, stored)
        device = existing.device if tensors.has_shape(existing) and not existing.is_meta else "cpu"
        if is_wanted and stored.device_type != "cpu" and _is_available(stored.device_type):
            device = stored.device_type
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)

    def _check_sharding(self, path: Path, stored: Stored, target: Any) -> None:
        now = tensors.sharding(target)
        if now == stored.sharding and not self._source.resized:
            return
        if not all(each.splits_anew for each in (now, stored.sharding) if each) and now != stored.sharding:
            raise CheckpointError(
                f"{dotted(path)} has placements that cannot be split anew: {stored.sharding} there and {now} here. "
                "Restore it into a DTensor like the one that was saved"
            )
        if now and stored.holders and not set(now.ranks) <= set(stored.holders):
            raise self._source.ambiguous(path)


def _holds_exactly(live: torch.dtype, saved: torch.dtype) -> bool:
    return live == saved or (
        live.is_floating_point == saved.is_floating_point and live.itemsize > saved.itemsize
    )


def _is_available(device_type: str) -> bool:
    module = getattr(torch, device_type, None)
    return module is not None and bool(module.is_available())
