"""Finds and reads the snapshots of all nodes, for one restore. All ranks make the same calls."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping

from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.memory import recovery
from hf_runtime._checkpoint.memory.protocol import Generation, Inventory, Key, Purpose, SnapshotId
from hf_runtime._checkpoint.memory.rank import transfer
from hf_runtime._checkpoint.memory.rank.client import KeeperGoneError
from hf_runtime._checkpoint.memory.rank.writer import SnapshotWriter, job_store
from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed
from hf_runtime._checkpoint.memory.recovery import Listing, WholeSnapshot
from hf_runtime._checkpoint.storage.history import History
from hf_runtime._errors import CheckpointError
from hf_runtime._peers.links import StoreLink

_log = logging.getLogger("hf_runtime")


class SnapshotReader:
    listing: Listing

    def __init__(self, writer: SnapshotWriter) -> None:
        self._writer = writer

    @contextlib.contextmanager
    def list_snapshots(self, ranks: Ranks) -> Iterator[Listing]:
        """They stay as they are inside the block."""
        ranks.gather_apply(lambda: None)  # or a quick rank would look while another takes its snapshot
        try:
            self.listing = ranks.exchange(self._look, self._judge)
            if self.listing.is_onlooker:  # or the writers would need room for one more copy
                self._writer.tell(lambda calls: calls.release(Purpose.RESTORE))
            yield self.listing
        finally:
            self._writer.tell(lambda calls: calls.release(Purpose.RESTORE))

    def _look(self) -> Inventory | None:
        try:
            keeper = self._writer.find_keeper()
            return keeper.calls.hold_all(Purpose.RESTORE) if keeper else None
        except KeeperGoneError:
            self._writer.forget_keeper()
            return None

    def _judge(self, found: list[Inventory | None]) -> list[Listing]:
        seen, where = [each for each in found if each], self._writer.storage.location
        if any(each.is_folder_deleted for each in seen):
            _log.warning("%s was deleted, so the snapshots from before that are void.", where)
        number = max([time.time_ns(), *(each.generation.number + 1 for each in seen if each.generation)])
        latest = recovery.latest_generation(seen)
        history = latest.history if latest else self._writer.history or History.new()
        listing = Listing([], number, len({each and each.node for each in found}) > 1, history)
        if any(each.has_other_writers for each in seen) and not any(each.is_writer for each in seen):
            _log.warning(
                "Another process of this job takes snapshots for %s, so this one reads only the disk.", where
            )
            return [listing._replace(is_onlooker=True)] * len(found)
        reached, lacking = recovery.newest_part(seen)
        return [
            listing._replace(whole=own, reached=reached, lacking=lacking) for own in recovery.share_out(found)
        ]

    def read(self, whole: WholeSnapshot) -> dict[int, Snapshot]:
        """This rank's share, without those that have changed, which are dropped."""
        return {rank: each for rank in whole.reads if (each := self._intact((rank, whole.snapshot_id)))}

    def _intact(self, key: Key) -> Snapshot | None:
        keeper = self._writer.open_keeper(self.listing.next_number)
        if keeper.arena.is_intact(record := keeper.sealed(Purpose.RESTORE, key)):
            return Snapshot(keeper.arena, record)
        keeper.calls.discard(key)
        return None

    def check(self, read: Mapping[int, Snapshot]) -> None:
        for each in read.values():
            refuse_changed(each.arena, [each.record])

    def own(self, ranks: Ranks, whole: WholeSnapshot, read: dict[int, Snapshot]) -> Snapshot:
        """This rank's snapshot: the one in `read`, or else fetched from another node."""
        rank, number = ranks.rank, self.listing.next_number
        keeper = ranks.on_each_rank(lambda: self._writer.open_keeper(number))
        takers = [each for each in whole.reads if each != rank]
        source = None if whole.reader == rank else whole.reader

        def fetch() -> None:
            store = job_store(f"{number}/fetch/{'-'.join(map(str, whole.snapshot_id))}")
            dialled, admitted = transfer.join_both_ways(store, self._writer.secrets(), rank, source, takers)
            direct = [link for link in (*dialled, *admitted) if not isinstance(link, StoreLink)]

            def serve() -> None:
                for link in filter(direct.__contains__, admitted):
                    transfer.send(link, keeper.arena, read[link.rank].record)

            with transfer.meanwhile(serve, direct):
                problems = [
                    transfer.receive(each, keeper, is_replica=False) if each in direct else "no link"
                    for each in dialled
                ]
            for problem in filter(None, problems):
                raise CheckpointError(problem)

        def hold() -> Snapshot:
            keeper.calls.hold_all(Purpose.RESTORE)
            if (snapshot := self._intact((rank, whole.snapshot_id))) is None:
                raise CheckpointError("it counts on a chunk of this node that has changed")
            return snapshot

        ranks.gather_apply(lambda: fetch() if takers or source is not None else None)
        return ranks.on_each_rank(lambda: read.get(rank) or hold())

    def go_on_from(self, ranks: Ranks, base: SnapshotId | None, history: History) -> None:
        """From here on, every snapshot but `base` is void."""
        self._writer.history, listing = history, self.listing
        if not listing.is_onlooker:
            generation = Generation(listing.next_number, ranks.size, base, history, listing.has_other_nodes)
            ranks.gather_apply(lambda: self._writer.begin(generation))
