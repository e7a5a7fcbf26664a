"""Tensors in files, in the format of `torch.distributed.checkpoint`.

Its planners are left out: they take equal names for equal tensors, and leave unsaved parts unread. So is its
writer, which keeps each tensor's host copy until the file is done.
"""

import contextlib
import ctypes
import math
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint import planner
from torch.distributed.checkpoint.filesystem import FileSystem, _StorageInfo
from torch.distributed.checkpoint.storage import WriteResult

from hf_runtime._checkpoint import tensors
from hf_runtime._checkpoint.storage import checksums
from hf_runtime._checkpoint.storage.base import INDEX_FILE, Entry
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._checkpoint.storage.spans import Fetcher
from hf_runtime._checkpoint.tensors import Piece, Stored, Whole
from hf_runtime._errors import CheckpointError

_LONGEST_HEADER = 1 << 16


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
    name, sealed = f"__{rank}_0.distcp", checksums.Checksums()
    with _without_torchs_checksums(), checksums.sealing(entry, name, sealed) as file:
        places = {digest: _append(file, name, tensor) for digest, tensor in by_digest.items()}
        file.write_table()
    return places, sealed


def _append(file: Any, name: str, tensor: torch.Tensor) -> Any:
    host = tensors.on_host(tensor)
    values = _memory(host)
    # Of a view, torch would write the whole storage.
    alone = torch.frombuffer(values, dtype=torch.uint8).view(host.dtype).view(host.shape)
    place: Any = _StorageInfo(name, file.tell(), 0)

    def pass_on(data: Any) -> int:
        if len(data) == len(values) and bytes(data[:_LONGEST_HEADER]) == values[:_LONGEST_HEADER]:
            place.values_at = file.tell()  # so that a reader can fetch some of them, and needs no torch.load
        return int(file.write(data))

    torch.save(alone, SimpleNamespace(write=pass_on, flush=file.flush))
    place.length = file.tell() - place.offset
    if not hasattr(place, "values_at"):
        raise CheckpointError(f"torch {torch.__version__} writes tensors in a new way. Upgrade hf-runtime")
    return place


def _memory(host: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * host.nbytes).from_address(host.data_ptr())).cast("B")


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
            results.append(WriteResult(md.MetadataIndex(key, chunk.offsets), place.length, place))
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
        self._index = pickle.loads(entry.read(INDEX_FILE))
        self._fetcher = Fetcher(entry) if isinstance(entry, checksums.CheckedEntry) else None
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
        if self._fetcher:
            self._fetcher.fill([self._rows(*read) for read in reads])
            return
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

    def _rows(self, index: md.MetadataIndex, start: tuple[int, ...], view: torch.Tensor) -> "_Rows":
        described = self._index.state_dict_metadata[index.fqn]
        sizes = next(chunk.sizes for chunk in described.chunks if chunk.offsets == index.offset)
        return _Rows(self._index.storage_data[index], described.properties.dtype, sizes, start, view)

    def whole(self, stored: Stored) -> torch.Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        self.read(self.plan(stored, tensors.pieces(tensor)))
        return tensor


class _Rows:
    """The rows of a stored chunk that a view needs. They go straight into it if they lie alike in both."""

    def __init__(
        self, place: Any, dtype: torch.dtype, sizes: torch.Size, start: tuple[int, ...], view: torch.Tensor
    ) -> None:
        self._dtype, self._start, self._view = dtype, start, view.detach()
        self._shape = (*view.shape[:1], *sizes[1:])
        self.file: str = place.relative_path
        self.start: int = place.values_at + sum(start[:1]) * math.prod(sizes[1:]) * dtype.itemsize
        self.end = self.start + math.prod(self._shape) * dtype.itemsize
        is_plain = type(view) is torch.Tensor and view.is_cpu and not (view.is_conj() or view.is_neg())
        is_alike = is_plain and view.is_contiguous() and (view.dtype, view.shape) == (dtype, self._shape)
        self._host = self._view if is_alike else None

    def take(self, data: memoryview, offset: int) -> None:
        if self._host is None:
            self._host = torch.empty(self._shape, dtype=self._dtype, device="cpu")
        _memory(self._host)[offset : offset + len(data)] = data
        if self.start + offset + len(data) < self.end:
            return
        rows, self._host = self._host, None
        if rows is self._view:
            torch.autograd.graph.increment_version(rows)  # as a copy would
            return
        for dimension in range(1, rows.ndim):
            rows = rows.narrow(dimension, self._start[dimension], self._view.shape[dimension])
        self._view.copy_(rows)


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
