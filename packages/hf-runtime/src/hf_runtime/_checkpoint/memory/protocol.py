"""What ranks and their keeper say to each other."""

import enum
import mmap
import signal
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from hf_runtime._checkpoint.storage.history import History
from hf_runtime._checkpoint.storage.retention import Retention

KEEPER_MODULE = "hf_runtime._checkpoint.memory.server.main"
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a job, and the keeper's work begins when the others have gone."""
GREETING = b"hf-runtime rank\n"
FOLDER = "/dev/shm"
WINDOW_BYTES = 256 << 20
"""Ranks map the keeper's file in windows, and no extent crosses from one into the next."""


def in_pages(size_bytes: int) -> int:
    return -(-size_bytes // mmap.PAGESIZE) * mmap.PAGESIZE


class SnapshotId(NamedTuple):
    """Names one snapshot on all ranks. Only snapshots with the same id are ever put together."""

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
    is_replicated: bool = False

    def owns(self, snapshot_id: SnapshotId) -> bool:
        return snapshot_id.generation == self.number or snapshot_id == self.base


Key = tuple[int, SnapshotId]
"""One rank's snapshot."""
Wanted = list[tuple[int, Hashable, int]]
"""For each chunk its number, its size, and between them what tells an equal one, or None."""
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

    @property
    def key(self) -> Key:
        return self.rank, self.snapshot_id


class Inventory(NamedTuple):
    node: str
    generation: Generation | None
    held: dict[SnapshotId, dict[int, int]]
    """For each id, the ranks whose snapshot is here, each with the size of its world."""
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


class Purpose(enum.Enum):
    """Why a rank holds snapshots."""

    RESTORE = enum.auto()
    SAVE = enum.auto()
    REPLICA = enum.auto()


class Keeper(Protocol):
    """What a rank can ask. Its drafts and holds end with its connection."""

    def join(self, rank: int, generation: Generation, retention: Retention | None) -> bool:
        """A writer gives its `retention`. False for one on its own, which would void what others are taking."""

    def begin(self, key: Key, sizes: set[int] | None, is_tight: bool = False) -> tuple[int, list[int]]:
        """A draft. Returns how many earlier snapshots of its rank stay, and the extents whose pages are freed.

        Without the `sizes` of its chunks, as in a restore, nothing makes room for it.
        """

    def claim(
        self, key: Key, written: list[int], wanted: Wanted, sharing: Sharing
    ) -> list[tuple[Action, int]]:
        """For each wanted chunk, what to do and at which offset."""

    def offer(self, key: Key, names: list[tuple[int, Hashable]]) -> list[tuple[int, int]]:
        """Names written chunks. Returns those whose name another has, with its offset. It stays until `adopt`."""

    def adopt(self, key: Key, equal: list[int]) -> None:
        """Gives these chunks up for the ones that `offer` has returned."""

    def seal(self, key: Key, numbers: list[int]) -> dict[int, bytes]:
        """Begins the digests of these chunks of a draft. Returns all of its digests that are done."""

    def commit(self, key: Key, written: list[int], ranks: int, layout: bytes, digests: list[bytes]) -> None:
        """Only a snapshot from another node brings its `digests`."""

    def abandon(self, key: Key) -> None: ...

    def free(self) -> list[int]:
        """Gives the pages that no snapshot uses back to the system. Returns the extents that are gone."""

    def discard(self, key: Key) -> None:
        """It has changed, so no other is to count on its chunks either."""

    def hold(self, purpose: Purpose, rank: int, least: SnapshotId) -> Record | None:
        """The first snapshot of `rank` from `least` on. Its chunks stay as they are until `release`."""

    def hold_all(self, purpose: Purpose) -> Inventory: ...
    def held(self, purpose: Purpose, key: Key) -> Record: ...
    def release(self, purpose: Purpose) -> None: ...

    def name_chunks(self, key: Key) -> None:
        """Lets replicas with the same bytes use the chunks of one that is held to be replicated."""

    def protect(self, last_replicated: SnapshotId | None, next_to_replicate: SnapshotId | None) -> None:
        """Without a next one, replication is over."""

    def lags(self, rank: int, slowest: SnapshotId | None) -> None: ...

    def saved(self, step: int, retention: Retention | None) -> None:
        """Without `retention`, a trainer has saved it in its own format."""

    def exiting(self) -> None: ...
