"""Where a job resumes from, and what it says about that. The same for every trainer."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hf_runtime import _launcher
from hf_runtime._checkpoint import reporting
from hf_runtime._errors import CheckpointError
from hf_runtime._files import NewerFormatError, read_document, write_document
from hf_runtime._trainers import files
from hf_runtime._trainers.snapshots import FOLDER

_log = logging.getLogger("hf_runtime")
_ROLLBACKS, _NAMED, _VERSION = "_rolled_back.json", "_named.json", 1
TORN = "it is torn"


@dataclass(frozen=True)
class Saved:
    """One of a trainer's own checkpoints."""

    path: Path
    step: int | None
    flaw: Callable[[], str | None]
    """Why no run should resume from it. It may have to read the files."""
    saved_at: float | None = None
    """Tells it from a later save under the same name."""
    run: float = 0


class Search(NamedTuple):
    root: Path
    is_first_rank: bool
    found: list[Saved]
    """The preferred one first."""
    had_whole: bool
    """Whether more than a first save was finished."""


class Named(NamedTuple):
    """A checkpoint that the user has asked for. Every restart asks for it again."""

    path: str
    words: str
    """How it was asked for, which tells one request from another."""
    means_newest: bool = False


def is_same(first: Any, second: Any) -> bool:
    """For two paths, of which either may be missing."""
    return os.path.realpath(first) == os.path.realpath(second) if first and second else not (first or second)


class Resume:
    """What one call of `attach` offers, and what the trainer then makes of it."""

    def __init__(self, search: Search, *, exact: bool, is_auto: bool = False) -> None:
        self.exact, self.is_auto, self.is_first_rank = exact, is_auto, search.is_first_rank
        self._winner: Named | None = None
        self.offered: str | None = None
        self.offered_step = 0
        self.last = search.found[0].path if search.found else None
        """Sound or not."""
        self.root = search.root.absolute()
        self._dead_end: str | None = None
        self._earlier_run: Callable[[], Search] | None = None
        self._choose(search)
        self._stored_snapshots = files.numbered(self.root / FOLDER, r"step-([0-9]+)(?:\.[0-9]+)?")
        self._is_new_job = not (self.offered or self._stored_snapshots)

    def consider(self, named: Named | None) -> None:
        """It wins once. From then on the job has its own progress, and goes back to it only for lack of that."""
        record, file = self._read(_NAMED), self.root / _NAMED
        if named and record.get("words") == named.words:
            if record["step"] > self.offered_step:
                self.offered, self.offered_step, self._dead_end = named.path, record["step"], None
            elif not (named.means_newest or is_same(named.path, self.offered)):
                self.warn(
                    "The job has gone on from %s already. To go back again, delete %s.", named.words, file
                )
        elif named and not named.means_newest:
            if not os.path.exists(named.path):
                raise CheckpointError(f"There is no {named.path} to resume from. Name a step that was saved.")
            self._winner, self._dead_end, self._is_new_job = named, None, False
        elif named and self.is_first_rank:
            write_document(file, {"words": named.words, "step": 0}, _VERSION)
        elif record and self.is_first_rank:
            file.unlink()

    @property
    def start(self) -> str | None:
        """The checkpoint to give to the trainer."""
        return self._winner.path if self._winner else self.offered

    def is_own_course(self, path: Any) -> bool:
        """Whether a newer snapshot may stand in for `path`."""
        return not self._winner and is_same(path, self.offered)

    def warn(self, message: str, *args: Any) -> None:
        if self.is_first_rank:
            _log.warning(message, *args)

    def refuse(self, problem: str, fix: str) -> None:
        """Only a job that has nothing to resume is stopped: any other would lose more by that."""
        if self.exact and self._is_new_job:
            way_out = "" if self.is_auto else " To accept the loss, pass `exact=False` to `attach`."
            raise ValueError(f"{problem}. {fix}.{way_out}")
        self.warn("%s. %s.", problem, fix)

    def without_snapshot(self, *, takes_snapshots: bool) -> None:
        """Call once it is known that no snapshot stands in for the checkpoint."""
        if self._dead_end:
            raise CheckpointError(self._dead_end)
        for path, step in self._stored_snapshots.items():
            if step > self.offered_step and not takes_snapshots:
                self.warn("Passing over %s (step %d): only `snapshot_every` resumes from it.", path, step)

    def loaded(self, path: Any, step: int) -> None:
        """The trainer has loaded one of its own files. `Checkpointer` speaks for a snapshot."""
        if self.is_first_rank:
            reporting.announce(f"Restored step {step} from disk, {path}.")

    def on_other_ranks(self, path: Any, then: int, now: int) -> None:
        self.warn(
            "%s was saved by %d rank(s), and this run has %d. Random draws will differ.", path, then, now
        )

    def drops_snapshot(self, step: int) -> None:
        why = "the trainer was not given what `attach` returned"
        why = f"{self._winner.words} was asked for" if self._winner else why
        self.warn("Passing over the snapshot of step %d: %s.", step, why)

    def diverged(self, path: Any, name: str) -> None:
        outcome = "A restart will pass over it, and the last finite step is kept"
        _log.warning("%s is saved, but %s is not finite. %s.", path, name, outcome)

    def trains_on(self, path: Any, step: int, search: Callable[[], Search]) -> None:
        """The job goes on from `path`, which is None at step 0. Checkpoints that lie ahead of it are left."""
        self._earlier_run = None
        if self.is_first_rank and path:
            self._leave_ahead(path, step, search().found)
            if self._winner:
                self.root.mkdir(parents=True, exist_ok=True)
                write_document(self.root / _NAMED, {"words": self._winner.words, "step": step}, _VERSION)
        elif self.is_first_rank and self.offered:
            self._earlier_run = search
            self.warn(
                "Passing over %s (step %d): training starts from step 0, and was not given what `attach` "
                "returned. Once this run has saved, a restart continues it, and not the earlier one.",
                self.offered,
                self.offered_step,
            )

    def keeps_a_step(self) -> None:
        """Call before a save or a snapshot. Until the first, a start from step 0 may be a slip."""
        search, self._earlier_run = self._earlier_run, None
        if search:
            self._leave_ahead(None, 0, search().found)

    def _leave_ahead(self, path: Any, step: int, found: list[Saved]) -> None:
        place = next((index for index, each in enumerate(found) if is_same(each.path, path)), None)
        if place is None:
            ahead = [each for each in found if (each.step or 0) > step]
        else:
            ahead = [each for each in found[:place] if (each.step, each.run) != (step, found[place].run)]
        record = self._rollbacks()
        known = record["rolled_back"]
        names = {self._name(each.path): each.saved_at for each in found if self._is_left(each, record)}
        left = [each for each in ahead if self._name(each.path) not in names and not each.flaw()]
        names |= {self._name(each.path): each.saved_at for each in left}
        base = {"path": self._name(path), "step": step} if path else None
        if path:
            names.pop(self._name(path), None)
        for each in left:
            since = f"since the job went on from {path or 'step 0'}"
            self.warn("%s (step %s) counts as rolled back, %s.", each.path, each.step, since)
        if names != known:
            write_document(self.root / _ROLLBACKS, {"rolled_back": names, "base": base}, _VERSION)

    def _choose(self, search: Search) -> None:
        record, flaws, run = self._rollbacks(), [], None
        for each in search.found:
            if self._is_left(each, record):
                flaw: str | None = "it was rolled back"
                if record["base"]:
                    self._offer_base(record["base"], search)
            elif run not in (None, each.run):
                break
            elif (diverged := _launcher.diverged_step()) and (each.step or 0) >= diverged:
                flaw = f"the loss was not finite at step {diverged}"
            elif flaw := each.flaw():
                flaws.append(flaw)
                run = run if flaw.startswith(TORN) else each.run
            else:
                if (each.step or 0) >= self.offered_step:
                    self.offered, self.offered_step = str(each.path), each.step or 0
                break
            step = "" if each.step is None else f" (step {each.step})"
            self.warn("Passing over %s%s: %s.", each.path, step, flaw)
        if self.offered or not flaws:
            return
        if search.had_whole or not all(flaw.startswith(TORN) for flaw in flaws):
            self._dead_end = (
                f"No checkpoint in {self.root} is whole and finite. To start afresh, move them away."
            )
        else:
            self.warn("No save in %s was finished, so training starts from step 0.", self.root)

    def _offer_base(self, base: dict[str, Any], search: Search) -> None:
        """A job may have gone back to a copy, in a folder that is not searched."""
        path = (self.root / base["path"]).resolve()
        if path.exists() and not any(is_same(path, each.path) for each in search.found):
            self.offered, self.offered_step = str(path), base["step"]

    def _name(self, path: Any) -> str:
        return os.path.relpath(path, self.root)  # the folder may be moved

    def _is_left(self, saved: Saved, record: dict[str, Any]) -> bool:
        return bool(record["rolled_back"].get(self._name(saved.path), -1) == saved.saved_at)

    def _rollbacks(self) -> dict[str, Any]:
        return self._read(_ROLLBACKS) or {"rolled_back": {}}

    def _read(self, name: str) -> dict[str, Any]:
        path = self.root / name
        try:
            return read_document(path, _VERSION) if path.exists() else {}
        except NewerFormatError as error:
            raise CheckpointError(str(error)) from error
        except ValueError as error:
            raise CheckpointError(
                f"{path} is damaged ({error}). Delete it, and move away any checkpoint that was rolled back."
            ) from error
