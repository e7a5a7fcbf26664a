"""The public `Checkpointer`."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_runtime._checkpoint import progress
from hf_runtime._checkpoint.background import start_save, wait_for_saves
from hf_runtime._checkpoint.garbage import uncollected
from hf_runtime._checkpoint.rollback import Rollback
from hf_runtime._checkpoint.storage import meeting
from hf_runtime._checkpoint.storage.base import Entry, Storage, candidates
from hf_runtime._checkpoint.storage.manifest import is_sound, manifest_or_damage
from hf_runtime._checkpoint.storage.shared import SharedFolder
from hf_runtime._errors import CheckpointError, as_integer
from hf_runtime._files import NewerFormatError
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import listener
from hf_runtime._peers.tree import World

if TYPE_CHECKING:
    from hf_runtime._checkpoint.collective.ranks import Ranks
    from hf_runtime._checkpoint.collective.saving import Save
    from hf_runtime._checkpoint.memory.recovery import Candidate
    from hf_runtime._checkpoint.memory.snapshots import Snapshots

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
        self._storage: Storage = SharedFolder(self.directory)

    def save(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Returns when the checkpoint is on disk; with `background`, when `state` has been copied."""
        step = _as_step(step)
        _check_state(state, Mapping)
        with watchers.phase("saving"):
            self._save(step, state, background)

    def snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        """Copies `state` to this node's memory, where it outlives the rank, and waits for no other rank.

        Another node gets a replica in the background. If the job fails or suspends, the last one is saved.
        """
        step = _as_step(step)
        _check_state(state, Mapping)
        with watchers.phase("snapshotting"), uncollected():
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
        with watchers.phase("restoring"):
            ranks = self._join()
            from hf_runtime._checkpoint.state.capture import check

            try:
                restored = self._restore(ranks, state, step, partial)
                if not partial:  # afterwards, since placeholders have their real values only now
                    ranks.each(lambda: check(state, is_fresh=restored is None))
            except CheckpointError as error:
                raise CheckpointError(f"Cannot resume from {self.directory}: {error}.") from error
            progress.restored(restored, first_rank=ranks.rank == 0, is_resume=not partial)
        return restored

    def _join(self) -> "Ranks":
        with _needing_torch():
            from hf_runtime._checkpoint.collective.ranks import Ranks
        if self._ranks is None or self._ranks.outdated:
            self._ranks = Ranks()
        return self._ranks

    def _memory(self) -> "Snapshots":
        with _needing_torch():
            from hf_runtime._checkpoint.memory import snapshots
        memory = snapshots.of(self.directory)
        memory.retention = (self._keep, self._keep_every)
        return memory

    def _snapshot(self, step: int, state: Mapping[str, Any]) -> None:
        memory, rank = self._memory(), World().rank
        from hf_runtime._checkpoint.state.capture import capture

        try:
            taken = capture(state, rank)
            self._rollback.reached(step)
            if rank == 0:  # or a restore would prefer those steps to this one
                self._rollback.mark(self._storage)
                if memory.newest is None or step < memory.newest.step:
                    self._warn_of_later_step(step)
            if memory.take(step, taken):
                watchers.snapshotted(step)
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

        def take() -> tuple[int, list[str], bool]:
            captures[ranks.rank] = taken = capture(state, ranks.rank)
            return step, taken.warnings, self._rollback.reached(step)

        def compare(by_rank: list[tuple[int, list[str], bool]]) -> tuple[list[str], bool]:
            steps, warnings, gone_back = zip(*by_rank, strict=True)
            if len(set(steps)) > 1:
                raise CheckpointError(f"the ranks are saving different steps: {sorted(set(steps))}")
            return list(dict.fromkeys(each for own in warnings for each in own)), any(gone_back)

        def copy() -> None:
            live = captures[ranks.rank]
            captures[ranks.rank] = memory.lend(step, live) or on_host(live, self._buffers)

        try:
            warnings, has_gone_back = ranks.each(take, compare)
            with contextlib.suppress(DiskFullError):  # the write meets it again, and knows the size
                ranks.first(self._lock)
            if has_gone_back:  # the partial restore left the later snapshots in force
                with memory.survey(ranks):
                    memory.resume(ranks, None)
            memory.saved(step)
            if background:  # after this, training may go on, and no step of the save touches a device
                ranks.each(copy)
        except CheckpointError as error:
            memory.take_back()
            raise self._not_saved(step, str(error)) from error
        self._warn(ranks.rank, self._unheard(warnings))
        resumed_at = time.time() if background else None

        def write() -> None:
            try:
                saved = self._write(ranks, step, save := Save(ranks, captures), began_at)
            finally:
                memory.take_back()
            if not save.not_finite:
                progress.saved(step, saved.path, began_at, first_rank=ranks.rank == 0, resumed_at=resumed_at)

        if background:
            start_save(self.directory, write)
        else:
            write()

    def _lock(self) -> None:
        meeting.wait_for_all(self.directory)
        self._storage.lock()

    def _write(self, ranks: "Ranks", step: int, save: "Save", began_at: float) -> Entry:
        try:
            save.plan()
            saved = save.store(self._storage, step, began_at)
        except CheckpointError as error:
            raise self._not_saved(step, str(error)) from error
        ranks.first(lambda: self._tidy(saved, save.not_finite))
        return saved

    def _preferred_to(self, step: int) -> Entry | None:
        later = [entry for entry in self._storage.entries() if entry.step > step]
        return next((each for each in later if each.path not in self._unsound and is_sound(each)), None)

    def _warn_of_later_step(self, step: int) -> None:
        with contextlib.suppress(OSError, CheckpointError, NewerFormatError):  # a snapshot needs no disk
            if preferred := self._preferred_to(step):
                warning = (
                    f"A restore will prefer the later {preferred.path} to this run's snapshots. "
                    "Move it away, or roll back with restore(state, step=N)."
                )
                self._warn(0, self._unheard([warning]))

    def _tidy(self, saved: Entry, not_finite: str | None) -> None:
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
            preferred = self._preferred_to(saved.step)
        except (OSError, CheckpointError, NewerFormatError) as error:
            _log.warning("Step %d is saved, but the folder was not tidied: %s", saved.step, error)
        else:
            if preferred is not None:
                _log.warning(
                    "Step %d is saved, but a restore will prefer the later %s.", saved.step, preferred.path
                )

    def _not_saved(self, step: int, reason: str) -> CheckpointError:
        return CheckpointError(
            f"Step {step} is not saved in {self.directory}: {reason}. Earlier steps are intact."
        )

    def _restore(
        self, ranks: "Ranks", state: MutableMapping[str, Any], step: int | None, partial: bool
    ) -> int | None:
        memory = self._memory()
        with memory.survey(ranks) as snapshots:
            if not snapshots:  # the last job's may be on its way to the disk
                ranks.first(lambda: meeting.wait_for_all(self.directory))
            entries = ranks.first(self._storage.entries)
            if ranks.rank == 0 and (writer := self._storage.other_writer()):
                _log.warning(
                    "Another job (%s) is writing to %s, so this one cannot save there.",
                    writer,
                    self.directory,
                )
            problems, base, restored = [], None, None
            for each in _in_order(entries, snapshots, step):
                if isinstance(each, Entry):
                    problem = self._try(ranks, each, state, is_asked_for=step is not None, partial=partial)
                    if problem:
                        problems.append(f"{each.path.name}: {problem}")
                        self._unsound.add(each.path)
                else:
                    with uncollected():
                        problem = self._try_snapshot(ranks, each, state, step is not None, partial)
                if problem is None:
                    restored, base = each.step, None if isinstance(each, Entry) else each.mark
                    break
            if problems and restored is None:
                advice = "To start afresh, move them away" if step is None else "Choose another step"
                raise CheckpointError(f"no checkpoint opens ({'; '.join(problems)}). {advice}")
            own = snapshots[0] if snapshots and step is None else None
            if own and restored is not None and restored > max(own.step, own.highest_saved):
                warning = (
                    f"Resuming from step {restored} in {self.directory}, though this job's last snapshot is of step "
                    f"{own.step}. If another job wrote that checkpoint, give each job its own folder."
                )
                self._warn(ranks.rank, [warning])
            self._rollback.restored(step, entries, (each.step for each in snapshots), partial=partial)
            if partial:
                memory.read_in_part = base
            else:
                memory.resume(ranks, base)
        return restored

    def _try_snapshot(
        self,
        ranks: "Ranks",
        candidate: "Candidate",
        state: MutableMapping[str, Any],
        is_asked_for: bool,
        partial: bool,
    ) -> str | None:
        """Restores `candidate`, or returns why it was passed over."""
        from hf_runtime._checkpoint.collective import restoring
        from hf_runtime._checkpoint.collective.saving import Save

        memory, name = self._memory(), f"the snapshot of step {candidate.step}"
        mine = ranks.everywhere(lambda: memory.read_by_me(candidate))
        if not_finite := ranks.each(
            lambda: restoring.first(each.not_finite() for each in mine.values()), restoring.first
        ):
            verb = "Restoring, as asked," if is_asked_for else "Skipping"
            self._warn(ranks.rank, [f"{verb} {name}: its parameter {not_finite} is not finite."])
            if not is_asked_for:
                return "not finite"
        restore = None
        if candidate.ranks == ranks.size:
            with contextlib.suppress(CheckpointError):  # the way through the disk fits more, or says why not
                own = memory.own(ranks, candidate, mine)
                restore = restoring.FromMemory(ranks, own, state, partial=partial)
        if restore is None:
            save = Save(ranks, {rank: each.capture for rank, each in mine.items()})
            ranks.first(lambda: meeting.wait_for_all(self.directory))
            entry = self._write(ranks, candidate.step, save, time.time())
            return self._try(ranks, entry, state, is_asked_for=is_asked_for, partial=partial)
        try:
            self._warn(ranks.rank, [f"In {name}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{name} is whole, but {error}") from error
        return None

    def _try(
        self,
        ranks: "Ranks",
        entry: Entry,
        state: MutableMapping[str, Any],
        *,
        is_asked_for: bool,
        partial: bool,
    ) -> str | None:
        """Restores `entry`, or returns why it was passed over."""
        from hf_runtime._checkpoint.collective import restoring

        def passes_over(objection: str | None) -> bool:
            if objection:
                verb = "Restoring, as asked," if is_asked_for else "Skipping"
                self._warn(ranks.rank, [f"{verb} the checkpoint {entry.path}: {objection}."])
            return bool(objection) and not is_asked_for

        def damaged(problem: str) -> str:
            self._warn(ranks.rank, [f"Skipping the damaged checkpoint {entry.path}: {problem}"])
            return problem

        manifest = ranks.first(lambda: manifest_or_damage(entry))
        if isinstance(manifest, str):
            return damaged(manifest)
        if passes_over(manifest.objection):
            return f"{manifest.objection}, so only restore(step={entry.step}) loads it"
        if problem := restoring.damage(ranks, entry, manifest):
            return damaged(problem)
        try:
            restore = restoring.FromFolder(ranks, entry.path, manifest.ranks, state, partial=partial)
            if passes_over(
                objection := restore.not_finite and f"its parameter {restore.not_finite} is not finite"
            ):
                return f"{objection}, so only restore(step={entry.step}) loads it"
            self._warn(ranks.rank, [f"{entry.path}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{entry.path.name} is whole, but {error}") from error
        listener().last_save_s = manifest.save_s
        return None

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


def _in_order(
    entries: list[Entry], snapshots: list["Candidate"], step: int | None
) -> list["Entry | Candidate"]:
    """Those to try. Of a snapshot and a save of one step, the one that was made last comes first."""
    found: list[Entry | Candidate] = [each for each in snapshots if step in (None, each.step)]
    if found:
        found += [each for each in entries if step in (None, each.step)]
    else:
        found += candidates(entries, step, in_memory=[each.step for each in snapshots])
    return sorted(
        found, key=lambda each: (-each.step, 1 if isinstance(each, Entry) else 2 * each.is_superseded)
    )


def _as_step(step: Any) -> int:
    if (number := as_integer(step, "`step`")) < 0:
        raise ValueError(f"`step` must not be negative, but is {step}.")
    return number


def _check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(f'`state` must be a dict such as {{"model": model}}, not a {type(state).__name__}.')
