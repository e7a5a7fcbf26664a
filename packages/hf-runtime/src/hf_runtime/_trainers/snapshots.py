"""Snapshots beside a trainer's own checkpoints.

A trainer wants its counters before it has built its optimiser. So a snapshot is restored in two parts: first the
note, which holds all that is small, and later the model and optimisers, in place.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint.checkpointer import Checkpointer
from hf_runtime._checkpoint.memory import file_rendezvous
from hf_runtime._errors import CheckpointError
from hf_runtime._trainers import resume_state

_log = logging.getLogger("hf_runtime")
FOLDER = "_snapshots"  # `push_to_hub` leaves out names that begin so


class Snapshots(Checkpointer):
    """All ranks make the same calls."""

    def __init__(self, root: str, every: int) -> None:
        super().__init__(Path(root, FOLDER), keep=1)
        self._every, self._last_step = every, 0
        self._said: set[str] = set()

    def is_due(self, step: int) -> bool:
        """A Lightning module with two optimisers counts two steps a batch, and so may skip a multiple."""
        return step // self._every != self._last_step // self._every

    def take(self, step: int, live: dict[str, Any], note: bytes) -> None:
        self.snapshot(step, {**live, "note": note, "version": resume_state.VERSION})
        self._last_step = step

    def newest(self, *, has_checkpoint: bool) -> tuple[int, bytes] | None:
        """Its step and its note. With a checkpoint of the trainer's to go back to, none need be sound."""
        found: dict[str, Any] = {"note": None, "version": None}
        try:
            step = self.load_part(found)
        except CheckpointError:
            if (
                has_checkpoint
                and self._unsound
                and self._unsound >= {each.path for each in self._storage.entries()}
            ):
                return None
            raise
        if step is None:
            return None
        resume_state.check_version(found, self.directory)
        return step, found["note"]

    def load_part(self, part: dict[str, Any]) -> int | None:
        """Only `load` tells of the resume."""
        try:
            with progress.phase("restoring"):
                return self._restore(self._join(), part, None, partial=True).step
        except CheckpointError as error:
            raise CheckpointError(f"Cannot resume from {self.directory}: {error}.") from error

    def load(self, step: int, live: dict[str, Any]) -> None:
        if self.restore(live) != step:
            raise CheckpointError(
                f"The snapshot of step {step} went while it was being restored. Start again."
            )
        self._last_step = step

    def pass_over(self, *, is_outdated: bool) -> None:
        """The trainer starts from something else, so no later attempt may resume from these."""

        def clear_folder() -> None:
            file_rendezvous.wait_for_all(self.directory)
            for entry in self._storage.entries():
                if is_outdated and entry.path not in self._unsound:
                    shutil.rmtree(entry.path)
                else:
                    aside = entry.path.with_name(f"passed-over-{entry.path.stat().st_mtime_ns}")
                    aside.mkdir()
                    _log.warning(
                        "The trainer does not resume from an earlier run's last snapshot, so that is moved to %s.",
                        entry.path.rename(aside / entry.path.name),
                    )

        ranks, memory = self._join(), self._memory()
        with memory.survey(ranks):
            ranks.on_rank_0(clear_folder)
            memory.resume(ranks, None)

    def _warn(self, rank: int, warnings: list[str]) -> None:
        """Each part of a restore passes over the same steps."""
        super()._warn(rank, [each for each in warnings if each not in self._said])
        self._said.update(warnings)

    def trainer_saved(self, step: int) -> None:
        """So that a suspend does not write the same state twice."""
        self._memory().saved_elsewhere(step)
