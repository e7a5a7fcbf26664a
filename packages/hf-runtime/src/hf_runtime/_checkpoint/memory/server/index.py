"""The keeper's books for one checkpoint folder: which chunks make up whose snapshot, and which may go."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

from hf_runtime._checkpoint.memory.protocol import Generation, Inventory, Key, Record, SnapshotId
from hf_runtime._checkpoint.memory.server.pool import Pool
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.retention import Retention


@dataclass(eq=False)
class Chunk:
    offset: int
    size_bytes: int
    home: int
    users: int = 0
    is_written: bool = False
    digest: bytes | None = None
    keys: list[Hashable] = field(default_factory=list)


@dataclass(eq=False)
class Held:
    chunks: dict[int, Chunk] = field(default_factory=dict)
    ranks: int = 0
    layout: bytes = b""
    layout_digest: bytes | None = None

    @property
    def is_whole(self) -> bool:
        """A replica may count on chunks that another rank is still receiving."""
        return all(chunk.is_written for chunk in self.chunks.values())

    def record(self, key: Key) -> Record:
        chunks = [chunk for _, chunk in sorted(self.chunks.items())]
        digests = [each for each in (*(chunk.digest for chunk in chunks), self.layout_digest) if each]
        extents = [(chunk.offset, chunk.size_bytes) for chunk in chunks]
        return Record(*key, self.ranks, self.layout, extents, digests * (len(digests) > len(chunks)))


class SnapshotIndex:
    def __init__(self, storage: Storage, node: str) -> None:
        self.storage, self.node = storage, node
        self.pool = Pool()
        self.generation: Generation | None = None
        self.retention = Retention()
        self.snapshots: dict[Key, Held] = {}
        self.next_to_replicate: dict[int, SnapshotId | None] = {}
        """For each rank of this node, from where on its first snapshot is to be replicated."""
        self.last_replicated: SnapshotId | None = None
        """The newest snapshot that has a replica of every rank."""
        self.begun: dict[int, SnapshotId] = {}
        """For each rank of this node, the last snapshot that it began."""
        self.slowest: dict[int, SnapshotId | None] = {}
        """For each rank of this node, the last that it knows all ranks of all nodes to have reached."""
        self.superseded: set[SnapshotId] = set()
        self.last_saved = -1
        self.saved_elsewhere = -1
        """The step of this generation that a trainer has saved in its own format."""
        self.by_key: dict[Hashable, Chunk] = {}
        self.writers: set[Callable[[], bool]] = set()
        """For each process that takes snapshots, whether it still runs."""
        self.newest: SnapshotId | None = None
        self.on_join: Callable[[int, Generation], None] = lambda rank, generation: None
        self.on_taken: Callable[[int, SnapshotId, Held], None] = lambda rank, snapshot_id, snapshot: None
        self.seal: Callable[[Held], None] = lambda snapshot: None
        self.pin = storage.pin()

    def inventory(self) -> Inventory:
        held: dict[SnapshotId, dict[int, int]] = {}
        for (rank, snapshot_id), snapshot in self.snapshots.items():
            if snapshot.is_whole:
                held.setdefault(snapshot_id, {})[rank] = snapshot.ranks
        is_deleted = bool(held) and self.pin.is_deleted()
        return Inventory(self.node, self.generation, held, self.superseded, is_deleted)

    def ids_of(self, rank: int) -> list[SnapshotId]:
        return sorted(snapshot_id for owner, snapshot_id in self.snapshots if owner == rank)

    def sweep(self, writer: int, most_ahead: int) -> None:
        """Makes room for `writer`'s next snapshot. What the slowest rank has, or has yet to reach, stays."""
        ids: dict[int, list[SnapshotId]] = defaultdict(list)
        for rank, snapshot_id in sorted(self.snapshots):
            ids[rank].append(snapshot_id)
        own = {rank: set(ids[rank]) for rank in self.next_to_replicate}
        common = max(set.intersection(*own.values()), default=None) if own else None

        def can_become_whole(each: SnapshotId) -> bool:
            return all(each in held or self.begun.get(rank, each) <= each for rank, held in own.items())

        for rank, held in ids.items():
            kept = {self.last_replicated}
            if rank in self.next_to_replicate:
                least = self.next_to_replicate[rank]
                kept |= {common, next((each for each in held if least and each >= least), None)}
                ahead = list(filter(can_become_whole, held))
                limits = list(filter(None, (common, self.slowest.get(rank))))
                behind = sum(snapshot_id <= min(limits) for snapshot_id in ahead) if limits else 0
                kept.update(ahead[max(behind - 1, 0) : behind + most_ahead])
                if rank != writer or common is None:
                    kept.update(held[-1:])
            elif rank != writer and self.generation and held[-1].generation == self.generation.number:
                kept.add(held[-1])  # a replica
            for snapshot_id in set(held) - kept:
                self.drop(self.snapshots.pop((rank, snapshot_id)).chunks.values())
        self.superseded &= {snapshot_id for _, snapshot_id in self.snapshots}

    def drop(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.users -= 1
            if not (chunk.users and chunk.is_written):  # its writer may be gone
                self.drop_keys(chunk)
            if not chunk.users:
                self.pool.give_back(chunk.offset, chunk.size_bytes, chunk.home)

    def drop_keys(self, chunk: Chunk) -> None:
        while chunk.keys:
            del self.by_key[chunk.keys.pop()]

    def add_key(self, key: Hashable, chunk: Chunk) -> None:
        if key not in self.by_key:
            self.by_key[key] = chunk
            chunk.keys.append(key)
