"""The public `Checkpointer`."""

import contextlib
import logging
import os
import time
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_runtime._checkpoint import progress
from hf_runtime._checkpoint.background import start_save, wait_for_saves
from hf_runtime._checkpoint.storage.base import Entry, Storage, candidates
from hf_runtime._checkpoint.storage.manifest import is_sound, manifest_or_damage
from hf_runtime._checkpoint.storage.shared import SharedFolder
from hf_runtime._errors import CheckpointError, as_integer
from hf_runtime._files import NewerFormatError
from hf_runtime._notice import watchers
from hf_runtime._notice.listener import listener

if TYPE_CHECKING:
    from hf_runtime._checkpoint.collective.ranks import Ranks
    from hf_runtime._checkpoint.collective.saving import Save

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
        self._abandoned: list[Entry] = []
        self._warned: set[str] = set()
        self._ranks: Ranks | None = None
        self._storage: Storage = SharedFolder(self.directory)

    def save(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Returns when the checkpoint is on disk; with `background`, when `state` has been copied."""
        step = _as_step(step)
        _check_state(state, Mapping)
        with watchers.phase("saving"):
            self._save(step, state, background)

    def wait(self) -> None:
        """Waits for a background save, and raises its error. `save`, `restore` and `go_suspend` do too."""
        wait_for_saves(self.directory)

    def restore(
        self, state: MutableMapping[str, Any], *, step: int | None = None, partial: bool = False
    ) -> int | None:
        """Loads `step`, or the newest sound checkpoint, into `state` and returns its step; None if there is none.

        `partial` loads only the keys that `state` has, and leaves the global random state alone.
        """
        _check_state(state, MutableMapping)
        step = None if step is None else _as_step(step)
        self.wait()
        with watchers.phase("restoring"):
            ranks = self._join()
            try:
                restored = self._restore(ranks, state, step, partial)
            except CheckpointError as error:
                raise CheckpointError(f"Cannot resume from {self.directory}: {error}.") from error
            progress.restored(restored, first_rank=ranks.rank == 0, is_resume=not partial)
        return restored

    def _join(self) -> "Ranks":
        try:
            from hf_runtime._checkpoint.collective.ranks import Ranks
        except ModuleNotFoundError as error:
            raise CheckpointError(f"Checkpointer needs torch 2.6 or later: {error}.") from error
        if self._ranks is None or self._ranks.outdated:
            self._ranks = Ranks()
        return self._ranks

    def _save(self, step: int, state: Mapping[str, Any], background: bool) -> None:
        began_at = time.time()
        self.wait()
        ranks = self._join()
        from hf_runtime._checkpoint.collective.ranks import DiskFullError
        from hf_runtime._checkpoint.collective.saving import Save

        try:
            save = Save(ranks, step, state, copy=background)
            with contextlib.suppress(DiskFullError):  # the write meets it again, and knows the size
                ranks.first(self._storage.lock)
        except CheckpointError as error:
            raise self._not_saved(step, str(error)) from error
        self._warn(ranks, [warning for warning in save.warnings if warning not in self._warned])
        self._warned.update(save.warnings)
        resumed_at = time.time() if background else None

        def write() -> None:
            path = self._write(ranks, step, save, began_at)
            if not save.not_finite:
                progress.saved(step, path, began_at, first_rank=ranks.rank == 0, resumed_at=resumed_at)

        if background:
            start_save(self.directory, write)
        else:
            write()

    def _write(self, ranks: "Ranks", step: int, save: "Save", began_at: float) -> Path:
        from hf_runtime._checkpoint.collective.ranks import DiskFullError

        scratch = None
        try:
            save.plan()
            scratch = folder = ranks.first(self._storage.begin)
            sealed = save.write(folder)
            saved = ranks.first(
                lambda: self._storage.commit(folder, step, sealed, time.time() - began_at, save.not_finite)
            )
        except CheckpointError as error:
            ranks.first(lambda: self._storage.discard(scratch) if scratch else None)
            reason = str(error)
            if isinstance(error, DiskFullError):
                free_bytes = ranks.first(self._storage.free_bytes)
                reason += (
                    f". It needs about {save.size_bytes:,} bytes, and the disk has {free_bytes:,} bytes free. "
                    "Make room, raise the quota or lower `keep`: old steps go only once a new one is whole"
                )
            raise self._not_saved(step, reason) from error
        ranks.first(lambda: self._tidy(saved, save.not_finite))
        return saved.path

    def _tidy(self, saved: Entry, not_finite: str | None) -> None:
        if not_finite:
            _log.warning(
                "Step %d is saved, but %s is not finite. A restore will pass over it, and earlier steps are kept.",
                saved.step,
                not_finite,
            )
        try:
            while self._abandoned and not not_finite:
                self._storage.mark_rolled_back(self._abandoned.pop())
            self._storage.prune(saved, self._keep, self._keep_every, self._unsound)
            later = [entry for entry in self._storage.entries() if entry.step > saved.step]
            preferred = next((e for e in later if e.path not in self._unsound and is_sound(e)), None)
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
        entries = ranks.first(self._storage.entries)
        if ranks.rank == 0 and (writer := self._storage.other_writer()):
            _log.warning(
                "Another job (%s) is writing to %s, so this one cannot save there.", writer, self.directory
            )
        problems = []
        for entry in candidates(entries, step):
            problem = self._try(ranks, entry, state, is_asked_for=step is not None, partial=partial)
            if problem is None:
                self._abandoned = [later for later in entries if step is not None and later.step > step]
                return entry.step
            problems.append(f"{entry.path.name}: {problem}")
            self._unsound.add(entry.path)
        if problems:
            advice = "To start afresh, move them away" if step is None else "Choose another step"
            raise CheckpointError(f"no checkpoint opens ({'; '.join(problems)}). {advice}")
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
                self._warn(ranks, [f"{verb} the checkpoint {entry.path}: {objection}."])
            return bool(objection) and not is_asked_for

        def damaged(problem: str) -> str:
            self._warn(ranks, [f"Skipping the damaged checkpoint {entry.path}: {problem}"])
            return problem

        manifest = ranks.first(lambda: manifest_or_damage(entry))
        if isinstance(manifest, str):
            return damaged(manifest)
        if passes_over(manifest.objection):
            return f"{manifest.objection}, so only restore(step={entry.step}) loads it"
        if problem := restoring.damage(ranks, entry, manifest):
            return damaged(problem)
        try:
            restore = restoring.Restore(ranks, entry.path, manifest.ranks, state, partial=partial)
            if passes_over(
                objection := restore.not_finite and f"its parameter {restore.not_finite} is not finite"
            ):
                return f"{objection}, so only restore(step={entry.step}) loads it"
            self._warn(ranks, [f"{entry.path}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{entry.path.name} is whole, but {error}") from error
        listener().last_save_s = manifest.save_s
        return None

    def _warn(self, ranks: "Ranks", warnings: list[str]) -> None:
        if ranks.rank == 0:
            for warning in warnings[:_WARNINGS_SHOWN]:
                _log.warning("%s", warning)
            if len(warnings) > _WARNINGS_SHOWN:
                _log.warning(
                    "%d more warnings of this checkpoint are not shown.", len(warnings) - _WARNINGS_SHOWN
                )


def _as_step(step: Any) -> int:
    if (number := as_integer(step, "`step`")) < 0:
        raise ValueError(f"`step` must not be negative, but is {step}.")
    return number


def _check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(f'`state` must be a dict such as {{"model": model}}, not a {type(state).__name__}.')
