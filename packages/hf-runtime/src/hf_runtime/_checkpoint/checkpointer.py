"""The public `Checkpointer`."""

import contextlib
import functools
import os
import sys
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from hf_runtime import _progress as progress
from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.background import wait_for_saves
from hf_runtime._checkpoint.storage import open_storage
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.objects import DeniedError
from hf_runtime._checkpoint.storage.retention import Retention
from hf_runtime._errors import CheckpointError, as_integer

if TYPE_CHECKING:
    from hf_runtime._checkpoint.tiered import TieredStore


class Checkpointer:
    """Saves and restores a job's state in `directory`, which is a folder or a URL such as `s3://bucket/run`.

    It keeps the last `keep` steps (None: all), and every multiple of `keep_every`. All ranks make the same
    calls. `state` is a dict of models, optimisers, objects with `state_dict` and `load_state_dict`,
    generators, tensors and picklable values. Random state is always included.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, keep: int | None = 3, keep_every: int | None = None
    ) -> None:
        self._storage = open_storage(directory)
        if keep is not None and as_integer(keep, "`keep`") < 1:
            raise ValueError(f"`keep` must be at least 1, or None to keep every checkpoint, not {keep}.")
        if keep_every is not None and as_integer(keep_every, "`keep_every`") < 1:
            raise ValueError(f"`keep_every` must be a number of steps from 1 up, or None, not {keep_every}.")
        self.directory, self._retention = (
            self._storage.folder or str(self._storage),
            Retention(keep, keep_every),
        )
        try:
            self._why_read_only = _check(self._storage)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot keep checkpoints in {self._storage}: {error}.") from None

    @functools.cached_property
    def _store(self) -> "TieredStore":
        try:
            from hf_runtime._checkpoint.tiered import TieredStore
        except ModuleNotFoundError as error:
            raise CheckpointError(f"Checkpointer needs torch 2.6 or later: {error}.") from error
        return TieredStore(self._storage, self._retention, why_read_only=self._why_read_only)

    def save(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Returns when the checkpoint is on disk; with `background`, when `state` has been copied."""
        step = _as_step(step)
        _check_state(state, Mapping)
        self._store.catch_up()
        with progress.phase("saving"):
            self._store.save(step, state, background=background)

    def snapshot(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Copies `state` to this node's memory, where it outlives the rank, and waits for no other rank.

        Another node gets a replica in the background. If the job fails or suspends, the last one is saved.
        With `background`, a device copies beside the next step, and only the optimisers' next step waits.
        """
        step = _as_step(step)
        _check_state(state, Mapping)
        self._store.snapshot(step, state, background=background)

    def wait(self) -> None:
        """Waits for a background save or snapshot, and raises its error. `save` and `restore` do too."""
        if f"{__package__}.tiered" in sys.modules:  # or nothing has begun, and torch need not be imported
            self._store.writer.settle()
        wait_for_saves(self._storage.location)

    def restore(
        self, state: MutableMapping[str, Any], *, step: int | None = None, partial: bool = False
    ) -> int | None:
        """Loads `step`, or the newest sound snapshot or checkpoint, into `state`. Returns its step, or None.

        `partial` loads only the keys that `state` has, and leaves the global random state alone.
        """
        _check_state(state, MutableMapping)
        step = None if step is None else _as_step(step)
        step, line = self._store.restore(state, step, partial=partial, said=set())
        reporting.restored(step, first_rank=self._store.join().rank == 0, is_resume=not partial, line=line)
        return step


def _check(storage: Storage) -> str:
    """Why it cannot be written to, if there are checkpoints that the script may only want to read."""
    try:
        storage.check(will_write=True)
    except DeniedError as error:
        with contextlib.suppress(DeniedError):
            if storage.entries():
                return str(error)
        raise
    return ""


def _as_step(step: Any) -> int:
    if (number := as_integer(step, "`step`")) < 0:
        raise ValueError(f"`step` must not be negative, but is {step}.")
    return number


def _check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(f'`state` must be a dict such as {{"model": model}}, not a {type(state).__name__}.')
