"""The seam for a trainer, and the one place that holds the order of snapshot, vote, save and suspend."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_runtime import _progress as progress
from hf_runtime._api.suspend import go_suspend, should_suspend
from hf_runtime._checkpoint import devices
from hf_runtime._peers.tree import World
from hf_runtime._trainers.resume import Named, Resume, Search, is_same
from hf_runtime._trainers.snapshots import WITHOUT, LiveState, SnapshotStore


class Adapter(ABC):
    """One trainer, for one call of `attach`. All ranks make the same calls."""

    asked_for: Any = None
    """The checkpoint that the script gives to its trainer, under `hf_runtime.auto`."""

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

    def on_first_rank(self, function: Callable[[], Any]) -> Any:
        """Where the ranks have met by now, one can look at the folder for all."""
        return function()

    def named(self, resume: Resume) -> Named | None:
        """A script that looks up the folder's last checkpoint means the newest state. A user who types it does not."""
        if not self.asked_for or is_same(path := os.path.abspath(self.asked_for), resume.root):
            return None
        is_typed = any(word.endswith(Path(path).name) for word in map(os.path.normpath, sys.argv))
        is_link = Path(path).name == "last.ckpt" and Path(path).is_relative_to(resume.root)
        return Named(path, path, means_newest=is_link or (is_same(path, resume.last) and not is_typed))

    def why_no_snapshots(self) -> str | None:
        return "a loop of your own needs `Checkpointer.snapshot`"

    def prepare_snapshot(self) -> bool:
        """Does what waits for the device or for other ranks. True if the copy may run beside the next step."""
        devices.catch_up()
        return True

    def live_state(self) -> LiveState:
        """For a snapshot: what is restored in place, and the rest, which is small."""
        raise NotImplementedError


class StepBoundary:
    def __init__(self, adapter: Adapter, every: int | str | None, *, exact: bool, is_auto: bool) -> None:
        """`is_auto` where the script knows nothing of us. Lack of snapshots then never ends the job."""
        self.adapter, is_optional = adapter, is_auto or every == "auto"
        reason = adapter.why_no_snapshots() if every else None
        if reason and not is_auto:
            raise ValueError(f"Leave `snapshot_every` out: {reason}.")

        def look() -> Resume:
            resume = Resume(adapter.checkpoints(), exact=exact, is_auto=is_auto)
            if is_auto:
                resume.consider(adapter.named(resume))
            return resume

        self.resume: Resume = adapter.on_first_rank(look)
        self.resume.is_first_rank &= World().rank == 0
        self.snapshots: SnapshotStore | None = None
        if every and not reason:
            self.snapshots = SnapshotStore(
                self.resume.root, None if every == "auto" else int(every), is_optional
            )
        else:
            self.resume.without_snapshot(takes_snapshots=False)
        if reason:
            self.go_without_snapshots(reason)
        adapter.install(self)

    def go_without_snapshots(self, reason: str) -> None:
        self.snapshots = None
        self.resume.warn("No snapshot can be taken: %s. %s", reason, WITHOUT)

    def reached(self, step: int) -> None:
        if self.snapshots:
            self.snapshots.reached(step, self._prepare_snapshot, self.adapter.live_state)
        if should_suspend():
            devices.catch_up()
            with progress.phase("saving"):
                self.adapter.save()
            if self.snapshots:
                self.snapshots.trainer_saved(step)
            go_suspend()

    def _prepare_snapshot(self) -> bool:
        self.resume.keeps_a_step()
        return self.adapter.prepare_snapshot()
