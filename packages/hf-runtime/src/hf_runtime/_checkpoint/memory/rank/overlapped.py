"""A copy that the device makes beside the next step.

What only an optimiser's step writes is copied on a stream of its own, and that step waits for it on the device.
All else is copied on the script's stream, and so as it is at the call. A write through `.data` leaves no mark
on a tensor, so the script's stream also takes a checksum of each late chunk, which its copy must match.
A late chunk whose memory is yet to be allocated or pinned is left to the thread that finishes the snapshot.
"""

import threading
import weakref
from collections.abc import Collection, Hashable
from typing import Any

import torch

from hf_runtime import _environment
from hf_runtime._checkpoint import devices
from hf_runtime._checkpoint.memory.protocol import Key, Sharing, Wanted
from hf_runtime._checkpoint.memory.rank import holdups
from hf_runtime._checkpoint.memory.rank.client import Client
from hf_runtime._checkpoint.memory.rank.staging import SAMPLE_BYTES, Copy

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_awaited: "weakref.WeakKeyDictionary[Any, list[_Fence]]" = weakref.WeakKeyDictionary()


class ChangedEarlyError(Exception):
    def __init__(self, names: list[str]) -> None:
        self.names = names


def device_of(copy: Copy) -> torch.device | None:
    """None unless the state lies on just one accelerator, beside what the host has."""
    found = {source.dense.device for source in copy.sources if source.address is None}
    return found.pop() if len(found) == 1 else None


class _Fence:
    """The end of a copy, for which an optimiser's step waits."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side, self._is_queued = device, devices.side_stream(device), threading.Event()
        self.done = torch.Event(device)

    def record(self) -> None:
        try:
            self.done.record(self._side)
        finally:
            self._is_queued.set()

    def is_passed(self) -> bool:
        return self._is_queued.is_set() and self.done.query()

    def hold_back(self) -> None:
        with holdups.timed(stream := torch.accelerator.current_stream(self._device)):
            self._is_queued.wait()
            stream.wait_event(self.done)


class Overlapped:
    def __init__(
        self, copy: Copy, device: torch.device, late: Collection[str], optimizers: list[Any]
    ) -> None:
        self._copy, self._device, self._optimizers = copy, device, optimizers
        self._late = [
            number
            for number, source in enumerate(copy.sources)
            if source.address is None and copy.names[number] in late
        ]

    def start(self, client: Client, key: Key) -> None:
        """Call after `begin`. It waits for the device only where memory cannot be pinned."""
        sources, device, self._client, self._key = self._copy.sources, self._device, client, key
        wanted: Wanted = [(number, None, source.size_bytes) for number, source in enumerate(sources)]
        self._offsets = [offset for _, offset in client.calls.claim(key, [], wanted, Sharing.NOW_OR_NEVER)]
        self._copy.unshared = list(range(len(sources)))
        self._deferred = [
            number for number in self._late if not client.arena.is_prepared(self._offsets[number])
        ]
        # Where room may be short, only the caller can make more, or leave the snapshot out.
        ranks_here = _environment.integer("LOCAL_WORLD_SIZE", default=1)
        if self._deferred and not client.arena.has_room(ranks_here * self._copy.paged_bytes()):
            self._deferred = []
        now = set(range(len(sources))).difference(self._deferred)
        for number in sorted(now):
            sources[number].prepare(client.arena, self._offsets[number])
        own, side = torch.accelerator.current_stream(device), devices.side_stream(device)
        self._fence = _Fence(device)
        usual = torch.accelerator.current_stream()
        try:
            self._sums = torch.empty(len(self._late), dtype=torch.int64, device=device)
            self._words = []
            with holdups.timed(own):
                for number, total in zip(self._late, self._sums, strict=True):
                    chunk = sources[number].tensor
                    word = next(size for size in _WORDS if not (chunk.storage_offset() | len(chunk)) % size)
                    self._words.append(_WORDS[word])
                    torch.sum(chunk.view(_WORDS[word]), 0, dtype=torch.int64, out=total)
                for number in sorted(now.difference(self._late)):
                    sources[number].write(client.arena, self._offsets[number])
            side.wait_stream(own)
            torch.accelerator.set_stream(side)
            for number in sorted(now.intersection(self._late)):
                sources[number].write(client.arena, self._offsets[number])
            if not self._deferred:
                self._fence.record()
        except BaseException:  # the memory is about to be handed out again
            own.synchronize()
            side.synchronize()
            raise
        finally:
            torch.accelerator.set_stream(own)
            torch.accelerator.set_stream(usual)

    def hold_optimizers_back(self) -> None:
        """Call once `finish` is under way, or they could wait for ever."""
        for optimizer in self._optimizers:
            if optimizer not in _awaited:
                optimizer.register_step_pre_hook(_hold_back)
            _awaited[optimizer] = [
                *(each for each in _awaited.get(optimizer, ()) if not each.is_passed()),
                self._fence,
            ]

    def finish(self, ranks: int, *, is_alone: bool) -> None:
        """In another thread. The caller abandons the draft if this raises."""
        copy, arena = self._copy, self._client.arena
        try:
            devices.enter(devices.side_stream(self._device))
            for number in self._deferred:
                copy.sources[number].prepare(arena, self._offsets[number])
                copy.sources[number].write(arena, self._offsets[number])
        finally:
            if self._deferred:
                self._fence.record()
            self._fence.done.synchronize()  # after an error too, since the memory is handed out again
        changed = [
            copy.names[number]
            for number, word, total in zip(self._late, self._words, self._sums.tolist(), strict=True)
            if _sum(arena.tensor(self._offsets[number], copy.sources[number].size_bytes).view(word)) != total
        ]
        if changed:
            raise ChangedEarlyError(changed)
        written = list(range(len(copy.sources)))
        self._client.calls.claim(self._key, written, [], Sharing.PROVEN)
        if not is_alone:
            self._share()
        self._client.calls.commit(self._key, [], ranks, copy.layout, [])

    def _share(self) -> None:
        arena, calls, sources = self._client.arena, self._client.calls, self._copy.sources
        named: list[tuple[int, Hashable]] = [
            (number, (each.name, each.start, bytes(arena.view(offset, each.size_bytes)[:SAMPLE_BYTES])))
            for number, (each, offset) in enumerate(zip(sources, self._offsets, strict=True))
            if each.name
        ]
        equal = [
            number
            for number, offset in calls.offer(self._key, named)
            if arena.equals(offset, arena.address(self._offsets[number], 0), sources[number].size_bytes)
        ]
        calls.adopt(self._key, equal)


def _sum(words: torch.Tensor) -> int:
    return int(words.sum(dtype=torch.int64))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _hold_back(optimizer: Any, *_: Any) -> None:
    awaited, _awaited[optimizer] = _awaited.get(optimizer, []), []
    for fence in awaited:
        fence.hold_back()
