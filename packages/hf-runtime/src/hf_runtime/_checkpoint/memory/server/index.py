"""The keeper's books for one checkpoint folder: which chunks make up whose snapshot, and which may go."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_runtime._checkpoint.memory.protocol import Action, Generation, Inventory, Record, Sharing, SnapshotId
from hf_runtime._checkpoint.memory.server.pool import Pool

_MOST_AHEAD = 8
"""How many snapshots a rank keeps that a slower one has yet to reach."""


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


class SnapshotIndex:
    def __init__(self, directory: Path, node: str) -> None:
        self.directory, self.node = directory, node
        self.pool = Pool()
        self.generation: Generation | None = None
        self.retention: tuple[int | None, int | None] = (None, None)
        self.snapshots: dict[tuple[int, SnapshotId], Held] = {}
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
        """The step of this run that a trainer has saved in its own format."""
        self.by_key: dict[Hashable, Chunk] = {}
        self.sessions: set[Session] = set()
        self.newest: SnapshotId | None = None
        self.on_join: Callable[[int, Generation], None] = lambda rank, generation: None
        self.on_taken: Callable[[int, SnapshotId, Held], None] = lambda rank, snapshot_id, snapshot: None
        self._folder: int | None = None
        self.pool.on_release = self._tell_of_release

    def _tell_of_release(self, offset: int) -> None:
        for session in self.sessions:
            session.released.append(offset)

    def pin_folder(self) -> None:
        """An open folder keeps its inode number, so a new one of the same name is told from it."""
        if self._folder is not None:
            os.close(self._folder)
        self._folder = None
        with contextlib.suppress(OSError):
            self._folder = os.open(self.directory, os.O_PATH)

    def _is_folder_deleted(self) -> bool:
        try:
            return self._folder is not None and not os.path.samestat(
                os.fstat(self._folder), self.directory.stat()
            )
        except FileNotFoundError:
            return True
        except OSError:  # a file system that fails has deleted nothing
            return False

    def inventory(self) -> Inventory:
        held: dict[SnapshotId, dict[int, int]] = {}
        for (rank, snapshot_id), snapshot in self.snapshots.items():
            if snapshot.is_whole:
                held.setdefault(snapshot_id, {})[rank] = snapshot.ranks
        is_deleted = bool(held) and self._is_folder_deleted()
        return Inventory(self.node, self.generation, held, self.superseded, is_deleted)

    def record(self, rank: int, snapshot_id: SnapshotId) -> Record:
        return _as_record(rank, snapshot_id, self.snapshots[rank, snapshot_id])

    def ids_of(self, rank: int) -> list[SnapshotId]:
        return sorted(snapshot_id for owner, snapshot_id in self.snapshots if owner == rank)

    def sweep(self, writer: int, most_ahead: int) -> None:
        """Makes room for `writer`'s next snapshot. What the slowest rank has, or has yet to reach, stays."""
        ids: dict[int, list[SnapshotId]] = defaultdict(list)
        for rank, snapshot_id in sorted(self.snapshots):
            ids[rank].append(snapshot_id)
        own = {rank: set(ids[rank]) for rank in self.next_to_replicate}
        common = max(set.intersection(*own.values()), default=None) if own else None

        def can_become_whole(snapshot_id: SnapshotId) -> bool:
            return all(
                snapshot_id in held or self.begun.get(rank, snapshot_id) <= snapshot_id
                for rank, held in own.items()
            )

        for rank, held in ids.items():
            kept = {self.last_replicated}
            if rank in self.next_to_replicate:
                next_to_replicate = self.next_to_replicate[rank]
                kept |= {
                    common,
                    next(
                        (
                            snapshot_id
                            for snapshot_id in held
                            if next_to_replicate and snapshot_id >= next_to_replicate
                        ),
                        None,
                    ),
                }
                ahead = [snapshot_id for snapshot_id in held if can_become_whole(snapshot_id)]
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


def _as_record(rank: int, snapshot_id: SnapshotId, snapshot: Held) -> Record:
    chunks = [chunk for _, chunk in sorted(snapshot.chunks.items())]
    digests = [each for each in (*(chunk.digest for chunk in chunks), snapshot.layout_digest) if each]
    extents = [(chunk.offset, chunk.size_bytes) for chunk in chunks]
    return Record(
        rank, snapshot_id, snapshot.ranks, snapshot.layout, extents, digests * (len(digests) > len(chunks))
    )


class Session:
    """One rank's calls. Its drafts and holds end with it."""

    def __init__(self, index: SnapshotIndex, is_connected: Callable[[], bool] = lambda: True) -> None:
        self._index, self._rank = index, -1
        self._is_connected, self._is_writer = is_connected, False
        self._drafts: dict[tuple[int, SnapshotId], Held] = {}
        self._holds: dict[str, dict[tuple[int, SnapshotId], Held]] = {}
        self.released: list[int] = []
        index.sessions.add(self)

    def _has_other_writers(self) -> bool:
        return any(each._is_writer and each._is_connected() for each in self._index.sessions - {self})

    def join(self, rank: int, generation: Generation, is_replicated: bool, is_writer: bool = False) -> bool:
        """False for a process on its own, whose run would void the snapshots that others are taking."""
        if generation.ranks == 1 and not self._is_writer and self._has_other_writers():
            return False
        self._is_writer |= is_writer
        index = self._index
        if index.generation is None or index.generation.number != generation.number:
            index.generation, index.next_to_replicate, index.last_replicated = (
                generation,
                {},
                generation.base if is_replicated else None,
            )
            index.begun, index.slowest, index.saved_elsewhere = {}, {}, -1
            for key in [key for key in index.snapshots if not generation.owns(key[1])]:
                index.drop(index.snapshots.pop(key).chunks.values())
        self._rank = rank
        index.next_to_replicate.setdefault(
            rank, SnapshotId(generation.number, 0, 0) if is_replicated else None
        )
        index.pin_folder()
        index.on_join(rank, generation)
        return True

    def retain(self, retention: tuple[int | None, int | None]) -> None:
        self._index.retention = retention

    def lags(self, rank: int, slowest: SnapshotId | None) -> None:
        self._index.slowest[rank] = slowest

    def protect(self, last_replicated: SnapshotId | None, next_to_replicate: SnapshotId) -> None:
        index = self._index
        index.next_to_replicate[self._rank] = next_to_replicate
        index.last_replicated = max(filter(None, (last_replicated, index.last_replicated)), default=None)

    def begin(
        self, rank: int, snapshot_id: SnapshotId, sizes: set[int], is_tight: bool = False
    ) -> tuple[int, list[int]]:
        """Returns how many earlier snapshots of `rank` stay, and the extents whose pages have been freed."""
        index = self._index
        if rank == self._rank:
            index.begun[rank] = snapshot_id
            if snapshot_id.step < index.last_saved:
                index.last_saved = -1
        index.sweep(rank, 1 if is_tight else _MOST_AHEAD)
        if rank == self._rank:
            if index.newest is None or snapshot_id > index.newest:
                index.newest = snapshot_id
                index.pool.next_round()
            index.pool.trim(rank, sizes)
        self._drafts[rank, snapshot_id] = Held()
        held = {each for holds in self._holds.values() for owner, each in holds if owner == rank}
        released, self.released = self.released, []
        return len(held | set(index.ids_of(rank))), released

    def begin_fetch(self, rank: int, snapshot_id: SnapshotId) -> None:
        """Like `begin`, in a restore, where nothing may be swept."""
        self._drafts[rank, snapshot_id] = Held()

    def claim(
        self,
        rank: int,
        snapshot_id: SnapshotId,
        written: list[int],
        wanted: list[tuple[int, Hashable, int]],
        sharing: Sharing,
    ) -> list[tuple[Action, int]]:
        """For each wanted chunk (its number, a key or None, and its size), what to do and at which offset."""
        index, draft, answers = self._index, self._drafts[rank, snapshot_id], []
        for number in written:
            draft.chunks[number].is_written = True
        for number, key, size_bytes in wanted:
            if number in draft.chunks:  # the comparison failed
                index.drop([draft.chunks.pop(number)])
            chunk = index.by_key.get((snapshot_id, key, size_bytes))
            if chunk and sharing is Sharing.PROVEN:
                action = Action.NOTHING
            elif chunk and chunk.is_written:
                action = Action.COMPARE
            elif chunk and sharing is Sharing.IF_READY:
                answers.append((Action.LATER, 0))
                continue
            else:
                offset, home = index.pool.take(size_bytes, rank)
                action, chunk = Action.WRITE, Chunk(offset, size_bytes, home)
                if key is not None:
                    index.add_key((snapshot_id, key, size_bytes), chunk)
            chunk.users += 1
            draft.chunks[number] = chunk
            answers.append((action, chunk.offset))
        return answers

    def commit(
        self,
        rank: int,
        snapshot_id: SnapshotId,
        written: list[int],
        ranks: int,
        layout: bytes,
        digests: Sequence[bytes] = (),
    ) -> None:
        """A snapshot from another node brings its `digests`."""
        self.claim(rank, snapshot_id, written, [], Sharing.PROVEN)
        index, draft = self._index, self._drafts.pop((rank, snapshot_id))
        draft.ranks, draft.layout = ranks, layout
        if earlier := index.snapshots.get((rank, snapshot_id)):
            index.drop(earlier.chunks.values())
        index.snapshots[rank, snapshot_id] = draft
        if digests:
            draft.layout_digest = digests[-1]
            for number in written:
                draft.chunks[number].digest = digests[number]
        else:
            index.on_taken(rank, snapshot_id, draft)

    def discard(self, rank: int, snapshot_id: SnapshotId) -> None:
        """It has changed, so no other is to count on its chunks either."""
        if snapshot := self._index.snapshots.pop((rank, snapshot_id), None):
            for chunk in snapshot.chunks.values():
                self._index.drop_keys(chunk)
            self._index.drop(snapshot.chunks.values())

    def abandon(self, rank: int, snapshot_id: SnapshotId) -> None:
        if draft := self._drafts.pop((rank, snapshot_id), None):
            self._index.drop(draft.chunks.values())

    def hold(self, purpose: str, rank: int, next_to_replicate: SnapshotId) -> Record | None:
        """The first snapshot of `rank` from `next_to_replicate` on. Its chunks stay as they are until `release`."""
        index = self._index
        snapshot_id = next(
            (snapshot_id for snapshot_id in index.ids_of(rank) if snapshot_id >= next_to_replicate), None
        )
        if snapshot_id is None or not index.snapshots[rank, snapshot_id].is_whole:
            return None
        self._hold(purpose, rank, snapshot_id)
        return index.record(rank, snapshot_id)

    def _hold(self, purpose: str, rank: int, snapshot_id: SnapshotId) -> None:
        holds = self._holds.setdefault(purpose, {})
        if (rank, snapshot_id) not in holds:
            holds[rank, snapshot_id] = snapshot = self._index.snapshots[rank, snapshot_id]
            for chunk in snapshot.chunks.values():
                chunk.users += 1

    def hold_all(self, purpose: str) -> Inventory:
        inventory = self._index.inventory()
        for snapshot_id, ranks in inventory.held.items():
            for rank in ranks:
                self._hold(purpose, rank, snapshot_id)
        return inventory._replace(is_writer=self._is_writer, has_other_writers=self._has_other_writers())

    def held(self, purpose: str, rank: int, snapshot_id: SnapshotId) -> Record:
        return _as_record(rank, snapshot_id, self._holds[purpose][rank, snapshot_id])

    def release(self, purpose: str) -> None:
        for snapshot in self._holds.pop(purpose, {}).values():
            self._index.drop(snapshot.chunks.values())

    def name_chunks(self, purpose: str, rank: int, snapshot_id: SnapshotId) -> None:
        """Lets replicas with the same bytes use a held snapshot's chunks."""
        for chunk in self._holds[purpose][rank, snapshot_id].chunks.values():
            self._index.add_key((snapshot_id, chunk.digest, chunk.size_bytes), chunk)

    def saved(self, step: int) -> None:
        index = self._index
        index.superseded |= {snapshot_id for _, snapshot_id in index.snapshots if snapshot_id.step == step}
        index.last_saved = step
        index.pin_folder()

    def saved_elsewhere(self, step: int) -> None:
        self._index.saved_elsewhere = step

    def close(self) -> None:
        for key in list(self._drafts):
            self.abandon(*key)
        for purpose in list(self._holds):
            self.release(purpose)
        self._index.sessions.discard(self)
        if self._rank >= 0:
            self._index.pin_folder()  # it went on after any deletion so far
