"""What `Checkpointer` asks of a place that keeps checkpoints."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from hf_runtime._checkpoint.storage.checksums import Checksums
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._errors import CheckpointError

MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True, order=True)
class Entry:
    step: int
    revision: int
    """Saving a step again adds a revision, because a folder cannot be replaced atomically."""
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / MANIFEST_FILE


class Storage(Protocol):
    """One rank makes these calls for all. Every rank writes into the folder of `begin`, and reads an entry's `path`."""

    def lock(self) -> None:
        """Keeps other jobs from writing for as long as this object lives. Raises `CheckpointError` if one does."""

    def other_writer(self) -> str | None:
        """Who else holds the lock."""

    def entries(self) -> list[Entry]:
        """The committed checkpoints, newest first."""

    def begin(self) -> Path:
        """Takes the lock, and gives an empty folder that `entries` does not list."""

    def commit(
        self, scratch: Path, point: Point, sealed: Checksums, save_s: float, not_finite: str | None
    ) -> Entry:
        """Makes that folder a checkpoint, all at once, so that a kill leaves it either whole or unlisted."""

    def aside(self) -> AbstractContextManager["Storage"]:
        """A place beside this one that `entries` does not list, and that is gone after the block."""

    def discard(self, scratch: Path) -> None: ...

    def mark_rolled_back(self, entry: Entry) -> None: ...

    def prune(
        self, saved: Entry, keep: int | None, keep_every: int | None, unsound: Collection[Path]
    ) -> None:
        """Keeps `keep` sound steps up to the one just saved. Later steps, and other histories, are left alone."""

    def free_bytes(self) -> int: ...


def candidates(found: list[Entry], step: int | None, *, in_memory: Collection[int] = ()) -> list[Entry]:
    """Those to try, in order. A step that is asked for must be there."""
    chosen = [entry for entry in found if step in (None, entry.step)]
    if step is not None and not chosen:
        steps = sorted({*in_memory, *(entry.step for entry in found)})
        raise CheckpointError(f"there is no step {step}; " + (f"it has {steps}" if steps else "it has none"))
    return chosen
