"""The public `Checkpointer`."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, MutableMapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import CheckpointError, as_integer
from .._listener import listener
from . import progress, store

if TYPE_CHECKING:
    from .ranks import Ranks
    from .transfer import Snapshot

_log = logging.getLogger("hf_runtime")
_saving: "set[Checkpointer]" = set()
os.register_at_fork(after_in_child=_saving.clear)


def wait_for_saves() -> None:
    for checkpointer in list(_saving):
        checkpointer.wait()


class Checkpointer:
    """Saves and restores a job's state in `directory`, keeping the last `keep` steps (None: all).

    All ranks make the same calls. `state` is a dict of models, optimisers, objects with `state_dict`
    and `load_state_dict`, generators, tensors and picklable values. Random state is always included.
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int | None = 3) -> None:
        if not os.fspath(directory) or "://" in os.fspath(directory):
            raise ValueError(f"`directory` must be a path on a mounted file system, not {directory!r}.")
        if keep is not None and as_integer(keep, "`keep`") < 1:
            raise ValueError(f"`keep` must be at least 1, or None to keep every checkpoint, not {keep}.")
        self.directory = Path(directory).expanduser().absolute()
        self._keep = keep
        self._damaged: set[Path] = set()
        self._background: Future[None] | None = None
        self._ranks: Ranks | None = None

    def save(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        """Returns when the checkpoint is on disk; with `background`, when `state` has been copied."""
        step = as_integer(step, "`step`")
        if step < 0:
            raise ValueError(f"`step` must not be negative, but is {step}.")
        _check_state(state, Mapping)
        began_at = time.time()
        self.wait()
        ranks = self._join()
        from . import transfer

        try:
            taken = transfer.snapshot(ranks, step, state, copy=background)
        except CheckpointError as error:
            raise self._not_saved(step, error) from error
        resumed_at = time.time() if background else None

        def write() -> None:
            path = self._write(ranks, step, taken, began_at)
            progress.saved(step, path, began_at, first_rank=ranks.rank == 0, resumed_at=resumed_at)

        if background:
            self._background = _in_thread(write)
            _saving.add(self)
        else:
            write()

    def wait(self) -> None:
        """Waits for a background save, and raises its error. `save`, `restore` and `go_suspend` do too."""
        pending, self._background = self._background, None
        _saving.discard(self)
        if pending is not None:
            pending.result()

    def restore(self, state: MutableMapping[str, Any]) -> int | None:
        """Loads the newest whole checkpoint into `state` and returns its step; None if there is none."""
        _check_state(state, MutableMapping)
        self.wait()
        ranks = self._join()
        try:
            step = self._restore_newest(ranks, state)
        except CheckpointError as error:
            raise CheckpointError(
                f"Cannot resume from {self.directory}: {error}".rstrip(".") + "."
            ) from error
        progress.restored(step, first_rank=ranks.rank == 0)
        return step

    def _join(self) -> "Ranks":
        try:
            from .ranks import Ranks
        except ModuleNotFoundError as error:
            raise CheckpointError(f"Checkpointer needs torch 2.6 or later: {error}.") from error
        if self._ranks is None or self._ranks.outdated:
            self._ranks = Ranks()
        return self._ranks

    def _write(self, ranks: "Ranks", step: int, taken: "Snapshot", began_at: float) -> Path:
        from . import transfer

        scratch = None
        try:
            scratch = folder = ranks.first(lambda: store.begin(self.directory))
            sealed = transfer.write(ranks, folder, taken)
            return ranks.first(lambda: self._tidy(store.commit(folder, step, sealed, time.time() - began_at)))
        except CheckpointError as error:
            if scratch is not None and ranks.rank == 0:
                store.discard(scratch)
            raise self._not_saved(step, error) from error

    def _tidy(self, saved: store.Entry) -> Path:
        try:
            store.prune(saved, self._keep, self._damaged)
            newest = next(entry for entry in store.entries(self.directory) if entry.path not in self._damaged)
        except OSError as error:
            _log.warning("Step %d is saved, but older checkpoints were not removed: %s", saved.step, error)
        else:
            if newest.step > saved.step:
                _log.warning(
                    "Step %d is saved, but a restore will prefer the later %s.", saved.step, newest.path
                )
        return saved.path

    def _not_saved(self, step: int, error: CheckpointError) -> CheckpointError:
        return CheckpointError(
            f"Step {step} is not saved in {self.directory}: {error}. Earlier steps are intact."
        )

    def _restore_newest(self, ranks: "Ranks", state: MutableMapping[str, Any]) -> int | None:
        from . import transfer

        problems = []
        for entry in ranks.first(lambda: store.entries(self.directory)):
            manifest = transfer.inspect(ranks, entry)
            if isinstance(manifest, str):
                problems.append(f"{entry.path.name}: {manifest}")
                self._damaged.add(entry.path)
                if ranks.rank == 0:
                    _log.warning("Skipping the damaged checkpoint %s: %s", entry.path, manifest)
                continue
            try:
                transfer.read(ranks, entry, manifest.ranks, state)
            except CheckpointError as error:
                raise CheckpointError(f"{entry.path.name} is whole, but {error}") from error
            listener().last_save_s = manifest.save_s
            return entry.step
        if problems:
            raise CheckpointError(
                f"no checkpoint opens ({'; '.join(problems)}). To start afresh, move them away"
            )
        return None


def _check_state(state: object, kind: type) -> None:
    if not isinstance(state, kind):
        raise TypeError(f'`state` must be a dict such as {{"model": model}}, not a {type(state).__name__}.')


def _in_thread(work: Callable[[], None]) -> "Future[None]":
    outcome: Future[None] = Future()

    def run() -> None:
        try:
            work()
            outcome.set_result(None)
        except Exception as error:  # noqa: BLE001 - `wait` raises it
            _log.error("A background save failed. %s", error)
            outcome.set_exception(error)

    threading.Thread(target=run, name="hf-runtime-save").start()  # no daemon, so a normal exit finishes it
    return outcome
