"""One job's steps in both tiers. `Checkpointer` and the trainers' snapshots both work through this."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from hf_runtime import _launcher
from hf_runtime import _progress as progress
from hf_runtime._checkpoint import devices, reporting
from hf_runtime._checkpoint.background import start_save, wait_for_saves
from hf_runtime._checkpoint.collective.ranks import DiskFullError, Ranks
from hf_runtime._checkpoint.collective.saving import Save
from hf_runtime._checkpoint.gc_pause import gc_paused
from hf_runtime._checkpoint.memory import file_rendezvous
from hf_runtime._checkpoint.memory.rank.pinned import PinnedSnapshot
from hf_runtime._checkpoint.memory.rank.reader import SnapshotReader
from hf_runtime._checkpoint.memory.rank.writer import Outcome, SnapshotWriter, writer_for
from hf_runtime._checkpoint.state.capture import capture, check, on_host
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.history import History, Point
from hf_runtime._checkpoint.storage.retention import Retention
from hf_runtime._checkpoint.tiers.base import NothingSoundError, Request, restore
from hf_runtime._checkpoint.tiers.disk import DiskTier
from hf_runtime._checkpoint.tiers.memory import MemoryTier
from hf_runtime._errors import CheckpointError
from hf_runtime._peers.tree import World

_log = logging.getLogger("hf_runtime")
_WARNINGS_SHOWN = 8


class TieredStore:
    def __init__(
        self,
        storage: Storage,
        retention: Retention,
        *,
        resumes_in_parts: bool = False,
        why_read_only: str = "",
    ) -> None:
        self._resumes_in_parts, self._why_read_only = resumes_in_parts, why_read_only
        self.storage, self.disk = storage, DiskTier(storage, retention)
        self._buffers: list[Any] = []
        self._warned: set[str] = set()
        self._ranks: Ranks | None = None

    @property
    def writer(self) -> SnapshotWriter:
        return writer_for(self.storage)

    def join(self) -> Ranks:
        if self._ranks is None or self._ranks.outdated:
            self._ranks = Ranks.of_world(self.writer.secrets)
        return self._ranks

    def catch_up(self) -> None:
        """Call outside any phase, since both wait for the script's own work on the device."""
        self.writer.settle()
        devices.catch_up()

    def snapshot(self, step: int, state: Mapping[str, Any], *, background: bool = False) -> None:
        writer, rank = self.writer, World().rank
        writer.settle() if background else self.catch_up()
        try:
            with progress.phase("snapshotting"), gc_paused():
                captured, last = capture(state, rank, with_optimizers=background), writer.newest
                self.disk.reached(step)
                if rank == 0:  # or a restore would prefer those steps to this one
                    self.disk.mark_rolled_back()
                if writer.take(step, captured, self.disk.retention, background=background) is Outcome.WHOLE:
                    progress.snapshotted(step)
                if rank == 0 and (last is None or step < last.step) and writer.history:
                    with (
                        contextlib.suppress(OSError, CheckpointError),
                        self.storage.without_retries(),
                    ):  # a snapshot needs no disk
                        self._warn_once(self.disk.obstacles(Point(writer.history, step)))
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"Step {step} has no snapshot: {error}.") from error
        # No rank hears from another here, and a stage or expert may be the only one with a warning.
        _warn(list(filter(writer.is_first_to_say, _unheard(captured.warnings, self._warned))))

    def save(self, step: int, state: Mapping[str, Any], *, background: bool) -> None:
        began_at = time.time()
        wait_for_saves(self.storage.location)
        ranks, writer = self.join(), self.writer
        captures, pins = {}, list[PinnedSnapshot]()

        def take() -> tuple[int, list[str], bool]:
            captures[ranks.rank] = captured = capture(state, ranks.rank)
            return step, captured.warnings, self.disk.reached(step)

        def compare(by_rank: list[tuple[int, list[str], bool]]) -> tuple[list[str], bool, History]:
            steps, warnings, gone_back = zip(*by_rank, strict=True)
            if len(set(steps)) > 1:
                raise CheckpointError(f"the ranks are saving different steps: {sorted(set(steps))}")
            distinct = list(dict.fromkeys(each for own in warnings for each in own))
            return distinct, any(gone_back), writer.history or History.new()

        def lock() -> None:
            file_rendezvous.wait_for_all(self.storage)
            self.storage.lock()

        def copy() -> None:
            pins.extend(filter(None, [writer.pin(step, live := captures[ranks.rank])]))
            captures[ranks.rank] = pins[0].capture if pins else on_host(live, self._buffers)

        with self._failing(step, pins):
            warnings, has_gone_back, history = ranks.gather_apply(take, compare)
            writer.history = history
            with contextlib.suppress(DiskFullError):  # the write meets it again, and knows the size
                ranks.on_rank_0(lock)
            if has_gone_back:  # the partial restore left the later snapshots in force
                self.drop_snapshots(history)
            writer.saved(step, self.disk.retention)
            if background:  # after this, training may go on, and no step of the save touches a device
                ranks.gather_apply(copy)
        if ranks.rank == 0:
            self._warn_once(warnings)
        resumed_at = time.time() if background else None

        def write() -> None:
            with self._failing(step, pins), pins[0].checked() if pins else contextlib.nullcontext() as check:
                (save := Save(ranks, captures)).plan()
                saved = save.store(self.storage, point := Point(history, step), began_at, check)
            ranks.on_rank_0(lambda: self.disk.tidy(saved, point, save.not_finite, self._warn_once))
            if not save.not_finite:
                reporting.saved(step, saved, began_at, first_rank=ranks.rank == 0, resumed_at=resumed_at)

        if background:
            start_save(self.storage.location, write)
        else:
            write()

    @contextlib.contextmanager
    def _failing(self, step: int, pins: list[PinnedSnapshot]) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            for pin in pins:
                pin.unpin()
            raise CheckpointError(
                f"Step {step} is not saved in {self.storage.location}: {error}. Earlier steps are intact."
            ) from error

    def drop_snapshots(self, history: History | None = None) -> None:
        with (reader := SnapshotReader(self.writer)).list_snapshots(ranks := self.join()) as listing:
            reader.go_on_from(ranks, None, history or listing.history)

    def restore(
        self, state: MutableMapping[str, Any], step: int | None, *, partial: bool, said: set[str]
    ) -> tuple[int | None, str]:
        """The step, and a line that tells of it. The warnings that are `said` already are left out."""
        self.writer.settle()
        wait_for_saves(where := self.storage.location)
        with progress.phase("restoring"):
            ranks = self.join()
            request = Request(ranks, state, step, partial, lambda new: _warn(_unheard(new, said), ranks.rank))
            request.diverged_step = (
                None if partial and not self._resumes_in_parts else _launcher.diverged_step()
            )
            try:
                if not partial:
                    ranks.gather_apply(self._check_writable)
                with gc_paused():
                    step, source = restore([MemoryTier(self.storage, self.writer), self.disk], request)
                if not partial:  # afterwards, since placeholders have their real values only now
                    ranks.gather_apply(lambda: check(state, is_fresh=step is None))
            except CheckpointError as error:
                kind = NothingSoundError if isinstance(error, NothingSoundError) else CheckpointError
                raise kind(f"Cannot resume from {where}: {error}.") from error
        if step is None:
            return None, f"There is no step to restore in {where}."
        return step, f"Restored {'part of ' * partial}step {step} from {source}."

    def _check_writable(self) -> None:
        if self._why_read_only:
            raise CheckpointError(f"{self._why_read_only}. To only read, restore with partial=True")

    def _warn_once(self, warnings: list[str]) -> None:
        _warn(_unheard(warnings, self._warned))


def _unheard(warnings: list[str], said: set[str]) -> list[str]:
    unheard = [warning for warning in dict.fromkeys(warnings) if warning not in said]
    said.update(unheard)
    return unheard


def _warn(warnings: list[str], rank: int = 0) -> None:
    for warning in warnings[:_WARNINGS_SHOWN] if rank == 0 else ():
        _log.warning("%s", warning)
    if rank == 0 and len(warnings) > _WARNINGS_SHOWN:
        _log.warning("%d more warnings of this checkpoint are not shown.", len(warnings) - _WARNINGS_SHOWN)
