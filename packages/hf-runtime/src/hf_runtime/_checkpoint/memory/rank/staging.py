"""Copies one rank's state into the arena, in chunks, of which the node's ranks share those that are equal.

The first rank to reach a chunk writes it. The others compare every byte with theirs in place of a copy, and
keep their own if any differs or if the writer is not done. So no rank waits, and nothing is taken on trust.
"""

import ctypes
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from hf_runtime._checkpoint import devices, tensors
from hf_runtime._checkpoint.memory.arena import Arena
from hf_runtime._checkpoint.memory.protocol import Action, Key, Place, Sharing, in_pages
from hf_runtime._checkpoint.memory.rank.client import Client
from hf_runtime._checkpoint.state.capture import Capture

_CHUNK_BYTES = 4 << 20
_BATCHES = 32
_SMALL_BYTES = 256 << 10  # below this, a call into torch costs more than its threads gain
SAMPLE_BYTES = 32


class _Source(NamedTuple):
    name: tuple[Any, ...] | None
    """None for a shard that no other rank can have."""
    dense: torch.Tensor
    start: int
    size_bytes: int
    address: int | None
    """None on a device."""

    @property
    def tensor(self) -> torch.Tensor:
        return tensors.as_bytes(self.dense)[self.start : self.start + self.size_bytes]

    @property
    def device_type(self) -> str | None:
        return self.dense.device.type if self.address is None else None

    def prepare(self, arena: Arena, offset: int) -> None:
        arena.prepare(offset, self.size_bytes, self.device_type)

    def write(self, arena: Arena, offset: int) -> None:
        """From a device, it only queues the copy."""
        size_bytes = self.size_bytes
        if self.address is not None and (size_bytes < _SMALL_BYTES or torch.get_num_threads() == 1):
            ctypes.memmove(arena.address(offset, size_bytes), self.address, size_bytes)
        else:
            arena.tensor(offset, size_bytes).copy_(self.tensor, non_blocking=self.address is None)


class LayoutCache:
    """Where the tensors lie seldom changes, and is quicker to compare than to pickle."""

    def __init__(self) -> None:
        self._taken: list[tuple[Any, ...]] | None = None

    def pickled(self, taken: list[tuple[Any, ...]]) -> bytes:
        """Each item has the fields of a `CapturedTensor`, with a `Place` for each tensor."""
        if taken != self._taken:
            self._pickled, self._taken = pickle.dumps(taken), taken
        return self._pickled


class Copy:
    def __init__(self, capture: Capture, last: LayoutCache, ranks: int) -> None:
        self.sources: list[_Source] = []
        self.names: list[str] = []
        """Of the tensor that each source is from."""
        self.unshared: list[int] = []
        """The sources that this rank has had to write itself."""
        self._bounce: torch.Tensor | None = None
        self._by_address: dict[int, tuple[torch.Tensor, Place]] = {}
        self._by_identity: dict[Any, Place] = {}
        shardings = {id(each.stored.sharding): each.stored.sharding for each in capture.taken.values()}
        unique = {key for key, each in shardings.items() if each and each.has_no_replica_among(ranks)}
        taken = []
        for name, (stored, leader, pieces, is_parameter, is_trained) in capture.taken.items():
            is_unique = id(stored.sharding) in unique
            placed = [(at, self._place(None if is_unique else (name, at), tensor)) for at, tensor in pieces]
            taken.append((stored, leader, placed, is_parameter, is_trained))
            self.names += [name] * (len(self.sources) - len(self.names))
        self.layout = pickle.dumps((capture.pickled, last.pickled(taken)))
        self.sizes = {source.size_bytes for source in self.sources}
        self.size_bytes = sum(source.size_bytes for source in self.sources)

    def paged_bytes(self) -> int:
        """Each chunk takes whole pages."""
        return sum(in_pages(source.size_bytes) for source in self.sources)

    def _place(self, name: tuple[Any, ...] | None, tensor: torch.Tensor) -> Place:
        """Tied weights are copied once. Only tensors that begin at one address can be tied."""
        if (first := self._by_address.get(address := tensor.data_ptr())) is None:
            self._by_address[address] = tensor, (place := self._add(name, tensor))
            return place
        self._by_identity[tensors.identity(first[0])] = first[1]
        if (identity := tensors.identity(tensor)) not in self._by_identity:
            self._by_identity[identity] = self._add(name, tensor)
        return self._by_identity[identity]

    def _add(self, name: tuple[Any, ...] | None, tensor: torch.Tensor) -> Place:
        order, dense = (
            tuple(range(tensor.ndim)),
            tensor.cpu() if devices.has_private_format(tensor) else tensor,
        )
        if dense.is_conj() or dense.is_neg():
            dense = dense.resolve_conj().resolve_neg()
        if not dense.is_contiguous():  # such as channels_last, which then needs no second copy
            order = tuple(sorted(order, key=dense.stride().__getitem__, reverse=True))
            dense = dense.permute(order).contiguous()
        sources, address = self.sources, dense.data_ptr() if dense.is_cpu else None
        first = len(sources)
        for start in range(0, size := dense.nbytes, _CHUNK_BYTES):
            size_bytes = min(_CHUNK_BYTES, size - start)
            sources.append(_Source(name, dense, start, size_bytes, address and address + start))
        return tuple(tensor.shape), order, first, len(sources)

    def write(self, client: Client, key: Key, ranks: int, *, is_alone: bool) -> None:
        """Call after `begin`."""
        keys: list[Any] = [None] * len(self.sources) if is_alone else self._keys()
        written: list[int] = []
        self.unshared = []
        # Ranks that come at the same time share the writing, a batch at a time. Each call wakes the keeper.
        batches = list(self._batches([number for number, key in enumerate(keys) if key]))
        batches.append([number for number, key in enumerate(keys) if not key])
        for sharing in (Sharing.IF_READY, Sharing.IF_READY, Sharing.NOW_OR_NEVER, Sharing.NOW_OR_NEVER):
            left = []
            for batch in filter(None, batches):
                wanted = [(number, keys[number], self.sources[number].size_bytes) for number in batch]
                answers = client.calls.claim(key, written, wanted, sharing)
                written = []
                try:
                    for number, (action, offset) in zip(batch, answers, strict=True):
                        if action is Action.WRITE:
                            self.sources[number].prepare(client.arena, offset)
                            self.sources[number].write(client.arena, offset)
                            written.append(number)
                            self.unshared.append(number)
                        elif action is Action.LATER:
                            left.append(number)
                        elif not self._equals(client.arena, offset, self.sources[number]):
                            keys[number] = None
                            left.append(number)
                finally:
                    copied = (self.sources[number].dense for number in written)
                    for device in {each.device for each in copied if not each.is_cpu}:
                        torch.accelerator.current_stream(device).synchronize()
            batches = [left]
        client.calls.commit(key, written, ranks, self.layout, [])

    def _batches(self, numbers: list[int]) -> Iterator[list[int]]:
        batch, size_bytes = [], 0
        for number in numbers:
            batch.append(number)
            size_bytes += self.sources[number].size_bytes
            if size_bytes >= max(self.size_bytes / _BATCHES, _CHUNK_BYTES) or number == numbers[-1]:
                yield batch
                batch, size_bytes = [], 0

    def _keys(self) -> list[Any]:
        """A few bytes of each chunk tell which other rank's is worth comparing with."""
        samples: dict[int, bytes] = {}
        on_devices: dict[torch.device, dict[int, torch.Tensor]] = {}
        for number, source in enumerate(self.sources):
            if source.name is None:
                continue
            if source.address is not None:
                samples[number] = ctypes.string_at(source.address, min(source.size_bytes, SAMPLE_BYTES))
            else:
                on_devices.setdefault(source.dense.device, {})[number] = source.tensor[:SAMPLE_BYTES]
        for heads in on_devices.values():
            joined = torch.cat(list(heads.values())).cpu()
            for number, head in zip(heads, joined.split([len(each) for each in heads.values()]), strict=True):
                samples[number] = ctypes.string_at(head.data_ptr(), len(head))
        return [
            each.name and (each.name, each.start, samples[number]) for number, each in enumerate(self.sources)
        ]

    def _equals(self, arena: Arena, offset: int, source: _Source) -> bool:
        if source.address is not None:
            return arena.equals(offset, source.address, source.size_bytes)
        if self._bounce is None:
            self._bounce = torch.empty(
                _CHUNK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=source.dense.is_cuda
            )
        self._bounce[: source.size_bytes].copy_(source.tensor)
        return arena.equals(offset, self._bounce.data_ptr(), source.size_bytes)
