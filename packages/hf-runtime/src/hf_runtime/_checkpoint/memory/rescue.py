"""Writes the newest whole snapshot to disk once the job has failed or suspended. The keepers do it together."""

import time
from collections.abc import Callable
from typing import Any

from hf_runtime._checkpoint.memory import recovery
from hf_runtime._checkpoint.memory.records import Inventory, whole_marks
from hf_runtime._checkpoint.memory.shelf import Shelf
from hf_runtime._checkpoint.storage import meeting
from hf_runtime._checkpoint.storage.manifest import is_sound
from hf_runtime._checkpoint.storage.shared import SharedFolder

_WAIT_FOR_NEWER_S = 5.0
_WAIT_FOR_ANY_S = 20.0


def write_newest(shelf: Shelf, say: Callable[[str], None]) -> None:
    try:
        if outcome := _write_newest(shelf):
            say(outcome)
    except Exception as error:  # noqa: BLE001 - there is no caller left to raise it to
        say(f"the last snapshot was not written to {shelf.directory}: {error}")


def _write_newest(shelf: Shelf) -> str | None:
    run, inventory, storage = shelf.run, shelf.inventory(), SharedFolder(shelf.directory)

    def saved_step() -> int:
        return max(shelf.saved_elsewhere, next((e.step for e in storage.entries() if is_sound(e)), -1))

    if run is None or all(mark.step <= saved_step() for mark in inventory.held):
        return None
    if inventory.is_folder_deleted or not shelf.directory.is_dir():
        return f"the last snapshot is dropped, because {shelf.directory} was deleted"

    def is_enough(offers: list[tuple[Inventory, list[int]]], waited_s: float) -> bool:
        if len({rank for _, ranks in offers for rank in ranks}) >= run.ranks:
            return True
        has_any = whole_marks([inventory for inventory, _ in offers])
        return waited_s > (_WAIT_FOR_NEWER_S if has_any else _WAIT_FOR_ANY_S)

    offer = (inventory, list(shelf.floors))
    with meeting.attend(shelf.directory, str(run.number), shelf.node, offer, is_enough) as met:
        if met is None:
            return None
        group, offers = met
        candidates = recovery.survey([inventory for inventory, _ in offers])[group.rank]
        outcome = "no snapshot was written, because none is whole on the nodes that are left"
        if candidates:
            outcome = _write(shelf, storage, group, candidates, saved_step)
        return outcome if group.rank == 0 else None


def _write(
    shelf: Shelf,
    storage: SharedFolder,
    group: Any,
    candidates: list[recovery.Candidate],
    saved_step: Callable[[], int],
) -> str:
    from hf_runtime._checkpoint.collective.ranks import Ranks
    from hf_runtime._checkpoint.collective.saving import Save
    from hf_runtime._checkpoint.memory.arena import Arena
    from hf_runtime._checkpoint.memory.reading import Snapshot

    ranks, arena, began_at, outcome = Ranks(group), Arena(shelf.pool.descriptor), time.time(), ""
    on_disk = ranks.first(saved_step)
    for candidate in candidates:
        step = candidate.mark.step
        if step <= on_disk:
            continue
        captures = {
            rank: Snapshot(arena, shelf.record(rank, candidate.mark)).capture for rank in candidate.reads
        }
        save = Save(ranks, captures)
        save.plan()
        if save.not_finite:
            outcome = f"the snapshot of step {step} was not written, because {save.not_finite} is not finite"
            continue
        try:
            saved = save.store(storage, step, began_at)
            ranks.first(lambda saved=saved: storage.prune(saved, *shelf.retention, ()))  # type: ignore[misc]
        finally:
            storage.unlock()
        return f"the snapshot of step {step} is saved as {saved.path}"
    return outcome
