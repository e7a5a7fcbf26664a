"""The keeper's answers to one rank. `protocol.Keeper` says what each call means."""

from collections.abc import Callable, Hashable

from hf_runtime._checkpoint.memory import protocol
from hf_runtime._checkpoint.memory.protocol import Action, Key, Purpose, Record, Sharing, SnapshotId, Wanted
from hf_runtime._checkpoint.memory.server.index import Chunk, Held, SnapshotIndex
from hf_runtime._checkpoint.storage.retention import Retention

_MOST_AHEAD = 8
"""How many snapshots a rank keeps that a slower one has yet to reach."""


class Session(protocol.Keeper):
    def __init__(self, index: SnapshotIndex, is_connected: Callable[[], bool]) -> None:
        self._index, self._rank, self._is_connected = index, -1, is_connected
        self._drafts: dict[Key, Held] = {}
        self._twins: dict[int, Chunk] = {}
        self._holds: dict[Purpose, dict[Key, Held]] = {}
        self._released = index.pool.released[self] = []

    @property
    def _is_writer(self) -> bool:
        return self._is_connected in self._index.writers

    def _has_other_writers(self) -> bool:
        return any(runs() for runs in self._index.writers - {self._is_connected})

    def join(self, rank: int, generation: protocol.Generation, retention: Retention | None) -> bool:
        if generation.ranks == 1 and not self._is_writer and self._has_other_writers():
            return False
        index, self._rank = self._index, rank
        if retention:
            index.writers.add(self._is_connected)
            index.retention = retention
        if index.generation is None or index.generation.number != generation.number:
            index.generation, index.saved_elsewhere = generation, -1
            index.last_replicated = generation.base if generation.is_replicated else None
            index.next_to_replicate, index.begun, index.slowest = {}, {}, {}
            for key in [key for key in index.snapshots if not generation.owns(key[1])]:
                index.drop(index.snapshots.pop(key).chunks.values())
        first = SnapshotId(generation.number, 0, 0)
        index.next_to_replicate.setdefault(rank, first if generation.is_replicated else None)
        index.pin.renew(is_writing=True)
        index.on_join(rank, generation)
        return True

    def lags(self, rank: int, slowest: SnapshotId | None) -> None:
        self._index.slowest[rank] = slowest

    def protect(self, last_replicated: SnapshotId | None, next_to_replicate: SnapshotId | None) -> None:
        index = self._index
        index.next_to_replicate[self._rank] = next_to_replicate
        last = max(filter(None, (last_replicated, index.last_replicated)), default=None)
        index.last_replicated = last if next_to_replicate else None

    def begin(self, key: Key, sizes: set[int] | None, is_tight: bool = False) -> tuple[int, list[int]]:
        index, (rank, snapshot_id), self._drafts[key] = self._index, key, Held()
        if sizes is None:
            return 0, []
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
        held = {each for holds in self._holds.values() for owner, each in holds if owner == rank}
        return len(held | set(index.ids_of(rank))), self._tell_released()

    def free(self) -> list[int]:
        self._index.pool.trim(None, set())
        return self._tell_released()

    def _tell_released(self) -> list[int]:
        released, self._released[:] = self._released.copy(), []
        return released

    def claim(
        self, key: Key, written: list[int], wanted: Wanted, sharing: Sharing
    ) -> list[tuple[Action, int]]:
        index, draft, answers = self._index, self._drafts[key], []
        for number in written:
            draft.chunks[number].is_written = True
        for number, name, size_bytes in wanted:
            if number in draft.chunks:  # the comparison failed
                index.drop([draft.chunks.pop(number)])
            chunk = index.by_key.get((key[1], name, size_bytes))
            if chunk and sharing is Sharing.PROVEN:
                action = Action.NOTHING
            elif chunk and chunk.is_written:
                action = Action.COMPARE
            elif chunk and sharing is Sharing.IF_READY:
                answers.append((Action.LATER, 0))
                continue
            else:
                offset, home = index.pool.take(size_bytes, key[0])
                action, chunk = Action.WRITE, Chunk(offset, size_bytes, home)
                if name is not None:
                    index.add_key((key[1], name, size_bytes), chunk)
            chunk.users += 1
            draft.chunks[number] = chunk
            answers.append((action, chunk.offset))
        return answers

    def offer(self, key: Key, names: list[tuple[int, Hashable]]) -> list[tuple[int, int]]:
        index, chunks = self._index, self._drafts[key].chunks
        for number, name in names:
            index.add_key(full_name := (key[1], name, chunks[number].size_bytes), chunks[number])
            if (twin := index.by_key[full_name]) is not chunks[number] and twin.is_written:
                self._twins[number] = twin
                twin.users += 1
        return [(number, twin.offset) for number, twin in self._twins.items()]

    def adopt(self, key: Key, equal: list[int]) -> None:
        for number in equal:
            chunks = self._drafts[key].chunks
            chunks[number], self._twins[number] = self._twins[number], chunks[number]
        self._index.drop(self._twins.values())
        self._twins.clear()

    def seal(self, key: Key, numbers: list[int]) -> dict[int, bytes]:
        chunks = self._drafts[key].chunks
        if numbers:
            self._index.seal(Held({number: chunks[number] for number in numbers}))
        return {number: chunk.digest for number, chunk in chunks.items() if chunk.digest}

    def commit(self, key: Key, written: list[int], ranks: int, layout: bytes, digests: list[bytes]) -> None:
        self.claim(key, written, [], Sharing.PROVEN)
        index, draft = self._index, self._drafts.pop(key)
        draft.ranks, draft.layout = ranks, layout
        if earlier := index.snapshots.get(key):
            index.drop(earlier.chunks.values())
        index.snapshots[key] = draft
        if digests:
            draft.layout_digest = digests[-1]
        else:
            index.on_taken(*key, draft)

    def discard(self, key: Key) -> None:
        if snapshot := self._index.snapshots.pop(key, None):
            for chunk in snapshot.chunks.values():
                self._index.drop_keys(chunk)
            self._index.drop(snapshot.chunks.values())

    def abandon(self, key: Key) -> None:
        if draft := self._drafts.pop(key, None):
            if key[0] == self._rank:
                self.adopt(key, [])
            self._index.drop(draft.chunks.values())

    def hold(self, purpose: Purpose, rank: int, least: SnapshotId) -> Record | None:
        key = next(((rank, each) for each in self._index.ids_of(rank) if each >= least), None)
        if key is None or not self._index.snapshots[key].is_whole:
            return None
        self._hold(purpose, key)
        return self._index.snapshots[key].record(key)

    def _hold(self, purpose: Purpose, key: Key) -> None:
        if key not in (holds := self._holds.setdefault(purpose, {})):
            holds[key] = snapshot = self._index.snapshots[key]
            for chunk in snapshot.chunks.values():
                chunk.users += 1

    def hold_all(self, purpose: Purpose) -> protocol.Inventory:
        inventory = self._index.inventory()
        for snapshot_id, ranks in inventory.held.items():
            for rank in ranks:
                self._hold(purpose, (rank, snapshot_id))
        return inventory._replace(is_writer=self._is_writer, has_other_writers=self._has_other_writers())

    def held(self, purpose: Purpose, key: Key) -> Record:
        return self._holds[purpose][key].record(key)

    def release(self, purpose: Purpose) -> None:
        for snapshot in self._holds.pop(purpose, {}).values():
            self._index.drop(snapshot.chunks.values())

    def name_chunks(self, key: Key) -> None:
        for chunk in self._holds[Purpose.REPLICA][key].chunks.values():
            self._index.add_key((key[1], chunk.digest, chunk.size_bytes), chunk)

    def saved(self, step: int, retention: Retention | None) -> None:
        index = self._index
        if retention is None:
            index.saved_elsewhere = step
            return
        index.superseded |= {each for _, each in index.snapshots if each.step == step}
        index.last_saved, index.retention = step, retention
        index.pin.renew(is_writing=True)

    def exiting(self) -> None:
        """Whoever serves the connection then watches the rank's exit."""

    def close(self) -> None:
        for key in list(self._drafts):
            self.abandon(key)
        for purpose in list(self._holds):
            self.release(purpose)
        self._index.writers.discard(self._is_connected)
        del self._index.pool.released[self]
        if self._rank >= 0:
            self._index.pin.renew(is_writing=False)
