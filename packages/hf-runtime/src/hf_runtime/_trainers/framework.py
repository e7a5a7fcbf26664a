"""What Megatron and torchtitan have in common: a loop that loads and saves by itself, with a folder for each step."""

import contextlib
import functools
import pickle
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import devices, reporting
from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._notice.listener import start
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import World
from hf_runtime._trainers import resume_state, rng
from hf_runtime._trainers.base import Adapter, StepBoundary
from hf_runtime._trainers.snapshots import LiveState, SnapshotStore


class FrameworkAdapter(Adapter):
    root: Path
    """The job's own folder."""
    layout: dict[str, Any]
    """The settings that cut the state among the ranks. A snapshot fits only the same."""
    snapshot: dict[str, Any] | None = None
    """The note of the one that this attempt resumes from."""
    _saved_step: int | None = None
    _on_whole: Callable[[], None] | None = None

    @abstractmethod
    def live(self) -> dict[str, Any]:
        """What a snapshot restores in place."""

    @abstractmethod
    def note(self, step: int) -> dict[str, Any]:
        """The rest of this rank's state, in plain values and tensors."""

    @abstractmethod
    def not_finite(self) -> str | None: ...

    @abstractmethod
    def is_save_whole(self) -> bool:
        """The framework may write in the background."""

    def on_first_rank(self, function: Callable[[], Any]) -> Any:
        return self._ranks.on_rank_0(function)

    @functools.cached_property
    def _ranks(self) -> Ranks:
        return Ranks.of_world(lambda: Secrets(self.root))

    def install(self, boundary: StepBoundary) -> None:
        self.boundary, self.resume, self._is_outdated = boundary, boundary.resume, True
        start()
        if not (store := boundary.snapshots):
            return
        resume = self.resume
        if (note := self.newest_of(store, has_checkpoint=bool(resume.start))) is not None:
            if not resume.is_own_course(resume.start):
                resume.drops_snapshot(note["step"])
                self._is_outdated = False
            elif note["step"] >= resume.offered_step:
                self.snapshot = note if self.is_own(note) and self.fits(note) else None
                self._is_outdated = False
        if not self.snapshot:
            resume.without_snapshot(takes_snapshots=True)

    def newest_of(self, store: SnapshotStore, *, has_checkpoint: bool) -> dict[str, Any] | None:
        newest = store.newest(has_checkpoint=has_checkpoint)
        return pickle.loads(newest[1]) if newest else None

    def is_own(self, note: dict[str, Any]) -> bool:
        return True

    def fits(self, note: dict[str, Any]) -> bool:
        then = note["layout"]
        if changed := [
            f"{key} was {then.get(key)}" for key, now in self.layout.items() if then.get(key) != now
        ]:
            fix = "To resume from it, run with the old settings until the job has saved"
            self.resume.warn("Passing over the snapshot of step %d: %s. %s.", note["step"], changed[0], fix)
        return not changed

    def begin(self, step: int, checkpoint: str | None) -> dict[str, Any] | None:
        """Call after the framework's own load, if any. Returns this rank's note of where it goes on from."""
        store, resume, world = self.boundary.snapshots, self.resume, World()
        if store and self.snapshot:
            store.load(self.snapshot["step"], self.live())
            return self.snapshot
        if store:
            store.pass_over(is_outdated=self._is_outdated)
        reporting.restored(step or None, first_rank=resume.is_first_rank)
        resume.trains_on(checkpoint, step, self.checkpoints)
        if not checkpoint:
            return None
        resume.loaded(checkpoint, step)
        if resume_state.path_of(Path(checkpoint), world.rank, world.size).exists():
            note = resume_state.read(Path(checkpoint), world.rank, world.size)
            return note if note["layout"] == self.layout else None
        return None

    def reached(self, step: int) -> None:
        self.step = step
        self.boundary.reached(step)

    def live_state(self) -> LiveState:
        return self.live(), pickle.dumps(self._whole_note(self.step))

    def _whole_note(self, step: int) -> Any:
        return rng.storable({"step": step, "layout": self.layout, **self.note(step)})

    @contextlib.contextmanager
    def saving(self, step: int, folder: Path, **more: Any) -> Iterator[None]:
        """Around the framework's own save, to which it adds the note."""
        began_at = time.time()
        devices.catch_up()
        with progress.phase("saving"):
            yield
            self._on_whole = self._add_note(step, folder, began_at, more)
            self.tell_of_save()

    def _add_note(self, step: int, folder: Path, began_at: float, more: dict[str, Any]) -> Callable[[], None]:
        """Call the result once the checkpoint is whole."""
        world, not_finite, self._saved_step = World(), self.not_finite(), step
        self.resume.keeps_a_step()
        resume_state.write(folder, world.rank, world.size, self._whole_note(step) | more, not_finite)
        if not_finite:
            return functools.partial(self.resume.diverged, folder, not_finite)
        spent_s = time.time() - began_at
        return lambda: reporting.saved(step, folder, time.time() - spent_s, first_rank=world.rank == 0)

    def tell_of_save(self) -> None:
        if self._on_whole and self.is_save_whole():
            self._on_whole()
            self._on_whole = None

    @property
    def has_saved(self) -> bool:
        return self._saved_step == self.step


def why_diverged(folder: Path) -> str | None:
    """Of a checkpoint that has notes."""
    return why_not_finite(resume_state.not_finite(folder)) if resume_state.first(folder) else None
