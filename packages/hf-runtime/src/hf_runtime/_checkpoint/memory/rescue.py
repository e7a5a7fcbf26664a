"""Writes the newest whole snapshot to disk once the job has failed or suspended. The keepers do it together."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from hf_runtime._checkpoint.memory import recovery
from hf_runtime._checkpoint.memory.records import Inventory, Record, Run, whole_marks
from hf_runtime._checkpoint.memory.shelf import Session, Shelf
from hf_runtime._checkpoint.storage import meeting
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._checkpoint.storage.manifest import DamagedError, readable, verify_files
from hf_runtime._checkpoint.storage.shared import SharedFolder
from hf_runtime._errors import CheckpointError

_WAIT_FOR_NEWER_S = 5.0
_WAIT_FOR_ANY_S = 20.0
_SEALING_S = 0.01


def write_newest(shelf: Shelf, say: Callable[[str], None]) -> bool:
    """Whether nothing is lost."""
    try:
        if shelf.run is not None and shelf.snapshots:
            _Rescue(shelf, shelf.run, say).attend()
    except Exception as error:  # noqa: BLE001 - there is no caller left to raise it to
        say(f"the last snapshot was not written to {shelf.directory}: {error}")
        return False
    return True


class _Rescue:
    def __init__(self, shelf: Shelf, run: Run, say: Callable[[str], None]) -> None:
        self._shelf, self._run, self._say = shelf, run, say
        self._storage = SharedFolder(shelf.directory)

    def _is_on_disk(self, step: int) -> bool:
        """Only this job's own save of that step counts, or a later one that it made afterwards."""
        shelf = self._shelf
        if step <= shelf.saved_elsewhere:
            return True
        steps = (step, max(step, shelf.last_saved))
        for entry, manifest in readable(
            each for each in self._storage.entries() if each.step in steps
        ).items():
            if manifest.point.history.job == self._run.history.job and not manifest.objection:
                with contextlib.suppress(DamagedError):
                    verify_files(entry, manifest, sizes_only=True)
                    return True
        return False

    def attend(self) -> None:
        shelf, run, inventory = self._shelf, self._run, self._shelf.inventory()
        if not inventory.held or self._is_on_disk(max(inventory.held).step):
            return
        if inventory.is_folder_deleted or not shelf.directory.is_dir():
            raise CheckpointError("the folder was deleted")

        def is_enough(offers: list[tuple[Inventory, list[int]]], waited_s: float) -> bool:
            if len({rank for _, ranks in offers for rank in ranks}) >= run.ranks:
                return True
            has_any = whole_marks([inventory for inventory, _ in offers])
            return waited_s > (_WAIT_FOR_NEWER_S if has_any else _WAIT_FOR_ANY_S)

        offer = (inventory, list(shelf.floors))
        with meeting.attend(shelf.directory, str(run.number), shelf.node, offer, is_enough) as met:
            if met is not None:
                self._write(met[0])

    def _write(self, group: Any) -> None:
        from hf_runtime._checkpoint.collective.ranks import Ranks
        from hf_runtime._checkpoint.collective.saving import Save
        from hf_runtime._checkpoint.memory.arena import Arena
        from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed

        shelf, ranks, arena, began_at = (
            self._shelf,
            Ranks(group),
            Arena(self._shelf.pool.descriptor),
            time.time(),
        )
        say = self._say if ranks.rank == 0 else lambda text: None
        session = Session(shelf)
        while candidates := ranks.exchange(shelf.inventory, lambda all: recovery.survey(list(all))):
            candidate = candidates[0]
            step, mark = candidate.step, candidate.mark
            if ranks.first(functools.partial(self._is_on_disk, step)):
                return
            records = [self._sealed(rank, candidate) for rank in candidate.reads]
            changed = [each.rank for each in records if not arena.is_intact(each)]
            for rank in changed:  # another node may have a sound copy
                session.discard(rank, mark)
            if changed := ranks.each(changed.copy, lambda by_node: sorted(set().union(*by_node))):
                say(f"the snapshot of step {step} has changed in the memory of rank {changed[0]}")
                continue
            save = Save(ranks, {each.rank: Snapshot(arena, each).capture for each in records})
            save.plan()
            if save.not_finite:
                say(f"the snapshot of step {step} was not written, because {save.not_finite} is not finite")
                for rank in range(candidate.ranks):
                    session.discard(rank, mark)
                continue
            try:
                storage, why_aside = self._storage, ranks.first(self._lock)
                if why_aside:  # or it would stand in the way of a healthy job's next run
                    storage = SharedFolder(shelf.directory / f"last-snapshot-{self._run.number}")
                check = functools.partial(refuse_changed, arena, records)
                saved = save.store(storage, Point(self._run.history, step), began_at, check)
                say(f"the snapshot of step {step} is saved as {saved.path}{why_aside}")
                with contextlib.suppress(CheckpointError):  # the next save tries again, and tells
                    ranks.first(functools.partial(storage.prune, saved, *shelf.retention, ()))
            finally:
                storage.unlock()
            return
        if ranks.rank == 0:
            raise CheckpointError("none is whole and sound on the nodes that are left")

    def _sealed(self, rank: int, candidate: recovery.Candidate) -> Record:
        while not (record := self._shelf.record(rank, candidate.mark)).digests:
            time.sleep(_SEALING_S)
        return record

    def _lock(self) -> str:
        if writer := self._storage.other_writer():
            return f", apart from the others, because another job ({writer}) is writing to the folder"
        self._storage.lock()
        return ""
