"""Hands out extents of one file in shared memory, and takes them back for reuse."""

import ctypes
import heapq
import os
import tempfile
from collections import defaultdict

from hf_runtime._checkpoint.memory.protocol import FOLDER, WINDOW_BYTES, in_pages

_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_IDLE_ROUNDS = 8
_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Pool:
    """The file has no name, so the kernel frees it with its last user. Ranks put pages behind the extents."""

    def __init__(self) -> None:
        with tempfile.TemporaryFile(dir=FOLDER) as file:
            self.descriptor = os.dup(file.fileno())
        self.released: dict[object, list[int]] = {}
        """For each client, the freed extents that it has yet to hear of."""
        self._end = self._length = self._round = 0
        self._free: dict[int, dict[int, list[tuple[int, int]]]] = defaultdict(dict)
        """By size and home, a heap of offsets with the round since which each is free."""

    def take(self, size_bytes: int, home: int) -> tuple[int, int]:
        """An offset and its home: the rank that first wrote there, and on whose NUMA node the pages lie."""
        size = in_pages(size_bytes)
        if homes := self._free.get(size):
            home = home if home in homes else next(iter(homes))
            offset, _ = heapq.heappop(homes[home])
            if not homes[home]:
                del homes[home]
            return offset, home
        if self._end + size > self._length:
            self._end, self._length = self._length, self._length + WINDOW_BYTES
            os.ftruncate(self.descriptor, self._length)
        self._end += size
        return self._end - size, home

    def give_back(self, offset: int, size_bytes: int, home: int) -> None:
        heapq.heappush(self._free[in_pages(size_bytes)].setdefault(home, []), (offset, self._round))

    def next_round(self) -> None:
        self._round += 1

    def trim(self, home: int | None, needed: set[int]) -> None:
        """Frees the pages of extents that `home`, or any for None, has no use for, or that have long been idle."""
        needed = set(map(in_pages, needed))
        for size, homes in list(self._free.items()):
            for owner, heap in list(homes.items()):
                is_useless = home in (owner, None) and size not in needed
                gone = {each for each in heap if is_useless or self._round - each[1] > _IDLE_ROUNDS}
                for offset, _ in gone:
                    _fallocate(self.descriptor, _PUNCH_HOLE, offset, size)
                    for untold in self.released.values():
                        untold.append(offset)
                if gone:
                    heap[:] = sorted(set(heap) - gone)
                if not heap:
                    del homes[owner]
            if not homes:
                del self._free[size]
