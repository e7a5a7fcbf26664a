"""Which checkpoints a job has left behind by restoring an earlier step."""

import contextlib
from collections.abc import Iterable

from hf_runtime._checkpoint.storage.base import Entry, Storage


class Rollback:
    """A partial restore may be one, or only a look at old weights. The job's next step tells which."""

    def __init__(self) -> None:
        self._abandoned: list[Entry] = []
        self._in_doubt: list[Entry] = []
        self._highest = -1
        """The highest step, on disk or in memory, at the time of that partial restore."""

    def restored(self, step: int | None, entries: list[Entry], held: Iterable[int], *, partial: bool) -> None:
        """`step` is the one that was asked for, and `held` are those of the snapshots."""
        later = [entry for entry in entries if step is not None and entry.step > step]
        if not partial:
            self._abandoned, self._in_doubt, self._highest = later, [], -1
        elif step is not None:
            self._in_doubt = list({*self._in_doubt, *later})
            self._highest = max([self._highest, *held, *(entry.step for entry in later)])

    def reached(self, step: int) -> bool:
        """Whether a save or snapshot of `step` shows that a partial restore was a rollback."""
        if has_gone_back := step < self._highest:
            self._abandoned += self._in_doubt
        self._in_doubt, self._highest = [], -1
        return has_gone_back

    def mark(self, storage: Storage) -> None:
        with contextlib.suppress(IndexError):  # a background save may be at it too
            while True:
                storage.mark_rolled_back(self._abandoned.pop())
