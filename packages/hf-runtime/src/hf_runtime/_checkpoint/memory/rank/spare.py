"""The memory for a rank's second snapshot, which a thread allocates and pins while training goes on."""

import threading

import torch

from hf_runtime._checkpoint import devices
from hf_runtime._checkpoint.background import Task
from hf_runtime._checkpoint.memory.protocol import Key, Sharing, SnapshotId, Wanted
from hf_runtime._checkpoint.memory.rank.client import Client


class Spare:
    """A draft that is never written, so that no other rank takes its extents. The next snapshot meets any error anew."""

    def __init__(self, keeper: Client, rank: int, sizes: list[int], device: torch.device) -> None:
        self._keeper, self._stopping = keeper, threading.Event()
        self.key: Key = rank, SnapshotId(-1, 0, 0)
        self.task = Task("spare", lambda: self._prepare(sizes, device), daemon=True)

    def _prepare(self, sizes: list[int], device: torch.device) -> None:
        calls = self._keeper.calls
        devices.enter(devices.side_stream(device))
        calls.begin(self.key, None)
        wanted: Wanted = [(number, None, size_bytes) for number, size_bytes in enumerate(sizes)]
        for (_, offset), size_bytes in zip(
            calls.claim(self.key, [], wanted, Sharing.NOW_OR_NEVER), sizes, strict=True
        ):
            if not self._stopping.is_set():
                self._keeper.arena.prepare(offset, size_bytes, device.type)

    def stop(self, timeout_s: float | None = None) -> None:
        """With as much as is ready."""
        self._stopping.set()
        self.task.join(timeout_s)
