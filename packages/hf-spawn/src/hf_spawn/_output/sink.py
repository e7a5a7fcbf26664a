"""Writing from a thread, so that a slow, full or closed destination holds up nothing else."""

import os
import select
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO

_BACKLOG_BYTES = 64 << 20
_BATCH_BYTES = 1 << 20
_PIPE_CHUNK_BYTES = 16 << 10  # small, so that a slow reader is seen to make progress

unfinished: set["Sink"] = set()  # those that the launcher must see to before it exits


class Sink:
    """`open_fd` is called in the thread. Past the backlog, a sink that keeps all spills to a temporary file."""

    def __init__(
        self, name: str, open_fd: Callable[[], int], keeps_all: bool, on_loss: Callable[[str], None]
    ) -> None:
        self.name = name
        self.is_file = False  # known once it is open
        self.progress_at = time.monotonic()
        self.pending_bytes = 0
        self.lost_bytes = 0
        self.reason = ""  # for the first loss
        self._open_fd = open_fd
        self._fd: int | None = None
        self._keeps_all = keeps_all
        self._on_loss = on_loss
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._spill: IO[bytes] | None = None
        self._spilled: deque[tuple[int, int]] = deque()  # offset and size; all of it is older than the queue
        self._is_spilling = False
        self._spill_at = 0.0
        self._dropped_bytes = 0  # that no notice has told of yet
        self._closed = False
        self._changed = threading.Condition()
        unfinished.add(self)
        threading.Thread(target=self._drain, name=f"write {name}", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._changed:
            is_full = self._queued_bytes > _BACKLOG_BYTES
            if is_full and not self._keeps_all:
                self._dropped_bytes += len(data)
            else:
                self._enqueue(data)
                if is_full and not self._is_spilling and time.monotonic() >= self._spill_at:
                    self._is_spilling = True
                    threading.Thread(target=self._spill_out, name=f"spill {self.name}", daemon=True).start()
                return
        self._lose(len(data), "it is not read in time")

    def close(self) -> None:
        """The thread writes what is left, and then closes the descriptor."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def wait_until_written(self, timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self.pending_bytes, timeout_s)

    def _enqueue(self, data: bytes) -> None:
        if self._dropped_bytes:
            notice = (
                b"\nhf-spawn: dropped %d bytes of output that was not read in time\n" % self._dropped_bytes
            )
            data, self._dropped_bytes = notice + data, 0
        if not self.pending_bytes:
            self.progress_at = time.monotonic()
        self._queue.append(data)
        self._queued_bytes += len(data)
        self.pending_bytes += len(data)
        self._changed.notify_all()

    def _take_batch(self) -> bytes:
        batch = bytearray()
        while self._queue and len(batch) < _BATCH_BYTES:
            batch += self._queue.popleft()
        self._queued_bytes -= len(batch)
        return bytes(batch)

    def _spill_out(self) -> None:
        """In a thread of its own: the temporary folder may be on the disk that has stalled."""
        with self._changed:
            data = self._take_batch()
        try:
            self._spill = self._spill or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            offset = self._spill.tell()
            size = self._spill.write(data)
        except OSError:
            offset, size, self._spill_at = 0, 0, time.monotonic() + 10
        with self._changed:
            self._spilled.extend([(offset, size)] if size else [])
            self._queue.appendleft(data[size:])
            self._queued_bytes += len(data) - size
            self._is_spilling = False
            self._changed.notify_all()

    def _drain(self) -> None:
        self._write_out(b"")  # a log file exists even if it stays empty
        while (data := self._next()) is not None:
            self._write_out(data)
        if self._fd is not None:
            try:
                os.close(self._fd)
            except OSError as error:  # NFS tells of a full disk as late as this
                self._lose(0, error.strerror or "")
        if not self.reason:
            unfinished.discard(self)

    def _next(self) -> bytes | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._spilled or (not self._is_spilling and (self._queue or self._closed))
            )
            if not self._spilled:
                return self._take_batch() if self._queue else None
            offset, size = self._spilled.popleft()
        assert self._spill
        return os.pread(self._spill.fileno(), size, offset)

    def _write_out(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            if self._fd is None:
                self._fd = self._open_fd()
                self.is_file = os.path.isfile(self._fd)
            while rest:
                try:
                    size = os.write(self._fd, rest if self.is_file else rest[:_PIPE_CHUNK_BYTES])
                except BlockingIOError:
                    select.select([], [self._fd], [])
                    continue
                rest = rest[size:]
                self._settle(size)
        except OSError as error:  # the next write is tried again: a disk may have room by then
            if rest:
                self._lose(len(rest), error.strerror or "")
                self._settle(len(rest))

    def _settle(self, size: int) -> None:
        with self._changed:
            self.progress_at = time.monotonic()
            self.pending_bytes -= size
            if self._dropped_bytes and not self.pending_bytes:
                self._enqueue(b"")
            self._changed.notify_all()

    def _lose(self, size: int, reason: str) -> None:
        with self._changed:
            is_first, self.reason = not self.reason, self.reason or reason
            self.lost_bytes += size
        if is_first:
            self._on_loss(f"output to {self.name} is being lost: {reason}")
