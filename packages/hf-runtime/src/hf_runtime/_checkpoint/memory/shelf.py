"""The keeper's books for one checkpoint folder: which chunks make up whose snapshot, and which may go."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_runtime._checkpoint.memory.pool import Pool
from hf_runtime._checkpoint.memory.records import Action, Inventory, Mark, Record, Run, Sharing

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


class Shelf:
    def __init__(self, directory: Path, node: str) -> None:
        self.directory, self.node = directory, node
        self.pool = Pool()
        self.run: Run | None = None
        self.retention: tuple[int | None, int | None] = (None, None)
        self.snapshots: dict[tuple[int, Mark], Held] = {}
        self.floors: dict[int, Mark | None] = {}
        """For each rank of this node, from where on its first snapshot is to be replicated."""
        self.anchor: Mark | None = None
        """The newest snapshot that has a replica of every rank."""
        self.begun: dict[int, Mark] = {}
        """For each rank of this node, the last snapshot that it began."""
        self.slowest: dict[int, Mark | None] = {}
        """For each rank of this node, the last that it knows all ranks of all nodes to have reached."""
        self.superseded: set[Mark] = set()
        self.last_saved = -1
        self.saved_elsewhere = -1
        """The step of this run that a trainer has saved in its own format."""
        self.by_key: dict[Hashable, Chunk] = {}
        self.sessions: set[Session] = set()
        self.newest: Mark | None = None
        self.on_join: Callable[[int, Run], None] = lambda rank, run: None
        self.on_taken: Callable[[int, Mark, Held], None] = lambda rank, mark, snapshot: None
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
        held: dict[Mark, dict[int, int]] = {}
        for (rank, mark), snapshot in self.snapshots.items():
            if snapshot.is_whole:
                held.setdefault(mark, {})[rank] = snapshot.ranks
        is_deleted = bool(held) and self._is_folder_deleted()
        return Inventory(self.node, self.run, held, self.superseded, is_deleted)

    def record(self, rank: int, mark: Mark) -> Record:
        return _as_record(rank, mark, self.snapshots[rank, mark])

    def marks_of(self, rank: int) -> list[Mark]:
        return sorted(mark for owner, mark in self.snapshots if owner == rank)

    def sweep(self, writer: int, most_ahead: int) -> None:
        """Makes room for `writer`'s next snapshot. What the slowest rank has, or has yet to reach, stays."""
        marks: dict[int, list[Mark]] = defaultdict(list)
        for rank, mark in sorted(self.snapshots):
            marks[rank].append(mark)
        own = {rank: set(marks[rank]) for rank in self.floors}
        common = max(set.intersection(*own.values()), default=None) if own else None

        def can_become_whole(mark: Mark) -> bool:
            return all(mark in held or self.begun.get(rank, mark) <= mark for rank, held in own.items())

        for rank, held in marks.items():
            kept = {self.anchor}
            if rank in self.floors:
                floor = self.floors[rank]
                kept |= {common, next((mark for mark in held if floor and mark >= floor), None)}
                ahead = [mark for mark in held if can_become_whole(mark)]
                limits = list(filter(None, (common, self.slowest.get(rank))))
                behind = sum(mark <= min(limits) for mark in ahead) if limits else 0
                kept.update(ahead[max(behind - 1, 0) : behind + most_ahead])
                if rank != writer or common is None:
                    kept.update(held[-1:])
            elif rank != writer and self.run and held[-1].run == self.run.number:
                kept.add(held[-1])  # a replica
            for mark in set(held) - kept:
                self.drop(self.snapshots.pop((rank, mark)).chunks.values())
        self.superseded &= {mark for _, mark in self.snapshots}

    def drop(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            chunk.users -= 1
            if not (chunk.users and chunk.is_written):  # its writer may be gone
                self.unindex(chunk)
            if not chunk.users:
                self.pool.give_back(chunk.offset, chunk.size_bytes, chunk.home)

    def unindex(self, chunk: Chunk) -> None:
        while chunk.keys:
            del self.by_key[chunk.keys.pop()]

    def index(self, key: Hashable, chunk: Chunk) -> None:
        if key not in self.by_key:
            self.by_key[key] = chunk
            chunk.keys.append(key)


def _as_record(rank: int, mark: Mark, snapshot: Held) -> Record:
    chunks = [chunk for _, chunk in sorted(snapshot.chunks.items())]
    digests = [each for each in (*(chunk.digest for chunk in chunks), snapshot.layout_digest) if each]
    extents = [(chunk.offset, chunk.size_bytes) for chunk in chunks]
    return Record(
        rank, mark, snapshot.ranks, snapshot.layout, extents, digests * (len(digests) > len(chunks))
    )


class Session:
    """One rank's calls. Its drafts and holds end with it."""

    def __init__(self, shelf: Shelf, is_connected: Callable[[], bool] = lambda: True) -> None:
        self._shelf, self._rank = shelf, -1
        self._is_connected, self._is_writer = is_connected, False
        self._drafts: dict[tuple[int, Mark], Held] = {}
        self._holds: dict[str, dict[tuple[int, Mark], Held]] = {}
        self.released: list[int] = []
        shelf.sessions.add(self)

    def _has_other_writers(self) -> bool:
        return any(each._is_writer and each._is_connected() for each in self._shelf.sessions - {self})

    def join(self, rank: int, run: Run, is_replicated: bool, is_writer: bool = False) -> bool:
        """False for a process on its own, whose run would void the snapshots that others are taking."""
        if run.ranks == 1 and not self._is_writer and self._has_other_writers():
            return False
        self._is_writer |= is_writer
        shelf = self._shelf
        if shelf.run is None or shelf.run.number != run.number:
            shelf.run, shelf.floors, shelf.anchor = run, {}, run.base if is_replicated else None
            shelf.begun, shelf.slowest, shelf.saved_elsewhere = {}, {}, -1
            for key in [key for key in shelf.snapshots if not run.owns(key[1])]:
                shelf.drop(shelf.snapshots.pop(key).chunks.values())
        self._rank = rank
        shelf.floors.setdefault(rank, Mark(run.number, 0, 0) if is_replicated else None)
        shelf.pin_folder()
        shelf.on_join(rank, run)
        return True

    def retain(self, retention: tuple[int | None, int | None]) -> None:
        self._shelf.retention = retention

    def lags(self, rank: int, slowest: Mark | None) -> None:
        self._shelf.slowest[rank] = slowest

    def protect(self, anchor: Mark | None, floor: Mark) -> None:
        shelf = self._shelf
        shelf.floors[self._rank] = floor
        shelf.anchor = max(filter(None, (anchor, shelf.anchor)), default=None)

    def begin(self, rank: int, mark: Mark, sizes: set[int], is_tight: bool = False) -> tuple[int, list[int]]:
        """Returns how many earlier snapshots of `rank` stay, and the extents whose pages have been freed."""
        shelf = self._shelf
        if rank == self._rank:
            shelf.begun[rank] = mark
            if mark.step < shelf.last_saved:
                shelf.last_saved = -1
        shelf.sweep(rank, 1 if is_tight else _MOST_AHEAD)
        if rank == self._rank:
            if shelf.newest is None or mark > shelf.newest:
                shelf.newest = mark
                shelf.pool.next_round()
            shelf.pool.trim(rank, sizes)
        self._drafts[rank, mark] = Held()
        held = {each for holds in self._holds.values() for owner, each in holds if owner == rank}
        released, self.released = self.released, []
        return len(held | set(shelf.marks_of(rank))), released

    def begin_fetch(self, rank: int, mark: Mark) -> None:
        """Like `begin`, in a restore, where nothing may be swept."""
        self._drafts[rank, mark] = Held()

    def claim(
        self,
        rank: int,
        mark: Mark,
        written: list[int],
        wanted: list[tuple[int, Hashable, int]],
        sharing: Sharing,
    ) -> list[tuple[Action, int]]:
        """For each wanted chunk (its number, a key or None, and its size), what to do and at which offset."""
        shelf, draft, answers = self._shelf, self._drafts[rank, mark], []
        for number in written:
            draft.chunks[number].is_written = True
        for number, key, size_bytes in wanted:
            if number in draft.chunks:  # the comparison failed
                shelf.drop([draft.chunks.pop(number)])
            chunk = shelf.by_key.get((mark, key, size_bytes))
            if chunk and sharing is Sharing.PROVEN:
                action = Action.NOTHING
            elif chunk and chunk.is_written:
                action = Action.COMPARE
            elif chunk and sharing is Sharing.IF_READY:
                answers.append((Action.LATER, 0))
                continue
            else:
                offset, home = shelf.pool.take(size_bytes, rank)
                action, chunk = Action.WRITE, Chunk(offset, size_bytes, home)
                if key is not None:
                    shelf.index((mark, key, size_bytes), chunk)
            chunk.users += 1
            draft.chunks[number] = chunk
            answers.append((action, chunk.offset))
        return answers

    def commit(
        self,
        rank: int,
        mark: Mark,
        written: list[int],
        ranks: int,
        layout: bytes,
        digests: Sequence[bytes] = (),
    ) -> None:
        """A snapshot from another node brings its `digests`."""
        self.claim(rank, mark, written, [], Sharing.PROVEN)
        shelf, draft = self._shelf, self._drafts.pop((rank, mark))
        draft.ranks, draft.layout = ranks, layout
        if earlier := shelf.snapshots.get((rank, mark)):
            shelf.drop(earlier.chunks.values())
        shelf.snapshots[rank, mark] = draft
        if digests:
            draft.layout_digest = digests[-1]
            for number in written:
                draft.chunks[number].digest = digests[number]
        else:
            shelf.on_taken(rank, mark, draft)

    def discard(self, rank: int, mark: Mark) -> None:
        """It has changed, so no other is to count on its chunks either."""
        if snapshot := self._shelf.snapshots.pop((rank, mark), None):
            for chunk in snapshot.chunks.values():
                self._shelf.unindex(chunk)
            self._shelf.drop(snapshot.chunks.values())

    def abandon(self, rank: int, mark: Mark) -> None:
        if draft := self._drafts.pop((rank, mark), None):
            self._shelf.drop(draft.chunks.values())

    def hold(self, purpose: str, rank: int, floor: Mark) -> Record | None:
        """The first snapshot of `rank` from `floor` on. Its chunks stay as they are until `release`."""
        shelf = self._shelf
        mark = next((mark for mark in shelf.marks_of(rank) if mark >= floor), None)
        if mark is None or not shelf.snapshots[rank, mark].is_whole:
            return None
        self._hold(purpose, rank, mark)
        return shelf.record(rank, mark)

    def _hold(self, purpose: str, rank: int, mark: Mark) -> None:
        holds = self._holds.setdefault(purpose, {})
        if (rank, mark) not in holds:
            holds[rank, mark] = snapshot = self._shelf.snapshots[rank, mark]
            for chunk in snapshot.chunks.values():
                chunk.users += 1

    def hold_all(self, purpose: str) -> Inventory:
        inventory = self._shelf.inventory()
        for mark, ranks in inventory.held.items():
            for rank in ranks:
                self._hold(purpose, rank, mark)
        return inventory._replace(is_writer=self._is_writer, has_other_writers=self._has_other_writers())

    def held(self, purpose: str, rank: int, mark: Mark) -> Record:
        return _as_record(rank, mark, self._holds[purpose][rank, mark])

    def release(self, purpose: str) -> None:
        for snapshot in self._holds.pop(purpose, {}).values():
            self._shelf.drop(snapshot.chunks.values())

    def name_chunks(self, purpose: str, rank: int, mark: Mark) -> None:
        """Lets replicas with the same bytes use a held snapshot's chunks."""
        for chunk in self._holds[purpose][rank, mark].chunks.values():
            self._shelf.index((mark, chunk.digest, chunk.size_bytes), chunk)

    def saved(self, step: int) -> None:
        shelf = self._shelf
        shelf.superseded |= {mark for _, mark in shelf.snapshots if mark.step == step}
        shelf.last_saved = step
        shelf.pin_folder()

    def saved_elsewhere(self, step: int) -> None:
        self._shelf.saved_elsewhere = step

    def close(self) -> None:
        for key in list(self._drafts):
            self.abandon(*key)
        for purpose in list(self._holds):
            self.release(purpose)
        self._shelf.sessions.discard(self)
        if self._rank >= 0:
            self._shelf.pin_folder()  # it went on after any deletion so far
