"""A snapshot that stays as it is while a background save reads it."""

import contextlib

from hf_runtime._checkpoint.memory.protocol import Record
from hf_runtime._checkpoint.memory.rank.client import Client, KeeperGoneError
from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed

PURPOSE = "save"


class PinnedSnapshot:
    def __init__(self, keeper: Client, record: Record) -> None:
        self._keeper, self._record = keeper, record
        self.capture = Snapshot(keeper.arena, record).capture

    def seal(self) -> None:
        """Call before reading it, and `check` after."""
        record = self._record
        try:
            self._record = self._keeper.sealed(PURPOSE, record.rank, record.snapshot_id)
        except KeeperGoneError:  # just now, and the memory is still ours
            self._record = record._replace(digests=self._keeper.arena.digests(record))

    def check(self) -> None:
        refuse_changed(self._keeper.arena, [self._record])

    def unpin(self) -> None:
        with contextlib.suppress(KeeperGoneError):
            self._keeper.call("release", PURPOSE)
