"""A folder on a file system that all nodes share.

A checkpoint is written under a hidden name and renamed when whole, so a visible one was whole once.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._checkpoint.storage.checksums import Checksums
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._checkpoint.storage.lock import Lock, acquire, other_writer
from hf_runtime._checkpoint.storage.manifest import (
    ROLLED_BACK_FILE,
    DamagedError,
    read_manifest,
    write_manifest,
)
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._files import NewerFormatError, sync

_SCRATCH = ".incomplete-"


class PosixStorage:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock: Lock | None = None

    def lock(self) -> None:
        self._lock = acquire(self._directory)

    def unlock(self) -> None:
        self._lock = None

    def other_writer(self) -> str | None:
        return other_writer(self._directory)

    def entries(self) -> list[Entry]:
        try:
            names = with_retries(lambda: os.listdir(self._directory))
        except FileNotFoundError:
            return []
        matches = filter(None, (re.fullmatch(r"step-([0-9]+)(?:\.([0-9]+))?", name) for name in names))
        return sorted(
            (Entry(int(m[1]), int(m[2] or 0), self._directory / m[0]) for m in matches), reverse=True
        )

    def begin(self) -> Path:
        self.lock()
        for leftover in self._directory.glob(f"{_SCRATCH}*"):
            self.discard(leftover)
        scratch = self._new_scratch()
        scratch.mkdir()
        return scratch

    def commit(
        self, scratch: Path, point: Point, sealed: Checksums, save_s: float, not_finite: str | None
    ) -> Entry:
        write_manifest(scratch, point, sealed, save_s, not_finite)
        step = point.step
        revision = max((entry.revision + 1 for entry in self.entries() if entry.step == step), default=0)
        path = scratch.rename(self._directory / (f"step-{step:08d}" + (f".{revision}" if revision else "")))
        sync(self._directory)
        sync(self._directory.parent)  # the folder itself may be new
        return Entry(step, revision, path)

    @contextlib.contextmanager
    def aside(self) -> Iterator["PosixStorage"]:
        folder = PosixStorage(self._new_scratch())
        try:
            yield folder
        finally:
            folder.unlock()
            self.discard(folder._directory)

    def discard(self, scratch: Path) -> None:
        shutil.rmtree(scratch, ignore_errors=True)

    def mark_rolled_back(self, entry: Entry) -> None:
        if entry.path.is_dir():
            (entry.path / ROLLED_BACK_FILE).touch()
            sync(entry.path)

    def prune(
        self, saved: Entry, keep: int | None, keep_every: int | None, unsound: Collection[Path]
    ) -> None:
        kept_steps: set[int] = set()
        history = read_manifest(saved).point.history
        for entry in self.entries():
            if entry > saved:
                continue
            is_milestone = keep is None or (keep_every is not None and entry.step % keep_every == 0)
            try:
                manifest = read_manifest(entry)
            except DamagedError:
                manifest = None
            except NewerFormatError:
                continue
            if manifest and not history.includes(manifest.point):
                continue
            # Of the checkpoints that have diverged, only the latest stays, to be looked at.
            has_diverged = manifest is not None and manifest.not_finite is not None and entry != saved
            is_surplus = has_diverged or len(kept_steps) >= (keep or 0)
            if entry.step in kept_steps or (is_surplus and not is_milestone):
                # Hidden first: a kill in the middle must not leave half a checkpoint in view.
                self.discard(entry.path.rename(self._new_scratch()))
            elif manifest and not manifest.objection and entry.path not in unsound:
                kept_steps.add(entry.step)

    def free_bytes(self) -> int:
        folders = (self._directory, *self._directory.parents)
        return shutil.disk_usage(next(each for each in folders if each.exists())).free

    def _new_scratch(self) -> Path:
        return self._directory / f"{_SCRATCH}{os.urandom(6).hex()}"
