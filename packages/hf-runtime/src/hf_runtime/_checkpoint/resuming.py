"""Which snapshot or checkpoint a restore takes, and what it tells of those that it does not."""

import contextlib
import time
from collections.abc import Callable, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_runtime._checkpoint.collective import restoring
from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.collective.saving import Save
from hf_runtime._checkpoint.gc_pause import gc_paused
from hf_runtime._checkpoint.memory import file_rendezvous, step_note
from hf_runtime._checkpoint.memory.protocol import SnapshotId
from hf_runtime._checkpoint.memory.rank.writer import SnapshotWriter
from hf_runtime._checkpoint.memory.reading import Snapshot
from hf_runtime._checkpoint.memory.recovery import Candidate, Survey
from hf_runtime._checkpoint.storage.base import Entry, Storage, candidates
from hf_runtime._checkpoint.storage.history import History, Point, parting
from hf_runtime._checkpoint.storage.manifest import Manifest, last_points, manifest_or_damage, readable
from hf_runtime._errors import CheckpointError
from hf_runtime._notice.listener import listener


class Resumed(NamedTuple):
    step: int | None
    source: str
    base: SnapshotId | None
    """The snapshot, if it was one."""
    history: History
    entries: list[Entry]
    held: list[int]
    """The steps of the whole snapshots."""


class _ChangedError(Exception):
    """A copy in memory has changed and is dropped. Another node may have a sound one of the same step."""


class Resume:
    """All ranks make the same calls. It deletes no checkpoint."""

    def __init__(
        self,
        ranks: Ranks,
        directory: Path,
        storage: Storage,
        memory: SnapshotWriter,
        warn: Callable[[list[str]], None],
    ) -> None:
        self._ranks, self._directory, self._storage = ranks, directory, storage
        self._memory, self._warn = memory, warn
        self.unsound: set[Path] = set()
        self._passed_over: set[int] = set()

    def run(self, state: MutableMapping[str, Any], step: int | None, *, partial: bool) -> Resumed:
        self._state, self._step, self._partial = state, step, partial
        while True:
            with contextlib.suppress(_ChangedError), self._memory.survey(self._ranks) as survey:
                resumed = self._load_first_sound(survey)
                if step is None and not survey.is_onlooker and self._ranks.rank == 0:
                    self._warn(self._losses(survey, resumed))
                if not partial:
                    self._memory.resume(self._ranks, resumed.base, resumed.history)
                return resumed

    def _load_first_sound(self, survey: Survey) -> Resumed:
        if not survey.candidates:  # the last job's may be on its way to the disk
            self._ranks.on_rank_0(lambda: file_rendezvous.wait_for_all(self._directory))
        entries, history = self._ranks.on_rank_0(lambda: self._follow_history(survey))
        held, problems = [each.step for each in survey.candidates], []
        for each in _in_order(entries, survey.candidates, self._step):
            if isinstance(each, Entry):
                if (problem := self._from_disk(each)) is None:
                    return Resumed(
                        each.step, f"the checkpoint {each.path} on disk", None, history, entries, held
                    )
                problems.append(f"{each.path.name}: {problem}")
                self.unsound.add(each.path)
            else:
                with gc_paused():
                    if source := self._from_memory(each, history):
                        return Resumed(each.step, source, each.mark, history, entries, held)
            self._passed_over.add(each.step)
        if problems:
            advice = "To start afresh, move them away" if self._step is None else "Choose another step"
            raise CheckpointError(f"no checkpoint opens ({'; '.join(problems)}). {advice}")
        return Resumed(None, "", None, history, entries, held)

    def _follow_history(self, survey: Survey) -> tuple[list[Entry], History]:
        """On rank 0: the checkpoints to choose from, and this job's history once it has."""
        if writer := self._storage.other_writer():
            self._warn(
                [f"Another job ({writer}) is writing to {self._directory}, so this one cannot save there."]
            )
        entries = self._storage.entries()
        found = readable(entries)
        own = survey.history or self._memory.history or History.new()
        ours = [] if survey.reached is None else [Point(own, survey.reached)]
        if len(last := last_points(found.values(), self._step, ours)) > 1:
            if (theirs := [each for each in last if each.history.job != own.job]) == last:
                advice = "Choose one with restore(state, step=N), or move" if self._step is None else "Move"
                raise CheckpointError(f"{parting(last)}. {advice} the other's checkpoints away")
            self._warn(
                [
                    f"Passing over {each} in {self._directory}: it is another job's, and this one goes on with "
                    "its own work. Move it away, or a later run will refuse to choose."
                    for each in theirs
                ]
            )
            return [each for each in entries if each not in found or own.includes(found[each].point)], own
        return entries, own.after(each.point for each in found.values())

    def _losses(self, survey: Survey, resumed: Resumed) -> list[str]:
        """Of later steps that were no candidates at all."""
        step, reached = -1 if resumed.step is None else resumed.step, survey.reached
        losses = []
        if reached is not None and reached > step and reached not in self._passed_over:
            losses.append(
                f"The snapshot of step {reached} is passed over: rank {survey.lacking} had not finished its "
                "part, or that was lost."
            )
        note = step_note.read(self._directory)
        if note and note.step > max(step, reached or -1, *self._passed_over):
            losses.append(
                f"The snapshots for {self._directory} had reached {note}, but are lost: their keeper or node was "
                "killed before they got to the disk, unless that job still runs."
            )
        return losses

    def _passes_over(self, name: str, objection: str | None) -> bool:
        if objection:
            self._warn(
                [f"{'Skipping' if self._step is None else 'Restoring, as asked,'} {name}: {objection}."]
            )
        return bool(objection) and self._step is None

    def _from_memory(self, candidate: Candidate, history: History) -> str | None:
        """Restores `candidate` and says from where, or passes over it."""
        ranks, memory, name = self._ranks, self._memory, f"the snapshot of step {candidate.step}"
        mine: dict[int, Snapshot] = {}

        def read() -> int | None:
            mine.update(memory.read_by_me(candidate))
            return min(set(candidate.reads) - set(mine), default=None)

        if changed := ranks.gather_apply(
            read, lambda by_rank: [each for each in by_rank if each is not None]
        ):
            self._warn([f"Skipping a copy of {name}: that of rank {changed[0]} has changed in memory."])
            self._passed_over.add(candidate.step)
            raise _ChangedError
        not_finite = ranks.gather_apply(
            lambda: restoring.first(each.not_finite() for each in mine.values()), restoring.first
        )
        if self._passes_over(name, not_finite and f"its parameter {not_finite} is not finite"):
            return None
        restore = None
        if candidate.ranks == ranks.size:
            with contextlib.suppress(CheckpointError):  # the way through the disk fits more, or says why not
                own = memory.own(ranks, candidate, mine)
                restore = restoring.FromMemory(ranks, own, self._state, partial=self._partial)
        if restore is None:
            self._through_disk(candidate, mine, history)
            return "a snapshot in memory, by way of the disk"
        try:
            self._warn([f"In {name}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{name} is whole, but {error}") from error
        return "a snapshot in memory"

    def _through_disk(self, candidate: Candidate, mine: dict[int, Snapshot], history: History) -> None:
        """To split it anew. A look at part of it leaves nothing that would count towards `keep`."""
        ranks = self._ranks
        save = Save(ranks, {rank: each.capture for rank, each in mine.items()})
        ranks.on_rank_0(lambda: file_rendezvous.wait_for_all(self._directory))
        with self._storage.aside() if self._partial else contextlib.nullcontext(self._storage) as storage:
            try:
                save.plan()
                entry = save.store(
                    storage, Point(history, candidate.step), time.time(), lambda: self._memory.check(mine)
                )
            except CheckpointError as error:
                raise CheckpointError(
                    f"the snapshot of step {candidate.step} must be written to be split anew, but {error}"
                ) from error
            if problem := self._from_disk(entry):
                raise CheckpointError(f"{entry.path.name} was just written, but {problem}")

    def _from_disk(self, entry: Entry) -> str | None:
        """Restores `entry`, or returns why it was passed over."""
        ranks, name = self._ranks, f"the checkpoint {entry.path}"

        def damaged(problem: str) -> str:
            self._warn([f"Skipping the damaged checkpoint {entry.path}: {problem}"])
            return problem

        manifest: Manifest | str = ranks.on_rank_0(lambda: manifest_or_damage(entry))
        if isinstance(manifest, str):
            return damaged(manifest)
        if self._passes_over(name, manifest.objection):
            return f"{manifest.objection}, so only restore(step={entry.step}) loads it"
        if problem := restoring.damage(ranks, entry, manifest):
            return damaged(problem)
        try:
            restore = restoring.FromFolder(
                ranks, entry.path, manifest.ranks, self._state, partial=self._partial
            )
            objection = restore.not_finite and f"its parameter {restore.not_finite} is not finite"
            if self._passes_over(name, objection):
                return f"{objection}, so only restore(step={entry.step}) loads it"
            self._warn([f"{entry.path}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{entry.path.name} is whole, but {error}") from error
        listener().last_save_s = manifest.save_s
        return None


def _in_order(entries: list[Entry], snapshots: list[Candidate], step: int | None) -> list[Entry | Candidate]:
    """Those to try. Of a snapshot and a save of one step, the one that was made last comes first."""
    found: list[Entry | Candidate] = [each for each in snapshots if step in (None, each.step)]
    if found:
        found += [each for each in entries if step in (None, each.step)]
    else:
        found += candidates(entries, step, in_memory=[each.step for each in snapshots])
    return sorted(
        found, key=lambda each: (-each.step, 1 if isinstance(each, Entry) else 2 * each.is_superseded)
    )
