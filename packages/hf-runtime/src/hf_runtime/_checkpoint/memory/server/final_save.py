"""Writes the newest whole snapshot to disk once the job has failed or suspended. The keepers do it together."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from hf_runtime._checkpoint.memory import file_rendezvous, recovery
from hf_runtime._checkpoint.memory.protocol import Generation, Inventory, Key, Record
from hf_runtime._checkpoint.memory.server.index import SnapshotIndex
from hf_runtime._checkpoint.memory.server.session import Session
from hf_runtime._checkpoint.storage import open_storage
from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.history import Point
from hf_runtime._checkpoint.storage.lock import TakenError
from hf_runtime._checkpoint.storage.manifest import readable, verify_files
from hf_runtime._checkpoint.storage.retention import prune
from hf_runtime._errors import CheckpointError

_WAIT_FOR_NEWER_S = 5.0
_WAIT_FOR_ANY_S = 20.0
_SEALING_S = 0.01


def write_newest(index: SnapshotIndex, say: Callable[[str], None]) -> bool:
    """Whether nothing is lost."""
    try:
        if index.generation is not None and index.snapshots:
            _FinalSave(index, index.generation, say).attend()
    except Exception as error:  # noqa: BLE001 - there is no caller left to raise it to
        say(f"the last snapshot was not written to {index.storage.location}: {error}")
        return False
    return True


class _FinalSave:
    def __init__(self, index: SnapshotIndex, generation: Generation, say: Callable[[str], None]) -> None:
        self._index, self._generation, self._say = index, generation, say
        self._storage = index.storage

    def _is_on_disk(self, step: int) -> bool:
        """Only this job's own save of that step counts, or a later one that it made afterwards."""
        index = self._index
        if step <= index.saved_elsewhere:
            return True
        steps = (step, max(step, index.last_saved))
        entries = (each for each in self._storage.entries() if each.step in steps)
        for entry, manifest in readable(entries).items():
            if manifest.point.history.job == self._generation.history.job and not manifest.objection:
                with contextlib.suppress(DamagedError):
                    verify_files(entry, manifest, sizes_only=True)
                    return True
        return False

    def attend(self) -> None:
        index, generation, inventory = self._index, self._generation, self._index.inventory()
        self._storage.clear_dead_lock()
        if not inventory.held or self._is_on_disk(max(inventory.held).step):
            return
        if inventory.is_folder_deleted or (self._storage.folder and not self._storage.folder.is_dir()):
            raise CheckpointError("the folder was deleted")

        def is_enough(offers: list[tuple[Inventory, list[int]]], waited_s: float) -> bool:
            if len({rank for _, ranks in offers for rank in ranks}) >= generation.ranks:
                return True
            has_any = recovery.whole_ids([inventory for inventory, _ in offers])
            return waited_s > (_WAIT_FOR_NEWER_S if has_any else _WAIT_FOR_ANY_S)

        offer = (inventory, list(index.next_to_replicate))
        with file_rendezvous.attend(
            self._storage, str(generation.number), index.node, offer, is_enough
        ) as met:
            if met is not None:
                self._write(met[0])

    def _write(self, group: Any) -> None:
        from hf_runtime._checkpoint.collective.ranks import Ranks
        from hf_runtime._checkpoint.collective.saving import Save
        from hf_runtime._checkpoint.memory.arena import Arena
        from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed

        index, ranks, began_at = self._index, Ranks(group), time.time()
        say = self._say if ranks.rank == 0 else lambda text: None
        session, arena = Session(index, lambda: True), Arena(index.pool.descriptor)
        while candidates := ranks.exchange(index.inventory, lambda all: recovery.share_out(list(all))):
            candidate = candidates[0]
            step, snapshot_id = candidate.step, candidate.snapshot_id
            if ranks.on_rank_0(functools.partial(self._is_on_disk, step)):
                return
            records = [self._sealed((rank, snapshot_id)) for rank in candidate.reads]
            changed = [each.rank for each in records if not arena.is_intact(each)]
            for rank in changed:  # another node may have a sound copy
                session.discard((rank, snapshot_id))
            if changed := ranks.gather_apply(changed.copy, lambda by_node: sorted(set().union(*by_node))):
                say(f"the snapshot of step {step} has changed in the memory of rank {changed[0]}")
                continue
            save = Save(ranks, {each.rank: Snapshot(arena, each).capture for each in records})
            save.plan()
            if save.not_finite:
                say(f"the snapshot of step {step} was not written, because {save.not_finite} is not finite")
                for rank in range(candidate.ranks):
                    session.discard((rank, snapshot_id))
                continue
            try:
                storage, why_aside = self._storage, ranks.on_rank_0(self._lock)
                if why_aside:  # or it would stand in the way of a healthy job's next run
                    storage = open_storage(f"{storage.location}/last-snapshot-{self._generation.number}")
                check = functools.partial(refuse_changed, arena, records)
                saved = save.store(storage, Point(self._generation.history, step), began_at, check)
                say(f"the snapshot of step {step} is saved as {saved}{why_aside}")
                with contextlib.suppress(CheckpointError):  # the next save tries again, and tells
                    ranks.on_rank_0(functools.partial(prune, saved, index.retention))
            finally:
                storage.unlock()
            return
        if ranks.rank == 0:
            raise CheckpointError("none is whole and sound on the nodes that are left")

    def _sealed(self, key: Key) -> Record:
        while not (record := self._index.snapshots[key].record(key)).digests:
            time.sleep(_SEALING_S)
        return record

    def _lock(self) -> str:
        try:
            self._storage.lock()
        except TakenError as error:
            return f", apart from the others, because another job ({error.owner}) is writing to the folder"
        return ""
