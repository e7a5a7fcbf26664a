"""Finds the snapshots that the nodes hold whole between them, and who is to read which part."""

from collections import Counter, defaultdict
from typing import NamedTuple

from hf_runtime._checkpoint.memory.records import Inventory, Mark, whole_marks


class Candidate(NamedTuple):
    """One whole snapshot, and one rank's part in restoring it."""

    mark: Mark
    ranks: int
    is_superseded: bool
    reads: list[int]
    """The saved ranks that this rank reads on its own node. Every saved rank has one reader."""
    reader: int | None
    """The rank that reads this rank's, if it had one."""
    highest_saved: int
    """The highest step that the job has saved since it began to take snapshots."""

    @property
    def step(self) -> int:
        return self.mark.step


def survey(inventories: list[Inventory | None]) -> list[list[Candidate]]:
    """Given what each rank sees on its node, each rank's candidates, newest first."""
    nodes = {each.node: each for each in inventories if each}
    by_rank: list[list[Candidate]] = [[] for _ in inventories]
    saved_up_to = max((each.highest_saved for each in nodes.values()), default=-1)
    for mark, size in whole_marks(list(nodes.values())):
        seen_by = defaultdict(list)
        for rank, inventory in enumerate(inventories):
            for saved in inventory.held.get(mark, ()) if inventory else ():
                seen_by[saved].append(rank)
        load: Counter[int] = Counter()
        readers = {}
        for saved in range(size):
            readers[saved] = saved if saved in seen_by[saved] else min(seen_by[saved], key=load.__getitem__)
            load[readers[saved]] += readers[saved] != saved
        reads = defaultdict(list)
        for saved, reader in readers.items():
            reads[reader].append(saved)
        is_superseded = any(mark in each.superseded for each in nodes.values())
        for rank, candidates in enumerate(by_rank):
            candidates.append(
                Candidate(mark, size, is_superseded, reads[rank], readers.get(rank), saved_up_to)
            )
    return by_rank
