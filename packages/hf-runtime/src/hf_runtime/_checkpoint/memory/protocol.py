"""What ranks and their keeper say to each other."""

import enum
from typing import NamedTuple

from hf_runtime._checkpoint.storage.history import History


class SnapshotId(NamedTuple):
    """Names one snapshot on all ranks. Only snapshots with the same mark are ever put together."""

    generation: int
    """New with each restore, and higher than any before it."""
    rewinds: int
    """Goes up when a step is not higher than the last."""
    step: int


class Generation(NamedTuple):
    number: int
    ranks: int
    base: SnapshotId | None = None
    """The snapshot that it resumed from. All others from before it are void."""
    history: History = History("", {})

    def owns(self, snapshot_id: SnapshotId) -> bool:
        return snapshot_id.generation == self.number or snapshot_id == self.base


Place = tuple[tuple[int, ...], tuple[int, ...], int, int]
"""Where one piece of a tensor lies in a snapshot: its shape, its dimensions from the slowest in memory to the
quickest, and the range of its chunks. A plain tuple is several times quicker to pickle."""


class Record(NamedTuple):
    """One rank's snapshot."""

    rank: int
    snapshot_id: SnapshotId
    ranks: int
    layout: bytes
    extents: list[tuple[int, int]]
    """The offset and size of each chunk."""
    digests: list[bytes]
    """Of each chunk, and last of the layout, from just after they were written. Empty until all are taken."""


class Inventory(NamedTuple):
    node: str
    generation: Generation | None
    held: dict[SnapshotId, dict[int, int]]
    """For each mark, the ranks whose snapshot is here, each with the size of its world."""
    superseded: set[SnapshotId]
    """Those whose step was saved afterwards."""
    is_folder_deleted: bool = False
    is_writer: bool = False
    """Whether the process that asks has taken snapshots here."""
    has_other_writers: bool = False
    """Whether another one has, and is still running."""


class Sharing(enum.Enum):
    """What a rank wants of a chunk that another has claimed under the same key."""

    IF_READY = enum.auto()
    NOW_OR_NEVER = enum.auto()
    PROVEN = enum.auto()  # the key is a digest of every byte


class Action(enum.Enum):
    WRITE = enum.auto()
    COMPARE = enum.auto()
    LATER = enum.auto()
    NOTHING = enum.auto()


def latest_generation(inventories: list[Inventory]) -> Generation | None:
    """None if all is void."""
    if any(each.is_folder_deleted for each in inventories):
        return None
    return max(
        (each.generation for each in inventories if each.generation),
        key=lambda generation: generation.number,
        default=None,
    )


def _by_id(inventories: list[Inventory]) -> dict[SnapshotId, dict[int, int]]:
    found: dict[SnapshotId, dict[int, int]] = {}
    if generation := latest_generation(inventories):
        for inventory in inventories:
            for snapshot_id in filter(generation.owns, inventory.held):
                found.setdefault(snapshot_id, {}).update(inventory.held[snapshot_id])
    return found


def newest_part(inventories: list[Inventory]) -> tuple[int, int | None] | None:
    """The last step of which any rank has a snapshot, and a rank that has none of it."""
    if not (found := _by_id(inventories)):
        return None
    snapshot_id, ranks = max(found.items())
    return snapshot_id.step, next((rank for rank in range(max(ranks.values())) if rank not in ranks), None)


def whole_ids(inventories: list[Inventory]) -> list[tuple[SnapshotId, int]]:
    """The snapshots that these nodes hold of every rank, newest first, each with its number of ranks."""
    found = _by_id(inventories)
    whole = [
        (snapshot_id, len(ranks))
        for snapshot_id, ranks in found.items()
        if set(ranks.values()) == {len(ranks)}
    ]
    current: list[tuple[SnapshotId, int]] = []
    for snapshot_id, ranks in sorted(whole, reverse=True):
        # Once the steps have gone back, the higher ones from before that are void.
        if not current or snapshot_id.step <= current[-1][0].step:
            current.append((snapshot_id, ranks))
    return current
