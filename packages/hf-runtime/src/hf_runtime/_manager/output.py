"""The manager's stdout and stderr. Threads do the writing, so a stalled reader or a full disk holds up nobody."""

import collections
import contextlib
import errno
import logging
import os
import select
import stat
import threading
import time
from collections.abc import Callable, Iterator

_log = logging.getLogger("hf_runtime")
_BACKLOG_BYTES = 32 << 20
_CHUNK_BYTES = 4096  # a pipe's page, so that a slow reader's progress shows
STALL_S = 2.0
_RETRY_S = 0.2


class OutputStream:
    """One destination. Past the backlog, a writer waits for a reader that moves, and for a file that has room."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self._name = descriptor, name
        self.is_terminal = os.isatty(descriptor)
        self.is_hurried = False
        """While the job saves for a suspend, when it must not wait even for a reader that moves."""
        self._is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        self._queue: collections.deque[bytes] = collections.deque()
        self._queued_bytes = self._lost_bytes = 0
        self._moved_at = time.monotonic()
        self._error: str | None = None
        self._cause: str | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name=f"hf-runtime-{name}", daemon=True).start()

    def relay(self, data: bytes) -> None:
        with self._changed:
            while self._is_full and not self.is_hurried and not self._is_stuck(STALL_S):
                self._changed.wait(0.1)
            if not self._is_full or (self._is_file and not self._error):
                self.put(data)
                return
            self._lost_bytes += len(data)
        self._blame(self._error or "its reader does not keep up")

    def put(self, data: bytes) -> None:
        """For the manager's own few lines, which never wait."""
        with self._changed:
            if not self._queued_bytes:
                self._moved_at = time.monotonic()
            self._queue.append(data)
            self._queued_bytes += len(data)
            self._changed.notify_all()

    def finish(self, patience_s: Callable[[], float]) -> None:
        with self._changed:
            if self._error:
                self._changed.wait(2 * _RETRY_S)  # for a last try
            while self._queued_bytes and not self._is_stuck(patience_s()):
                self._changed.wait(0.1)
            lost_bytes, self._lost_bytes = self._lost_bytes + self._queued_bytes, 0
        if lost_bytes:
            cause = self._error or self._cause or "its reader has stalled"
            _log.warning("%d bytes of output to %s are lost: %s.", lost_bytes, self._name, cause)

    def wait_briefly(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued_bytes or self._is_stuck(STALL_S), STALL_S)

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    @property
    def _is_full(self) -> bool:
        return self._queued_bytes > _BACKLOG_BYTES

    def _is_stuck(self, patience_s: float) -> bool:
        return self.has_failed or (not self._is_file and time.monotonic() - self._moved_at > patience_s)

    def _blame(self, cause: str) -> None:
        if self._cause is None:
            self._cause = cause
            _log.warning("Output to %s is not getting through: %s. The job goes on.", self._name, cause)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = memoryview(self._queue.popleft())
            while data:
                done = self._write(data)
                data = data[done:]
                with self._changed:
                    self._queued_bytes -= done
                    if not data:
                        self._changed.notify_all()

    def _write(self, data: memoryview) -> int:
        """How many bytes are dealt with."""
        try:
            written = os.write(self.descriptor, data if self._is_file else data[:_CHUNK_BYTES])
        except BlockingIOError:
            select.select([], [self.descriptor], [])
            return 0
        except OSError as error:
            self._error = error.strerror or str(error)
            self._blame(self._error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # someone may make room
                time.sleep(_RETRY_S)
                return 0
            with self._changed:
                self._lost_bytes += len(data)
            return len(data)
        self._moved_at, self._error = time.monotonic(), None
        return written


class _Messages(logging.Handler):
    def __init__(self, streams: list[OutputStream]) -> None:
        super().__init__()
        self._streams = streams

    def emit(self, record: logging.LogRecord) -> None:
        stream = self._streams[0 if self._streams[-1].has_failed else -1]
        stream.put(f"hf-runtime: {self.format(record)}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def streams(patience_s: Callable[[], float]) -> Iterator[list[OutputStream]]:
    """For stdout and stderr, or one for both where they are the same file, which keeps their order.

    At the end, a reader that has stalled for `patience_s()` is given up.
    """
    opened = [OutputStream(1, "stdout"), *([] if os.path.sameopenfile(1, 2) else [OutputStream(2, "stderr")])]
    _log.addHandler(handler := _Messages(opened))
    _log.propagate = False
    try:
        yield opened
    finally:
        for stream in opened:
            stream.finish(patience_s)
        for stream in opened:  # for the words about what was lost
            stream.wait_briefly()
        _log.removeHandler(handler)
        _log.propagate = True
