"""Snapshots beside a trainer's own checkpoints.

A trainer wants its counters before it has built its optimiser. So a snapshot is restored in two parts: first the
note, which holds all that is small, and later the model and optimisers, in place.
"""

import logging
import shutil
from pathlib import Path
from typing import Any

from hf_runtime._checkpoint.checkpointer import Checkpointer
from hf_runtime._checkpoint.storage import meeting
from hf_runtime._errors import CheckpointError
from hf_runtime._notice import watchers
from hf_runtime._trainers import notes

_log = logging.getLogger("hf_runtime")
FOLDER = "_snapshots"  # `push_to_hub` leaves out names that begin so


class Snapshots(Checkpointer):
    """All ranks make the same calls."""

    def __init__(self, root: str, every: int) -> None:
        super().__init__(Path(root, FOLDER), keep=1)
        self._every, self._last_step = every, 0

    def is_due(self, step: int) -> bool:
        """A Lightning module with two optimisers counts two steps a batch, and so may skip a multiple."""
        return step // self._every != self._last_step // self._every

    def take(self, step: int, live: dict[str, Any], note: bytes) -> None:
        self.snapshot(step, {**live, "note": note, "version": notes.VERSION})
        self._last_step = step

    def newest(self) -> tuple[int, bytes] | None:
        """Its step and its note."""
        found: dict[str, Any] = {"note": None, "version": None}
        with watchers.phase("restoring"):
            step = self._restore(self._join(), found, None, partial=True).step
        if step is None:
            return None
        notes.check_version(found, self.directory)
        return step, found["note"]

    def load(self, step: int, live: dict[str, Any]) -> None:
        if self.restore(live) != step:
            raise CheckpointError(
                f"The snapshot of step {step} went while it was being restored. Start again."
            )
        self._last_step = step

    def pass_over(self, *, is_outdated: bool) -> None:
        """The trainer starts from something else, so no later attempt may resume from these."""

        def clear_folder() -> None:
            meeting.wait_for_all(self.directory)
            for entry in self._storage.entries():
                if is_outdated:
                    shutil.rmtree(entry.path)
                else:
                    aside = entry.path.with_name(f"passed-over-{entry.path.stat().st_mtime_ns}")
                    aside.mkdir()
                    _log.warning(
                        "The trainer was not given what `attach` returned, so an earlier run's last snapshot is "
                        "moved to %s.",
                        entry.path.rename(aside / entry.path.name),
                    )

        ranks, memory = self._join(), self._memory()
        with memory.survey(ranks):
            ranks.first(clear_folder)
            memory.resume(ranks, None)

    def trainer_saved(self, step: int) -> None:
        """So that a suspend does not write the same state twice."""
        self._memory().saved_elsewhere(step)
