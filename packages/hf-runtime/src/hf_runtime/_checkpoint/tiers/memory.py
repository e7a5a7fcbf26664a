"""The snapshots in the nodes' memory."""

import contextlib
import time

from hf_runtime._checkpoint.collective import restoring
from hf_runtime._checkpoint.collective.saving import Save
from hf_runtime._checkpoint.memory import file_rendezvous, step_note
from hf_runtime._checkpoint.memory.rank.reader import SnapshotReader
from hf_runtime._checkpoint.memory.rank.writer import SnapshotWriter
from hf_runtime._checkpoint.memory.reading import Snapshot
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._checkpoint.storage.manifest import why_not_finite
from hf_runtime._checkpoint.tiers.base import Candidate, OutdatedError, Request, UnsoundError
from hf_runtime._checkpoint.tiers.disk import load_entry
from hf_runtime._errors import CheckpointError


class MemoryTier:
    """For the length of one restore."""

    def __init__(self, storage: Storage, writer: SnapshotWriter) -> None:
        self._storage, self._writer, self._reader = storage, writer, SnapshotReader(writer)

    def candidates(self, request: Request) -> list[Candidate]:
        listing = request.held.enter_context(self._reader.list_snapshots(request.ranks))
        request.history, request.reached = listing.history, listing.reached
        if not listing.whole:  # the last job's may be on its way to the disk
            request.ranks.on_rank_0(lambda: file_rendezvous.wait_for_all(self._storage))
        # Of a snapshot and a save of one step, the one that was made last comes first.
        return [Candidate(each.step, -1 if each.is_superseded else 1, self, each) for each in listing.whole]

    def load(self, candidate: Candidate, request: Request) -> str:
        ranks, whole, name = request.ranks, candidate.source, f"the snapshot of step {candidate.step}"
        mine = ranks.on_each_rank(lambda: self._reader.read(whole))
        lacking = set(whole.reads) - set(mine)
        if changed := ranks.gather_apply(lacking.copy, lambda by_rank: sorted(set().union(*by_rank))):
            request.warn([f"Skipping a copy of {name}: that of rank {changed[0]} has changed in memory."])
            raise OutdatedError  # another node may have a sound one
        not_finite = (each.not_finite() for each in mine.values())
        request.check(
            name, why_not_finite(ranks.gather_apply(lambda: restoring.first(not_finite), restoring.first))
        )
        restore, is_planned = restoring.FromMemory(ranks, request.state, partial=request.partial), False
        if whole.ranks == ranks.size:
            with contextlib.suppress(CheckpointError):  # the way through the disk fits more, or says why not
                restore.plan(self._reader.own(ranks, whole, mine))
                is_planned = True
        if not is_planned:
            self._spill_to_disk(candidate.step, mine, request)
            return "a snapshot in memory, by way of the disk"
        try:
            request.warn([f"In {name}: {warning}" for warning in restore.load()])
        except CheckpointError as error:
            raise CheckpointError(f"{name} is whole, but {error}") from error
        return "a snapshot in memory"

    def _spill_to_disk(self, step: int, mine: dict[int, Snapshot], request: Request) -> None:
        """To split it anew. A look at part of it leaves nothing that would count towards `keep`."""
        ranks, storage = request.ranks, self._storage
        save = Save(ranks, {rank: each.capture for rank, each in mine.items()}, is_aside=request.partial)
        ranks.on_rank_0(lambda: file_rendezvous.wait_for_all(storage))
        try:
            save.plan()
            entry = save.store(
                storage, Point(request.history, step), time.time(), lambda: self._reader.check(mine)
            )
        except CheckpointError as error:
            raise CheckpointError(
                f"the snapshot of step {step} must be written to be split anew, but {error}"
            ) from error
        try:
            load_entry(entry, request)
        except UnsoundError as error:
            raise CheckpointError(f"a checkpoint was just written, but {error}") from None
        finally:
            if request.partial and ranks.rank == 0:
                storage.delete(entry.name)

    def supersede(self, loaded: Candidate | None, request: Request) -> None:
        if request.step is None and not self._reader.listing.is_onlooker and request.ranks.rank == 0:
            request.warn(self._losses(loaded.step if loaded else -1, request.passed_over))
        base = loaded.source.snapshot_id if loaded and loaded.tier is self else None
        if request.partial:
            self._writer.read_in_part, self._writer.history = base, self._writer.history or request.history
        else:
            self._reader.go_on_from(request.ranks, base, request.history)

    def _losses(self, step: int, tried: set[int]) -> list[str]:
        """Of later steps that were no candidates at all."""
        reached, losses = self._reader.listing.reached, []
        if reached is not None and reached > step and reached not in tried:
            losses.append(
                f"The snapshot of step {reached} is passed over: rank {self._reader.listing.lacking} had not "
                "finished its part, or that was lost."
            )
        note = step_note.read(self._storage)
        if note and note.step > max(step, reached or -1, *tried):
            losses.append(
                f"The snapshots for {self._storage.location} had reached {note}, but are lost, unless that "
                "job still runs. If its log gives no reason, hf-spawn or the node was killed."
            )
        return losses
