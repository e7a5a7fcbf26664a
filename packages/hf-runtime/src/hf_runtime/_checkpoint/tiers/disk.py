"""The checkpoints in a store."""

import logging
from collections.abc import Callable

from hf_runtime._checkpoint.collective import restoring
from hf_runtime._checkpoint.storage import manifest as manifests
from hf_runtime._checkpoint.storage.base import Entry, Storage
from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.history import History, Point, parting
from hf_runtime._checkpoint.storage.retention import Retention, prune
from hf_runtime._checkpoint.tiers.base import Candidate, Request, UnsoundError
from hf_runtime._checkpoint.tiers.rollback import Course, Restored, Rollback, next_state
from hf_runtime._errors import CheckpointError
from hf_runtime._files import NewerFormatError
from hf_runtime._notice.listener import listener

_log = logging.getLogger("hf_runtime")


class DiskTier:
    def __init__(self, storage: Storage, retention: Retention) -> None:
        self.storage, self.retention = storage, retention
        self.unsound: set[Entry] = set()
        self._rollback = Rollback()

    def candidates(self, request: Request) -> list[Candidate]:
        entries, request.history = request.ranks.on_rank_0(lambda: self._follow_history(request))
        return [Candidate(entry.step, 0, self, entry) for entry in entries]

    def _follow_history(self, request: Request) -> tuple[list[Entry], History]:
        """The checkpoints to choose from, and this job's history once it has."""
        where, own = self.storage.location, request.history
        if writer := self.storage.other_writer():
            request.warn([f"Another job ({writer}) is writing to {where}, so this one cannot save there."])
        found = manifests.readable(entries := self.storage.entries())
        ours = [] if request.reached is None else [Point(own, request.reached)]
        if len(last := manifests.last_points(found.values(), request.step, ours)) <= 1:
            return entries, own.after(each.point for each in found.values())
        if (theirs := [each for each in last if each.history.job != own.job]) == last:
            advice = "Choose one with restore(state, step=N), or move" if request.step is None else "Move"
            raise CheckpointError(f"{parting(last)}. {advice} the other's checkpoints away")
        why = "it is another job's, and this one goes on with its own work. Move it away, or a later run will refuse to choose"
        request.warn([f"Passing over {each} in {where}: {why}." for each in theirs])
        return [each for each in entries if each not in found or own.includes(found[each].point)], own

    def load(self, candidate: Candidate, request: Request) -> str:
        try:
            load_entry(candidate.source, request)
        except UnsoundError:
            self.unsound.add(candidate.source)
            raise
        return f"the checkpoint {candidate.source}" + " on disk" * bool(self.storage.folder)

    def supersede(self, loaded: Candidate | None, request: Request) -> None:
        beyond = [each for each in request.listed if request.is_beyond(each.step)]
        later = frozenset(each.source for each in beyond if each.tier is self)
        highest = max((each.step for each in beyond), default=-1)
        self._rollback = next_state(self._rollback, Restored(later, highest, request.partial))

    def reached(self, step: int) -> bool:
        """Whether a save or snapshot of `step` shows that a partial restore was a rollback."""
        self._rollback = next_state(self._rollback, step)
        return self._rollback.course is Course.WENT_BACK

    # The rest is for the first rank.

    def mark_rolled_back(self) -> None:
        if abandoned := self._rollback.abandoned:
            self._rollback = self._rollback._replace(abandoned=frozenset())
            for entry in filter(Entry.files, abandoned):
                with entry.open_write(manifests.ROLLED_BACK_FILE):
                    pass

    def tidy(
        self, saved: Entry, point: Point, not_finite: str | None, warn: Callable[[list[str]], None]
    ) -> None:
        if not_finite:
            why = "A restore will pass over it, and earlier steps are kept"
            _log.warning("Step %d is saved, but %s is not finite. %s.", saved.step, not_finite, why)
        try:
            if not not_finite:
                self.mark_rolled_back()
            prune(saved, self.retention, self.unsound)
            warn(self.obstacles(point))
        except (OSError, CheckpointError, NewerFormatError) as error:
            _log.warning("Step %d is saved, but the folder was not tidied: %s", saved.step, error)

    def obstacles(self, point: Point) -> list[str]:
        """A warning of the first checkpoint that would keep a restore from `point`."""
        found = manifests.readable(each for each in self.storage.entries() if each not in self.unsound)
        for entry, other in ((entry, each.point) for entry, each in found.items() if not each.objection):
            if not point.history.includes(other):
                return [
                    f"{self.storage.location} also holds {other}, which this job has not restored. It is kept, "
                    "and a later run will refuse to choose between the two. Give each job its own folder."
                ]
            if entry.step > point.step:
                return [
                    f"A restore will prefer the later {entry} to this run's steps. "
                    "Move it away, or roll back with restore(state, step=N)."
                ]
        return []


def load_entry(entry: Entry, request: Request) -> None:
    ranks = request.ranks

    def check(objection: str | None) -> None:
        problem = f"{entry.name}: {objection}, so only restore(step={entry.step}) loads it"
        request.check(f"the checkpoint {entry}", objection, problem)

    tried = None
    problem: str | None
    # A manifest has no checksum, and may have been spoilt on its way from a store.
    while (manifest := ranks.on_rank_0(lambda: manifests.manifest_or_damage(entry))) != tried:
        tried = manifest
        if isinstance(manifest, str):
            problem = manifest
        elif (problem := _load(entry, manifest, request, check)) is None:
            return
        if entry.storage.folder:
            break
    request.warn([f"Skipping the damaged checkpoint {entry}: {problem}"])
    raise UnsoundError(f"{entry.name}: {problem}")


def _load(
    entry: Entry, manifest: manifests.Manifest, request: Request, check: Callable[[str | None], None]
) -> str | None:
    """Returns any damage."""
    check(manifest.objection)
    source, changes = manifests.for_reading(entry, manifest), ""
    if problem := restoring.damage(request.ranks, source, manifest):
        return problem
    try:
        restore = restoring.FromStorage(request.ranks, request.state, partial=request.partial)
        check(manifests.why_not_finite(restore.plan(source, manifest.ranks)))
        changes = ", which showed only once part of it was in `state`"
        request.warn([f"{entry}: {warning}" for warning in restore.load()])
    except DamagedError as error:
        return f"{error}{changes}"
    except CheckpointError as error:
        raise CheckpointError(f"{entry.name} is whole, but {error}") from error
    listener().last_save_s = manifest.save_s
    return None
