"""Snapshots beside a trainer's own checkpoints.

A trainer wants its counters before it has built its optimiser. So a snapshot is restored in two parts: first the
note, which holds all that is small, and later the model and optimisers, in place.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.memory import file_rendezvous
from hf_runtime._checkpoint.memory.rank import holdups
from hf_runtime._checkpoint.memory.rank.writer import job_store
from hf_runtime._checkpoint.storage.posix import PosixStorage
from hf_runtime._checkpoint.storage.retention import Retention
from hf_runtime._checkpoint.tiered import TieredStore
from hf_runtime._checkpoint.tiers.base import NothingSoundError
from hf_runtime._errors import CheckpointError
from hf_runtime._peers.tree import World
from hf_runtime._trainers import resume_state
from hf_runtime._trainers.cadence import Cadence, Vote

_log = logging.getLogger("hf_runtime")
FOLDER = "_snapshots"  # `push_to_hub` leaves out names that begin so
WITHOUT = "The job goes on without snapshots, so a crash takes it back to its last save."
LiveState = tuple[dict[str, Any], bytes]


class SnapshotStore:
    """All ranks make the same calls."""

    def __init__(self, root: Path, every: int | None, is_optional: bool = False) -> None:
        """Without `every`, their cost sets the pace. If one that `is_optional` fails, the job goes on without."""
        self.directory, self.is_optional, self._cadence = root / FOLDER, is_optional, Cadence(every)
        self._store = TieredStore(PosixStorage(str(self.directory)), Retention(keep=1), resumes_in_parts=True)
        self._said: set[str] = set()  # each part of a restore passes over the same steps
        self._has_failed = self._is_over = False

    def __reduce__(self) -> tuple[Any, ...]:
        return SnapshotStore, (self.directory.parent, self._cadence.every, self.is_optional)

    def reached(self, step: int, prepare: Callable[[], bool], live_state: Callable[[], LiveState]) -> None:
        """Takes one if it is due. `prepare` may talk to other ranks, and says whether to copy beside the step."""
        if self._is_over:
            return
        if (outcome := self._cadence.outcome()) & Vote.GIVE_UP:
            self._is_over = True
            with contextlib.suppress(CheckpointError):
                self._store.writer.settle()
            self._store.drop_snapshots()
            self._store.join().on_each_rank(lambda: None)  # all have let go of them
            self._store.writer.free_memory()
            return
        writer, is_due = self._store.writer, self._cadence.is_due(step, outcome)
        writer.leaves_room = self.is_optional
        if is_due or not writer.is_copying:
            with self._attempt():  # by itself, so that its error keeps no rank from the others' collectives
                writer.settle()
        self._cadence.charge(holdups.passed_s())
        if is_due:
            background = prepare()
            self._cadence.taken(step)
            with self._attempt(), progress.phase("snapshotting"):
                live, note = live_state()
                state = {**live, "note": note, "version": resume_state.VERSION}
                self._store.snapshot(step, state, background=background)
        if self.is_optional:
            self._cadence.vote(gives_up=self._has_failed)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        began_at = time.monotonic()
        try:
            yield
        except CheckpointError as error:
            if not self.is_optional:
                raise
            if not self._has_failed and (World().size == 1 or job_store("given-up").add("", 1) == 1):
                _log.warning("%s %s", error, WITHOUT)
            self._has_failed = True
        self._cadence.charge(time.monotonic() - began_at)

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
        self._cadence.begin_at(step)
        restored, line = self._store.restore(live, None, partial=False, said=self._said)
        if restored != step:
            raise CheckpointError(
                f"The snapshot of step {step} went while it was being restored. Start again."
            )
        reporting.restored(step, first_rank=self._store.join().rank == 0, line=line)

    def pass_over(self, *, is_outdated: bool) -> None:
        """The trainer starts from something else, so no later attempt may resume from these."""

        def clear_folder() -> None:
            file_rendezvous.wait_for_all(self._store.storage)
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
        self._cadence.begin_at(0)

    def trainer_saved(self, step: int) -> None:
        """So that a suspend does not write the same state twice."""
        self._store.writer.saved(step, None)
