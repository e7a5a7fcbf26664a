"""The public `Checkpointer`."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.background import start_save, wait_for_saves
from hf_runtime._checkpoint.gc_pause import gc_paused
from hf_runtime._checkpoint.memory import file_rendezvous
from hf_runtime._checkpoint.storage.base import Entry, Storage
from hf_runtime._checkpoint.storage.history import History, Point
from hf_runtime._checkpoint.storage.manifest import readable
from hf_runtime._checkpoint.storage.posix import PosixStorage
from hf_runtime._checkpoint.tiers.rollback import Rollback
from hf_runtime._errors import CheckpointError, as_integer
from hf_runtime._files import NewerFormatError
from hf_runtime._peers.tree import World

if TYPE_CHECKING:
    from hf_runtime._checkpoint.collective.ranks import Ranks
    from hf_runtime._checkpoint.memory.rank.pinned import PinnedSnapshot
    from hf_runtime._checkpoint.memory.rank.writer import SnapshotWriter
    from hf_runtime._checkpoint.resuming import Resumed

_log = logging.getLogger("hf_runtime")
_WARNINGS_SHOWN = 8


class Checkpointer:
    """Saves and restores a job's state in `directory`.

    It keeps the last `keep` steps (None: all), and every multiple of `keep_every`. All ranks make the same
    calls. `state` is a dict of models, optimisers, objects with `state_dict` and `load_state_dict`,
    generators, tensors and picklable values. Random state is always included.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 3, keep_every: int | None = None
    ) -> None:
        if not os.fspath(directory) or "://" in os.fspath(directory):
            raise ValueError(f"`directory` must be a path on a mounted file system, not {directory!r}.")
        if keep is not None and as_integer(keep, "`keep`") < 1:
            raise ValueError(f"`keep` must be at least 1, or None to keep every checkpoint, not {keep}.")
        if keep_every is not None and as_integer(keep_every, "`keep_every`") < 1:
            raise ValueError(f"`keep_every` must be a number of steps from 1 up, or None, not {keep_every}.")
        self.directory = Path(directory).expanduser().absolute()
        self._keep, self._keep_every = keep, keep_every
        self._unsound: set[Path] = set()
        self._rollback = Rollback()
        self._buffers: list[Any] = []
        self._warned: set[str] = set()
        self._ranks: Ranks | None = None
        self._storage: Storage = PosixStorage(self.directory)

    def save(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Returns when the checkpoint is on disk; with `background`, when `state` has been copied."""
        step = _as_step(step)
        _check_state(state, Mapping)
        with progress.phase("saving"):
            self._save(step, state, background)

    def snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        """Copies `state` to this node's memory, where it outlives the rank, and waits for no other rank.

        Another node gets a replica in the background. If the job fails or suspends, the last one is saved.
        """
        step = _as_step(step)
        _check_state(state, Mapping)
        with progress.phase("snapshotting"), gc_paused():
            self._snapshot(step, state)

    def wait(self) -> None:
        """Waits for a background save, and raises its error. `save`, `restore` and `go_suspend` do too."""
        wait_for_saves(self.directory)

    def restore(
        self, state: MutableMapping[str, Any], *, step: int | None = None, partial: bool = False
    ) -> int | None:
        """Loads `step`, or the newest sound snapshot or checkpoint, into `state`. Returns its step, or None.

        `partial` loads only the keys that `state` has, and leaves the global random state alone.
        """
        _check_state(state, MutableMapping)
        step = None if step is None else _as_step(step)
        self.wait()
        with progress.phase("restoring"):
            ranks = self._join()
            from hf_runtime._checkpoint.state.capture import check

            try:
                restored = self._restore(ranks, state, step, partial)
                if not partial:  # afterwards, since placeholders have their real values only now
                    ranks.gather_apply(lambda: check(state, is_fresh=restored.step is None))
            except CheckpointError as error:
                raise CheckpointError(f"Cannot resume from {self.directory}: {error}.") from error
            reporting.restored(restored.step, first_rank=ranks.rank == 0, is_resume=not partial)
        if ranks.rank == 0:
            reporting.announce(
                f"There is no step to restore in {self.directory}."
                if restored.step is None
                else f"Restored {'part of ' * partial}step {restored.step} from {restored.source}."
            )
        return restored.step

    def _join(self) -> "Ranks":
        with _needing_torch():
            from hf_runtime._checkpoint.collective.ranks import Ranks
        if self._ranks is None or self._ranks.outdated:
            self._ranks = Ranks.of_world(self.directory)
        return self._ranks

    def _memory(self) -> "SnapshotWriter":
        with _needing_torch():
            pass
        return writer.of(self.directory)

    def _snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        memory, rank = self._memory(), World().rank
        from hf_runtime._checkpoint.state.capture import capture

        try:
            taken = capture(state, rank)
            self._rollback.reached(step)
            if rank == 0:  # or a restore would prefer those steps to this one
                self._rollback.mark(self._storage)
            last = memory.newest
            if memory.take(step, taken, (self._keep, self._keep_every)):
                progress.snapshotted(step)
            if rank == 0 and (last is None or step < last.step) and memory.history:
                with contextlib.suppress(OSError, CheckpointError):  # a snapshot needs no disk
                    self._warn_of_others(Point(memory.history, step))
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"Step {step} has no snapshot: {error}.") from error
        # No rank hears from another here, and a stage or expert may be the only one with a warning.
        self._warn(0, [each for each in self._unheard(taken.warnings) if memory.is_first_to_say(each)])

    def _save(self, step: int, state: Mapping[str, Any], background: bool) -> None:
        began_at = time.time()
        self.wait()
        ranks, memory = self._join(), self._memory()
        from hf_runtime._checkpoint.collective.ranks import DiskFullError
        from hf_runtime._checkpoint.collective.saving import Save
        from hf_runtime._checkpoint.state.capture import capture, on_host

        captures = {}
        loans: list[PinnedSnapshot] = []

        def take() -> tuple[int, list[str], bool]:
            captures[ranks.rank] = taken = capture(state, ranks.rank)
            return step, taken.warnings, self._rollback.reached(step)

        def compare(by_rank: list[tuple[int, list[str], bool]]) -> tuple[list[str], bool, History]:
            steps, warnings, gone_back = zip(*by_rank, strict=True)
            if len(set(steps)) > 1:
                raise CheckpointError(f"the ranks are saving different steps: {sorted(set(steps))}")
            distinct = list(dict.fromkeys(each for own in warnings for each in own))
            return distinct, any(gone_back), memory.history or History.new()

        def copy() -> None:
            live = captures[ranks.rank]
            loans.extend(filter(None, [memory.pin(step, live)]))
            captures[ranks.rank] = loans[0].capture if loans else on_host(live, self._buffers)

        def check() -> None:
            for loan in loans:
                loan.check()

        def unpin() -> None:
            for loan in loans:
                loan.unpin()

        try:
            warnings, has_gone_back, history = ranks.gather_apply(take, compare)
            memory.history = history
            with contextlib.suppress(DiskFullError):  # the write meets it again, and knows the size
                ranks.on_rank_0(self._lock)
            if has_gone_back:  # the partial restore left the later snapshots in force
                with memory.survey(ranks):
                    memory.resume(ranks, None, history)
            memory.saved(step, (self._keep, self._keep_every))
            if background:  # after this, training may go on, and no step of the save touches a device
                ranks.gather_apply(copy)
        except CheckpointError as error:
            unpin()
            raise self._not_saved(step, str(error)) from error
        self._warn(ranks.rank, self._unheard(warnings))
        resumed_at = time.time() if background else None

        def write() -> None:
            try:
                for loan in loans:
                    loan.seal()
                (save := Save(ranks, captures)).plan()
                saved = save.store(self._storage, point := Point(history, step), began_at, check)
            except CheckpointError as error:
                raise self._not_saved(step, str(error)) from error
            finally:
                unpin()
            ranks.on_rank_0(lambda: self._tidy(saved, point, save.not_finite))
            if not save.not_finite:
                reporting.saved(step, saved.path, began_at, first_rank=ranks.rank == 0, resumed_at=resumed_at)

        if background:
            start_save(self.directory, write)
        else:
            write()

    def _lock(self) -> None:
        file_rendezvous.wait_for_all(self.directory)
        self._storage.lock()

    def _warn_of_others(self, point: Point) -> None:
        """Of checkpoints that would keep a restore from `point`."""
        found = readable(each for each in self._storage.entries() if each.path not in self._unsound)
        sound = {entry: each.point for entry, each in found.items() if not each.objection}
        for entry, other in sound.items():
            if not point.history.includes(other):
                warning = (
                    f"{self.directory} also holds {other}, which this job has not restored. It is kept, and a "
                    "later run will refuse to choose between the two. Give each job its own folder."
                )
            elif entry.step > point.step:
                warning = (
                    f"A restore will prefer the later {entry.path} to this run's steps. "
                    "Move it away, or roll back with restore(state, step=N)."
                )
            else:
                continue
            self._warn(0, self._unheard([warning]))
            return

    def _tidy(self, saved: Entry, point: Point, not_finite: str | None) -> None:
        if not_finite:
            _log.warning(
                "Step %d is saved, but %s is not finite. A restore will pass over it, and earlier steps are kept.",
                saved.step,
                not_finite,
            )
        try:
            if not not_finite:
                self._rollback.mark(self._storage)
            self._storage.prune(saved, self._keep, self._keep_every, self._unsound)
            self._warn_of_others(point)
        except (OSError, CheckpointError, NewerFormatError) as error:
            _log.warning("Step %d is saved, but the folder was not tidied: %s", saved.step, error)

    def _not_saved(self, step: int, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Step {step} is not saved in {self.directory}: {reason}. Earlier steps are intact."
        )

    def _restore(
        self, ranks: "Ranks", state: MutableMapping[str, Any], step: int | None, partial: bool
    ) -> "Resumed":
        memory = self._memory()
        from hf_runtime._checkpoint.resuming import Resume

        said: set[str] = set()

        def warn(warnings: list[str]) -> None:
            self._warn(ranks.rank, [each for each in warnings if each not in said])
            said.update(warnings)

        resume = Resume(ranks, self.directory, self._storage, memory, warn)
        try:
            resumed = resume.run(state, step, partial=partial)
        finally:
            self._unsound |= resume.unsound
        self._rollback.restored(step, resumed.entries, resumed.held, partial=partial)
        if partial:
            memory.read_in_part, memory.history = resumed.base, memory.history or resumed.history
        return resumed

    def _unheard(self, warnings: list[str]) -> list[str]:
        unheard = [warning for warning in dict.fromkeys(warnings) if warning not in self._warned]
        self._warned.update(unheard)
        return unheard

    def _warn(self, rank: int, warnings: list[str]) -> None:
        if rank == 0:
            for warning in warnings[:_WARNINGS_SHOWN]:
                _log.warning("%s", warning)
            if len(warnings) > _WARNINGS_SHOWN:
                _log.warning(
                    "%d more warnings of this checkpoint are not shown.", len(warnings) - _WARNINGS_SHOWN
                )


@contextlib.contextmanager
def _needing_torch() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CheckpointError(f"Checkpointer needs torch 2.6 or later: {error}.") from error


def _as_step(step: Any) -> int:
    if (number := as_integer(step, "`step`")) < 0:
        raise ValueError(f"`step` must not be negative, but is {step}.")
    return number


def _check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(f'`state` must be a dict such as {{"model": model}}, not a {type(state).__name__}.')
