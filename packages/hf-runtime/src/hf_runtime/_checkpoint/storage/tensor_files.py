"""Tensors on disk, through the storage layer of `torch.distributed.checkpoint`.

Its planners are left out: they take equal names for equal tensors, and leave unsaved parts unread.
"""

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.storage import WriteResult

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.storage import checksums
from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._checkpoint.tensors import Piece, Stored, Whole
from hf_runtime._errors import CheckpointError


class _Files(FileSystem):
    """Shows torch one checkpoint of any store as a folder. That is hidden until it is whole, so it renames nothing."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.sealed: checksums.Checksums = {}

    def create_stream(self, path: Any, mode: str) -> Any:
        name = Path(path).name.removesuffix(".tmp")
        return (
            checksums.sealing(self._entry, name, self.sealed) if "w" in mode else self._entry.open_read(name)
        )

    def _nothing(self, *_: Any, **__: Any) -> Any:
        return None

    mkdir = exists = rename = _nothing


@contextlib.contextmanager
def _without_torchs_checksums() -> Iterator[None]:
    """`torch.save` spends much of its time on a CRC-32 that `torch.load` ignores. Ours cover the same bytes."""
    was_on = torch.serialization.get_crc32_options()
    # An older torch has one switch for all threads, so a background save leaves it alone.
    if not was_on or threading.current_thread() is not threading.main_thread():
        yield
        return
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


def write(
    entry: Entry, rank: int, by_digest: Mapping[bytes, torch.Tensor]
) -> tuple[dict[bytes, Any], checksums.Checksums]:
    """Returns where each piece lies, and the file's checksum."""
    # Copying ahead would synchronise this thread's device, which in a new thread is device 0.
    writer = dcp.FileSystemWriter(entry.name, sync_files=False, per_thread_copy_ahead=0)
    writer.fs = files = _Files(entry)
    items = []
    for digest, tensor in by_digest.items():
        chunk = md.ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)
        data = planner.TensorWriteData(chunk, md.TensorProperties(tensor.dtype), tensor.shape)
        items.append(
            planner.WriteItem(md.MetadataIndex(digest.hex()), planner.WriteItemType.TENSOR, tensor_data=data)
        )
    # A plan's place in the list names its file.
    plan = writer.prepare_global_plan([planner.SavePlan([])] * rank + [planner.SavePlan(items)])[rank]
    source: Any = SimpleNamespace(
        resolve_data=lambda item: tensors.on_host(by_digest[bytes.fromhex(item.index.fqn)])
    )
    with _without_torchs_checksums():
        results = writer.write_data(plan, source).wait()
    return {bytes.fromhex(result.index.fqn): result for result in results}, files.sealed


def write_index(
    entry: Entry, wholes: Mapping[str, Whole], places: Mapping[bytes, Any]
) -> checksums.Checksums:
    described: dict[str, Any] = {}
    results = []
    for key, whole in wholes.items():
        chunks = [md.ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in whole.chunks]
        described[key] = md.TensorStorageMetadata(
            md.TensorProperties(whole.dtype), torch.Size(whole.shape), chunks
        )
        for chunk in whole.chunks:
            place = places[chunk.digest]
            results.append(
                WriteResult(md.MetadataIndex(key, chunk.offsets), place.size_in_bytes, place.storage_data)
            )
    index = md.Metadata(described, planner_data={key: (key,) for key in described})
    writer = dcp.FileSystemWriter(entry.name, sync_files=False)
    writer.fs = files = _Files(entry)
    writer.finish(index, [results])
    return files.sealed


Read = tuple[md.MetadataIndex, tuple[int, ...], torch.Tensor]
"""A stored chunk, where to begin in it, and the view to fill from there."""


class Reader:
    """Needs no process group."""

    def __init__(self, entry: Entry) -> None:
        self._reader = dcp.FileSystemReader(entry.name)
        self._reader.fs = _Files(entry)
        self._index = with_retries(self._reader.read_metadata)
        self._reader.set_up_storage_reader(self._index, False)

    def chunks(self, stored: Stored) -> list[md.ChunkStorageMetadata]:
        described: Any = self._index.state_dict_metadata[stored.key]
        if (tuple(described.size), described.properties.dtype) != (stored.shape, stored.dtype):
            raise CheckpointError(
                f"it has lost a rank's {stored.key}: the release that saved it kept one tensor of each name, "
                "and ranks had different ones. Resume from another checkpoint"
            )
        return list(described.chunks)

    def plan(self, stored: Stored, pieces: Sequence[Piece]) -> list[Read]:
        """The reads that fill `pieces`. Refuses unless they fill every element."""
        chunks, reads = self.chunks(stored), []
        for offsets, tensor in pieces:
            same = [chunk for chunk in chunks if (chunk.offsets, chunk.sizes) == (offsets, tensor.shape)]
            found = list(
                filter(None, (_overlap(stored.key, chunk, offsets, tensor) for chunk in same or chunks))
            )
            if sum(view.numel() for _, _, view in found) != tensor.numel():
                raise CheckpointError(
                    f"it lacks part of {stored.key}, which not every rank of its mesh saved. "
                    "Restore it on the same ranks, split in the same way"
                )
            reads += found
        return reads

    def read(self, reads: Sequence[Read]) -> None:
        items = [
            planner.ReadItem(
                type=planner.LoadItemType.TENSOR,
                dest_index=md.MetadataIndex(str(number)),
                dest_offsets=torch.Size([0] * view.ndim),
                storage_index=chunk,
                storage_offsets=torch.Size(start),
                lengths=view.shape,
            )
            for number, (chunk, start, view) in enumerate(reads)
        ]
        target: Any = SimpleNamespace(
            resolve_tensor=lambda item: reads[int(item.dest_index.fqn)][2], commit_tensor=lambda *_: None
        )
        with_retries(lambda: self._reader.read_data(planner.LoadPlan(items), target).wait())

    def whole(self, stored: Stored) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read(self.plan(stored, tensors.pieces(tensor)))
        return tensor


def _overlap(
    key: str, chunk: md.ChunkStorageMetadata, offsets: tuple[int, ...], view: torch.Tensor
) -> Read | None:
    if not math.prod(chunk.sizes):
        return None
    start = []
    for dimension, (theirs, size, ours) in enumerate(zip(chunk.offsets, chunk.sizes, offsets, strict=True)):
        low, high = max(theirs, ours), min(theirs + size, ours + view.shape[dimension])
        if low >= high:
            return None
        if high - low < view.shape[dimension]:  # a view of a tensor in a private format may be a copy
            view = view.narrow(dimension, low - ours, high - low)
        start.append(low - theirs)
    return md.MetadataIndex(key, chunk.offsets), tuple(start), view
