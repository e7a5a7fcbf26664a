"""Writing the history. A thread for each folder does it, so a slow or full disk holds up nothing."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_spawn._history import files
from hf_spawn._history.events import FORMAT_VERSION, Event, Live, event_to_json
from hf_spawn._os.memfd import memfd_create

_LEADER_WAIT_S = 2.0  # for node 0 to claim a folder that it shares with us
_CLOSE_WAIT_S = 5.0
_RETRY_S = 1.0


class HistoryWriter:
    def __init__(self, folders: Sequence[Path], warn: Callable[[str], None]) -> None:
        self._folders = [_Folder(folder) for folder in dict.fromkeys(map(Path.resolve, folders))]
        self._warn = warn
        self._memory_fd = memfd_create(files.LIVE_MEMORY)

    def write(self, live: Live, new: Sequence[Event] = (), even_if_shared: bool = False) -> None:
        """Where nodes share a folder only the lowest writes, unless it is lost: `even_if_shared`."""
        text = json.dumps({"version": FORMAT_VERSION, **asdict(live)}).encode()
        os.pwrite(self._memory_fd, text, 0)  # its reader ignores what a longer one has left behind
        for folder in self._folders:
            folder.hand_over(live, text, new, even_if_shared)
        self._report_errors()

    def stacks_request(self) -> str | None:
        """The name that `hf-watch stacks` has given its question."""
        return next(filter(None, (folder.stacks_request for folder in self._folders)), None)

    def answer_stacks(self, document: dict[str, Any]) -> None:
        for folder in self._folders:
            if folder.stacks_request == document["request"]:
                folder.stacks = document

    def close(self) -> None:
        for folder in self._folders:
            if not folder.flush(_CLOSE_WAIT_S):
                self._warn(f"the end of the job's history is missing from {folder.path}")
        self._report_errors()
        os.close(self._memory_fd)

    def _report_errors(self) -> None:
        for folder in self._folders:
            if folder.error:
                self._warn(f"cannot write the job's history in {folder.path}: {folder.error}; still trying")


class _Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.error: str | None = None
        self.stacks_request: str | None = None
        self.stacks: dict[str, Any] | None = None
        self._changed = threading.Condition()
        self._newest: tuple[Live, bytes, bool] | None = None
        self._events: list[Event] = []
        self._attempt = ""
        self._is_shared = False
        threading.Thread(target=self._run, name="history", daemon=True).start()

    def hand_over(self, live: Live, text: bytes, new: Sequence[Event], even_if_shared: bool) -> None:
        with self._changed:
            self._events += new
            self._newest = (live, text, even_if_shared or bool(self._newest and self._newest[2]))
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: not self._newest or self.error, timeout_s)
            return not self._newest

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._newest)
                work, count = self._newest, len(self._events)
            assert work
            try:
                self._write(*work, count)
                self.error = None
            except OSError as error:
                self.error = error.strerror
            with self._changed:
                if self._newest is work and not self.error:
                    self._newest = None
                self._changed.notify_all()
            if self.error:
                time.sleep(_RETRY_S)

    def _write(self, live: Live, text: bytes, even_if_shared: bool, count: int) -> None:
        unfinished = self._take_over(live) if live.attempt != self._attempt else []
        if live.node and not self._is_shared:
            self._is_shared = self._has_lower_writer(live)
        is_ours = even_if_shared or not self._is_shared
        if is_ours:
            self._append([*unfinished, *self._events[:count]])
        self._attempt = live.attempt
        with self._changed:
            del self._events[:count]
        if is_ours:
            self._replace(files.LIVE_FILE, text)
            self._serve_stacks()

    def _take_over(self, live: Live) -> list[Event]:
        """Begin an attempt. Returns the end of an earlier one that its launcher never recorded."""
        self.path.mkdir(parents=True, exist_ok=True)
        was_alone, self._is_shared = bool(self._attempt) and not self._is_shared, False
        deadline = time.monotonic() + (0 if was_alone else _LEADER_WAIT_S)
        while live.node and not self._has_lower_writer(live) and time.monotonic() < deadline:
            with self._changed:
                if self._changed.wait_for(lambda: self._newest and not self._newest[0].running, 0.2):
                    break
        earlier = self._read_live()
        is_orphan = earlier and earlier.running and earlier.attempt not in (live.attempt, self._attempt)
        return [files.killed(earlier)] if earlier and is_orphan else []

    def _has_lower_writer(self, live: Live) -> bool:
        other = self._read_live()
        return bool(other and other.attempt == live.attempt and other.node < live.node)

    def _read_live(self) -> Live | None:
        with contextlib.suppress(files.NewerFormat):
            return files.read_live(self.path / files.LIVE_FILE)
        return None

    def _append(self, new: Sequence[Event]) -> None:
        if new:
            with (self.path / files.EVENTS_FILE).open("a+b") as file:
                size = file.tell()
                is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
                lines = "".join(json.dumps(event_to_json(event)) + "\n" for event in new)
                file.write((b"\n" if is_torn else b"") + lines.encode())

    def _replace(self, name: str, text: bytes) -> None:
        partial = self.path / f".{name}.{os.urandom(4).hex()}"
        try:
            partial.write_bytes(text)
            partial.replace(self.path / name)
        finally:
            partial.unlink(missing_ok=True)

    def _serve_stacks(self) -> None:
        if self.stacks:
            self._replace(files.STACKS_FILE, json.dumps(self.stacks).encode())
            self.stacks = None
        self.stacks_request = None
        with contextlib.suppress(FileNotFoundError):
            self.stacks_request = (self.path / files.STACKS_REQUEST_FILE).read_text(errors="replace")[:64]
