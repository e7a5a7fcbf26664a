"""Finds the snapshots that the nodes hold whole between them, and who is to read which part."""

from collections import Counter, defaultdict
from typing import NamedTuple

from hf_runtime._checkpoint.memory.protocol import Inventory, SnapshotId, whole_ids
from hf_runtime._checkpoint.storage.history import History


class Candidate(NamedTuple):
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


class Survey(NamedTuple):
    """What the nodes' memory holds, as one rank is told."""

    candidates: list[Candidate]
    next_number: int
    has_other_nodes: bool
    history: History | None
    """That of the job's last attempt."""
    reached: int | None = None
    """The last step of which any rank has a snapshot."""
    lacking: int | None = None
    """A rank that has none of that step."""
    is_onlooker: bool = False
    """Whether another process of the job takes the snapshots, as when the script has started an evaluation."""


def survey(inventories: list[Inventory | None]) -> list[list[Candidate]]:
    """Given what each rank sees on its node, each rank's candidates, newest first."""
    nodes = {each.node: each for each in inventories if each}
    by_rank: list[list[Candidate]] = [[] for _ in inventories]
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
            candidates.append(Candidate(snapshot_id, size, is_superseded, reads[rank], readers.get(rank)))
    return by_rank
