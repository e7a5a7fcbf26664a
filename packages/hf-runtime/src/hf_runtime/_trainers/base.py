"""The seam for a trainer, and the one place that holds the order of snapshot, vote, save and suspend."""

from abc import ABC, abstractmethod
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._api.suspend import go_suspend, should_suspend
from hf_runtime._checkpoint import devices
from hf_runtime._trainers.resume import Resume, Search
from hf_runtime._trainers.snapshots import SnapshotStore


class Adapter(ABC):
    """One trainer, for one call of `attach`. All ranks make the same calls."""

    def __init__(self, trainer: Any, package: str) -> None:
        self.trainer, self.package = trainer, package

    @abstractmethod
    def checkpoints(self) -> Search:
        """The trainer's own."""

    @abstractmethod
    def install(self, boundary: "StepBoundary") -> None:
        """Refuses what could not resume, and has `boundary.reached` called once nothing is due on a step."""

    @abstractmethod
    def save(self) -> None:
        """Returns when the trainer's own checkpoint is whole."""

    def why_no_snapshots(self) -> str | None:
        return "is for the Trainers of transformers and Lightning. In a loop of your own, call `Checkpointer.snapshot`"

    def live_state(self) -> tuple[dict[str, Any], bytes]:
        """For a snapshot: what is restored in place, and the rest, which is small."""
        raise NotImplementedError


class StepBoundary:
    def __init__(self, adapter: Adapter, resume: Resume, snapshots: SnapshotStore | None) -> None:
        self.adapter, self.resume, self.snapshots = adapter, resume, snapshots

    def reached(self, step: int) -> None:
        if self.snapshots and self.snapshots.is_due(step):
            devices.catch_up()
            with progress.phase("snapshotting"):
                self.resume.keeps_a_step()
                self.snapshots.take(step, *self.adapter.live_state())
        if should_suspend():
            devices.catch_up()
            with progress.phase("saving"):
                self.adapter.save()
            if self.snapshots:
                self.snapshots.trainer_saved(step)
            go_suspend()
