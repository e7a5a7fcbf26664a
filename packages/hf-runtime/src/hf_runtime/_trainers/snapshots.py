"""Snapshots beside a trainer's own checkpoints.

A trainer wants its counters before it has built its optimiser. So a snapshot is restored in two parts: first the
note, which holds all that is small, and later the model and optimisers, in place.
"""

import logging
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.memory import file_rendezvous
from hf_runtime._checkpoint.storage.posix import PosixStorage
from hf_runtime._checkpoint.storage.retention import Retention
from hf_runtime._checkpoint.tiered import TieredStore
from hf_runtime._checkpoint.tiers.base import NothingSoundError
from hf_runtime._errors import CheckpointError
from hf_runtime._trainers import resume_state

_log = logging.getLogger("hf_runtime")
FOLDER = "_snapshots"  # `push_to_hub` leaves out names that begin so


class SnapshotStore:
    """All ranks make the same calls."""

    def __init__(self, root: Path, every: int) -> None:
        self.directory, self._every, self._last_step = root / FOLDER, every, 0
        self._store = TieredStore(PosixStorage(str(self.directory)), Retention(keep=1))
        self._said: set[str] = set()  # each part of a restore passes over the same steps

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotStore, (self.directory.parent, self._every)

    def is_due(self, step: int) -> bool:
        """A Lightning module with two optimisers counts two steps a batch, and so may skip a multiple."""
        return step // self._every != self._last_step // self._every

    def take(self, step: int, live: dict[str, Any], note: bytes) -> None:
        self._store.snapshot(step, {**live, "note": note, "version": resume_state.VERSION})
        self._last_step = step

    def newest(self, *, has_checkpoint: bool) -> tuple[int, bytes] | None:
        """Its step and its note. With a checkpoint of the trainer's to go back to, none need be sound."""
        found: dict[str, Any] = {"note": None, "version": None}
        try:
            if (step := self.load_part(found)) is None:
                return None
        except NothingSoundError:
            if has_checkpoint:
                return None
            raise
        resume_state.check_version(found, self.directory)
        return step, found["note"]

    def load_part(self, part: dict[str, Any]) -> int | None:
        """Only `load` tells of the resume."""
        return self._store.restore(part, None, partial=True, said=self._said)[0]

    def load(self, step: int, live: dict[str, Any]) -> None:
        self._last_step, (restored, line) = (
            step,
            self._store.restore(live, None, partial=False, said=self._said),
        )
        if restored != step:
            raise CheckpointError(
                f"The snapshot of step {step} went while it was being restored. Start again."
            )
        reporting.restored(step, first_rank=self._store.join().rank == 0, line=line)

    def pass_over(self, *, is_outdated: bool) -> None:
        """The trainer starts from something else, so no later attempt may resume from these."""

        def clear_folder() -> None:
            file_rendezvous.wait_for_all(self.directory)
            for entry in self._store.storage.entries():
                if is_outdated and entry not in self._store.disk.unsound:
                    self._store.storage.remove(entry)
                    continue
                path = self.directory / entry.name
                (aside := path.with_name(f"passed-over-{path.stat().st_mtime_ns}")).mkdir()
                why = "The trainer does not resume from an earlier run's last snapshot"
                _log.warning("%s, so that is moved to %s.", why, path.rename(aside / path.name))

        self._store.join().on_rank_0(clear_folder)
        self._store.drop_snapshots()
        self._last_step = 0

    def trainer_saved(self, step: int) -> None:
        """So that a suspend does not write the same state twice."""
        self._store.writer.saved(step, None)
