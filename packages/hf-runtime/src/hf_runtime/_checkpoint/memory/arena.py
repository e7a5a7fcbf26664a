"""The keeper's file, as this process sees it."""

import ctypes
import errno
import logging
import mmap
import os
import threading
from collections import Counter
from collections.abc import Callable

import psutil
import torch
import xxhash

from hf_runtime._checkpoint import devices
from hf_runtime._checkpoint.memory import cgroup
from hf_runtime._checkpoint.memory.protocol import WINDOW_BYTES, Record, in_pages
from hf_runtime._errors import CheckpointError

_log = logging.getLogger("hf_runtime")
_POPULATE_READ = 22  # Linux 5.14. It maps a range far quicker than one fault a page does.
_HEADROOM_BYTES = 64 << 20  # for what the job allocates meanwhile, and to tell of the error
_SPARE_SHARE = 0.1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class NoRoomError(CheckpointError):
    limit_bytes: int | None = None
    """The cgroup's, if that is what is full."""


class Arena:
    """An extent stays mapped until the keeper frees it, which it does to none that is held or in a snapshot."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._orphaned_in: int | None = None
        self._windows: dict[int, int] = {}
        self._addresses: dict[int, int] = {}
        self._extents_in: Counter[int] = Counter()
        self._lock = threading.Lock()
        self._reserved: set[int] = set()
        self._unpins: dict[int, Callable[[], object]] = {}
        self._can_pin = True
        self.leaves_room = False
        """Whether the job comes first. Its loaders need shared memory too, and its saves need the host's."""

    def orphan(self) -> None:
        """Its keeper is dead, so the memory is to go with the last reader."""
        self._orphaned_in = os.getpid()

    def __del__(self) -> None:
        if self._orphaned_in and self._orphaned_in == os.getpid():
            self.forget(list(self._addresses))
            os.close(self._descriptor)

    def address(self, offset: int, size_bytes: int) -> int:
        if (address := self._addresses.get(offset)) is not None:
            return address
        window, inner = divmod(offset, WINDOW_BYTES)
        with self._lock:
            if window not in self._windows:
                self._windows[window] = self._map(window)
            self._extents_in[window] += offset not in self._addresses
            address = self._addresses[offset] = self._windows[window] + inner
        _libc.madvise(address, size_bytes, _POPULATE_READ)
        return address

    def _map(self, window: int) -> int:
        # Python's own mmap would hold a descriptor for each window.
        access, offset = mmap.PROT_READ | mmap.PROT_WRITE, window * WINDOW_BYTES
        start: int = _libc.mmap(None, WINDOW_BYTES, access, mmap.MAP_SHARED, self._descriptor, offset)
        if start == ctypes.c_void_p(-1).value:
            raise CheckpointError(f"shared memory cannot be mapped: {os.strerror(ctypes.get_errno())}")
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_DONTDUMP):
            _libc.madvise(start, WINDOW_BYTES, advice)
        return start

    def view(self, offset: int, size_bytes: int) -> memoryview:
        return memoryview((ctypes.c_ubyte * size_bytes).from_address(self.address(offset, size_bytes))).cast(
            "B"
        )

    def tensor(self, offset: int, size_bytes: int) -> torch.Tensor:
        return torch.frombuffer(self.view(offset, size_bytes), dtype=torch.uint8)

    def digest(self, offset: int, size_bytes: int) -> bytes:
        return xxhash.xxh3_128_digest(self.view(offset, size_bytes))

    def digests(self, record: Record) -> list[bytes]:
        return [*(self.digest(*extent) for extent in record.extents), xxhash.xxh3_128_digest(record.layout)]

    def is_intact(self, record: Record) -> bool:
        return self.digests(record) == record.digests

    def equals(self, offset: int, address: int, size_bytes: int) -> bool:
        return not _libc.memcmp(self.address(offset, size_bytes), address, size_bytes)

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Call before a write. The pages follow this rank's NUMA policy, and a lack of them is no SIGBUS."""
        if offset not in self._reserved:
            if self._is_hole(offset) and (full := self._lack_of(size_bytes)):
                raise full
            try:
                os.posix_fallocate(self._descriptor, offset, in_pages(size_bytes))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT):
                    raise NoRoomError("shared memory is full") from None
                raise
            self._reserved.add(offset)

    def _is_hole(self, offset: int) -> bool:
        """False for an extent that was written before, by any rank, and so costs nothing more."""
        try:
            return os.lseek(self._descriptor, offset, os.SEEK_DATA) != offset
        except OSError:  # no data from there on
            return True

    def is_prepared(self, offset: int) -> bool:
        """Whether a device can write there at once."""
        return offset in self._reserved and (offset in self._unpins or not self._can_pin)

    def has_room(self, size_bytes: int) -> bool:
        return not self._lack_of(size_bytes)

    def _lack_of(self, size_bytes: int) -> NoRoomError | None:
        spare, host, usage = (
            _SPARE_SHARE * self.leaves_room,
            psutil.virtual_memory(),
            os.fstatvfs(self._descriptor),
        )
        limit = cgroup.exceeded_limit(size_bytes + _HEADROOM_BYTES, spare)
        if limit or size_bytes + _HEADROOM_BYTES + spare * host.total > host.available:
            (full := NoRoomError("the job's memory limit is reached")).limit_bytes = limit or host.total
            return full
        # A tmpfs without a size has no blocks.
        if usage.f_blocks and size_bytes > (usage.f_bavail - spare * usage.f_blocks) * usage.f_frsize:
            return NoRoomError("shared memory is full")
        return None

    def prepare(self, offset: int, size_bytes: int, kind: str | None) -> None:
        """Reserves it, and pins it for that kind of device, if any."""
        self.reserve(offset, size_bytes)
        if kind and self._can_pin and offset not in self._unpins:
            try:
                self._unpins[offset] = devices.pin(
                    kind, self.address(offset, size_bytes), in_pages(size_bytes)
                )
            except OSError as error:
                self._can_pin = False
                _log.warning("Snapshots cannot be pinned (%s), so they are slower and block the host.", error)

    def forget(self, offsets: list[int]) -> None:
        """The keeper has freed these extents, and will not hand them out again."""
        for offset in offsets:
            if unpin := self._unpins.pop(offset, None):
                unpin()
            self._reserved.discard(offset)
            window = offset // WINDOW_BYTES
            with self._lock:
                if self._addresses.pop(offset, None) is not None:
                    self._extents_in[window] -= 1
                    if not self._extents_in[window]:  # or changing shapes would pile up page tables
                        del self._extents_in[window]
                        _libc.munmap(self._windows.pop(window), WINDOW_BYTES)
