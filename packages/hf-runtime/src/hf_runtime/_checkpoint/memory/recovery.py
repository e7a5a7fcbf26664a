"""Finds the snapshots that the nodes hold whole between them, and who is to read which part."""

from collections import Counter, defaultdict
from typing import NamedTuple

from hf_runtime._checkpoint.memory.protocol import Generation, Inventory, SnapshotId
from hf_runtime._checkpoint.storage.history import History


class WholeSnapshot(NamedTuple):
    """One whole snapshot, and one rank's part in restoring it."""

    snapshot_id: SnapshotId
    ranks: int
    is_superseded: bool
    reads: list[int]
    """The saved ranks that this rank reads on its own node. Every saved rank has one reader."""
    reader: int | None
    """The rank that reads this rank's, if it had one."""

    @property
    def step(self) -> int:
        return self.snapshot_id.step


class Listing(NamedTuple):
    """What the nodes' memory holds, as one rank is told."""

    whole: list[WholeSnapshot]
    next_number: int
    has_other_nodes: bool
    history: History
    """That of the job's last attempt, if one is known."""
    reached: int | None = None
    """The last step of which any rank has a snapshot."""
    lacking: int | None = None
    """A rank that has none of that step."""
    is_onlooker: bool = False
    """Whether another process of the job takes the snapshots, as when the script has started an evaluation."""


def latest_generation(inventories: list[Inventory]) -> Generation | None:
    """None if all is void."""
    if any(each.is_folder_deleted for each in inventories):
        return None
    known = (each.generation for each in inventories if each.generation)
    return max(known, key=lambda each: each.number, default=None)


def _by_id(inventories: list[Inventory]) -> dict[SnapshotId, dict[int, int]]:
    found: dict[SnapshotId, dict[int, int]] = {}
    if generation := latest_generation(inventories):
        for inventory in inventories:
            for snapshot_id in filter(generation.owns, inventory.held):
                found.setdefault(snapshot_id, {}).update(inventory.held[snapshot_id])
    return found


def newest_part(inventories: list[Inventory]) -> tuple[int | None, int | None]:
    """The last step of which any rank has a snapshot, and a rank that has none of it."""
    if not (found := _by_id(inventories)):
        return None, None
    snapshot_id, ranks = max(found.items())
    return snapshot_id.step, next((rank for rank in range(max(ranks.values())) if rank not in ranks), None)


def whole_ids(inventories: list[Inventory]) -> list[tuple[SnapshotId, int]]:
    """The snapshots that these nodes hold of every rank, newest first, each with its number of ranks."""
    found = _by_id(inventories)
    whole = [(key, len(ranks)) for key, ranks in found.items() if set(ranks.values()) == {len(ranks)}]
    current: list[tuple[SnapshotId, int]] = []
    for snapshot_id, ranks in sorted(whole, reverse=True):
        # Once the steps have gone back, the higher ones from before that are void.
        if not current or snapshot_id.step <= current[-1][0].step:
            current.append((snapshot_id, ranks))
    return current


def share_out(inventories: list[Inventory | None]) -> list[list[WholeSnapshot]]:
    """Given what each rank sees on its node, each rank's candidates, newest first."""
    nodes = {each.node: each for each in inventories if each}
    by_rank: list[list[WholeSnapshot]] = [[] for _ in inventories]
    for snapshot_id, size in whole_ids(list(nodes.values())):
        seen_by = defaultdict(list)
        for rank, inventory in enumerate(inventories):
            for saved in inventory.held.get(snapshot_id, ()) if inventory else ():
                seen_by[saved].append(rank)
        load: Counter[int] = Counter()
        readers = {}
        for saved in range(size):
            readers[saved] = saved if saved in seen_by[saved] else min(seen_by[saved], key=load.__getitem__)
            load[readers[saved]] += readers[saved] != saved
        reads = defaultdict(list)
        for saved, reader in readers.items():
            reads[reader].append(saved)
        is_superseded = any(snapshot_id in each.superseded for each in nodes.values())
        for rank, candidates in enumerate(by_rank):
            candidates.append(WholeSnapshot(snapshot_id, size, is_superseded, reads[rank], readers.get(rank)))
    return by_rank
