"""One rank's snapshot, read from the arena: as a capture to write to disk, or straight into live tensors."""

import ctypes
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from hf_runtime._checkpoint import devices, tensors
from hf_runtime._checkpoint.memory.arena import Arena
from hf_runtime._checkpoint.memory.protocol import WINDOW_BYTES, Place, Record
from hf_runtime._checkpoint.state import outlines
from hf_runtime._checkpoint.state.capture import Capture, CapturedTensor
from hf_runtime._checkpoint.tensors import Piece, Stored
from hf_runtime._errors import CheckpointError


class _Chunked(tensors.Lazy):
    def __init__(self, arena: Arena, record: Record, place: Place, dtype: torch.dtype) -> None:
        shape, self._order, self.first_chunk, end = place
        super().__init__(torch.Size(shape), dtype)
        self._arena, self._extents = arena, record.extents[self.first_chunk : end]

    def load(self) -> torch.Tensor:
        (first, _), size_bytes = self._extents[0], sum(size for _, size in self._extents)
        ends = [offset + size for offset, size in self._extents]
        is_in_one_piece = [offset for offset, _ in self._extents[1:]] == ends[:-1]
        if is_in_one_piece and first % WINDOW_BYTES + size_bytes <= WINDOW_BYTES:
            flat = self._arena.tensor(first, size_bytes)
        else:
            flat = torch.cat([self._arena.tensor(*extent) for extent in self._extents])
        order = self._order
        dense = flat.view(self.dtype).view([self.shape[dimension] for dimension in order])
        return dense.permute([order.index(dimension) for dimension in range(self.ndim)])

    def is_finite(self, *, may_be_infinite: bool) -> bool:
        chunks = (self._arena.tensor(*extent).view(self.dtype) for extent in self._extents)
        return all(tensors.is_finite(chunk, may_be_infinite=may_be_infinite) for chunk in chunks)

    def copy_to(self, target: torch.Tensor) -> None:
        if devices.has_private_format(target):
            target.copy_(self.load())
            return
        order = self._order
        dense = target if order == tuple(range(self.ndim)) else target.permute(order)
        if target.dtype != self.dtype or not dense.is_contiguous() or dense.is_conj() or dense.is_neg():
            target.copy_(self.load())
            return
        if dense.is_cpu and torch.get_num_threads() == 1:  # so torch would add only its overhead
            address = dense.data_ptr()
            for offset, size_bytes in self._extents:
                ctypes.memmove(address, self._arena.address(offset, size_bytes), size_bytes)
                address += size_bytes
            torch.autograd.graph.increment_version(target)
            return
        parts = tensors.as_bytes(dense).split([size for _, size in self._extents])
        for part, extent in zip(parts, self._extents, strict=True):
            part.copy_(self._arena.tensor(*extent))


def refuse_changed(arena: Arena, records: Sequence[Record]) -> None:
    for record in records:
        if not arena.is_intact(record):
            raise CheckpointError(
                f"the snapshot of rank {record.rank} has changed in memory. Check that node"
            )


class Snapshot:
    """It holds only this rank's pieces, so it fills only tensors that are split as they were."""

    def __init__(self, arena: Arena, record: Record) -> None:
        """Check that `record` is intact first."""
        self.arena, self.record = arena, record
        pickled, taken = pickle.loads(record.layout)
        self.capture = Capture(pickled, {}, [])
        for stored, leader, placed, is_parameter, is_trained in pickle.loads(taken):
            pieces = [(at, _Chunked(arena, record, place, stored.dtype)) for at, place in placed]
            self.capture.taken[stored.key] = CapturedTensor(stored, leader, pieces, is_parameter, is_trained)

    def not_finite(self) -> str | None:
        for name, taken in self.capture.taken.items():
            if taken.is_parameter and not all(
                piece.is_finite(may_be_infinite=not taken.is_trained) for _, piece in taken.pieces
            ):
                return name
        return None

    def rank_file(self) -> outlines.RankFile:
        # In place of a digest stands something that is equal just for tensors that were one.
        keys = {
            name: (name, repr([piece.first_chunk for _, piece in taken.pieces]).encode(), None)
            for name, taken in self.capture.taken.items()
        }
        return outlines.decode(self.capture.pickled, keys)

    def plan(self, stored: Stored, pieces: Sequence[Piece]) -> list[Any]:
        saved, reads = dict(self.capture.taken[stored.key].pieces), []
        for at, tensor in pieces:
            if (piece := saved.get(at)) is None or piece.shape != tensor.shape:
                raise CheckpointError(f"{stored.key} is split in another way")
            reads.append((piece, tensor))
        return reads

    def read(self, reads: Sequence[Any]) -> None:
        for piece, target in reads:
            piece.copy_to(target)
