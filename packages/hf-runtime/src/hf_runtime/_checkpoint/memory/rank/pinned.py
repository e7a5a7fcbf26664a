"""A snapshot that stays as it is while a background save reads it."""

import contextlib
from collections.abc import Callable, Iterator

from hf_runtime._checkpoint.memory.protocol import Purpose, Record
from hf_runtime._checkpoint.memory.rank.client import Client, KeeperGoneError
from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed


class PinnedSnapshot:
    def __init__(self, keeper: Client, record: Record) -> None:
        self._keeper, self._record = keeper, record
        self.capture = Snapshot(keeper.arena, record).capture

    @contextlib.contextmanager
    def checked(self) -> Iterator[Callable[[], None]]:
        """Read it inside the block, and then call what this yields."""
        arena, record = self._keeper.arena, self._record
        try:
            record = self._keeper.sealed(Purpose.SAVE, record.key)
        except KeeperGoneError:  # just now, and the memory is still ours
            record = record._replace(digests=arena.digests(record))
        try:
            yield lambda: refuse_changed(arena, [record])
        finally:
            self.unpin()

    def unpin(self) -> None:
        with contextlib.suppress(KeeperGoneError):
            self._keeper.calls.release(Purpose.SAVE)
