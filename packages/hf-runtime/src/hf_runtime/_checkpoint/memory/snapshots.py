"""One rank's snapshots for one checkpoint folder."""

import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hf_runtime import _environment
from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.memory import client, owners, recovery, transfer
from hf_runtime._checkpoint.memory.arena import Arena, NoRoomError
from hf_runtime._checkpoint.memory.client import Client
from hf_runtime._checkpoint.memory.copying import Copy, Layout
from hf_runtime._checkpoint.memory.pool import FOLDER
from hf_runtime._checkpoint.memory.reading import Snapshot
from hf_runtime._checkpoint.memory.records import Inventory, Mark, Record, Run, why_none_is_whole
from hf_runtime._checkpoint.memory.recovery import Candidate
from hf_runtime._checkpoint.memory.replication import Replicator, join_both_ways
from hf_runtime._checkpoint.state.capture import Capture
from hf_runtime._errors import CheckpointError
from hf_runtime._notice import watchers
from hf_runtime._peers.tree import World, private_store

_log = logging.getLogger("hf_runtime")
_RESTORE, _SAVE = "restore", "save"
_STOP_S = 5.0
_MIB = 1 << 20
_by_folder: dict[Path, "Snapshots"] = {}
os.register_at_fork(after_in_child=_by_folder.clear)


def of(directory: Path) -> "Snapshots":
    """Two Checkpointers with one folder have the same checkpoints, and so the same snapshots."""
    if directory not in _by_folder:
        resolved = directory.resolve()
        _by_folder[directory] = _by_folder.setdefault(resolved, Snapshots(resolved))
    return _by_folder[directory]


class Snapshots:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._keeper: tuple[Client, Arena] | None = None
        self._world = World()
        self._run: Run | None = None
        self._next_number = 0
        self._is_replicated = self._has_other_nodes = self._is_onlooker = False
        self._replicator: Replicator | None = None
        self._has_warned = False
        self._layout = Layout()
        self.retention: tuple[int | None, int | None] = (None, None)
        self.newest: Mark | None = None
        """The last that this run has begun."""
        self.read_in_part: Mark | None = None
        """What a partial restore has loaded. A run that begins without a full one keeps it for a start."""

    def _attach(self, found: Client | None) -> None:
        if found:
            self._keeper = (found, Arena(found.descriptor))
            # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
            Finalize(None, self._leave, exitpriority=-99)

    def _open(self, run: int) -> tuple[Client, Arena]:
        if self._keeper is None:
            owner = owners.find(run)
            assert owner is not None
            self._attach(client.connect_or_start(owner, self._directory))
        assert self._keeper is not None
        return self._keeper

    def _leave(self) -> None:
        if self._replicator:
            self._replicator.stop(_STOP_S)
        has_raised = hasattr(sys, "last_value") or sys.exc_info()[0] not in (None, SystemExit)
        if self._keeper and not has_raised and not watchers.is_suspending():
            with contextlib.suppress(CheckpointError):
                self._keeper[0].call("finished")

    def _store(self, name: str) -> Any:
        store = dist.distributed_c10d._get_default_store()
        return dist.PrefixStore(f"hf_runtime/snapshots/{name}/", store)

    def _begin_run(self, run: Run) -> None:
        if self._replicator:
            self._replicator.stop()
        self._world, self._run, self._replicator, self.newest = World(), run, None, None
        if self._keeper:
            self._keeper[0].call("join", self._world.rank, run, self._is_replicated, self.retention)

    # Taking

    def take(self, step: int, capture: Capture) -> bool:
        """False if it was left out, for lack of room beside those that are still needed."""
        if self._run is None or self._world.outdated:
            self._is_replicated = False
            self._begin_run(Run(_agree_on_number(), World().size, None if self._run else self.read_in_part))
        assert self._run is not None
        run, rank, last = self._run, self._world.rank, self.newest
        keeper, arena = self._open(run.number)
        if last is None:
            self._directory.mkdir(parents=True, exist_ok=True)
            if not keeper.call("join", rank, run, self._is_replicated, self.retention, True):
                raise CheckpointError(
                    f"another process of this job takes snapshots for {self._directory}, and the two are not in "
                    "one process group. Call init_process_group first, or give each process its own folder"
                )
            if run.ranks > 1:
                stores = (self._store(f"{run.number}/tree"), self._store(f"{run.number}/ring"))
                self._replicator = Replicator(keeper, arena, stores, rank, run)
        self.newest = mark = Mark(run.number, last.lap + (step <= last.step) if last else 0, step)
        copy = Copy(capture, self._layout, run.ranks)
        kept, released = keeper.call("begin", rank, mark, copy.sizes)
        try:
            arena.forget(released)
            is_alone = self._replicator is None or self._replicator.is_alone
            copy.run(keeper, arena, rank, mark, run.ranks, is_alone=is_alone)
        except BaseException as error:
            keeper.call("abandon", rank, mark)
            if not isinstance(error, NoRoomError):
                raise
            if kept < 2:
                raise NoRoomError(_room_needed(copy.paged_bytes(), run.ranks, keeper.descriptor)) from None
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "Step %d has no snapshot, and others may follow: a replica or a background save still needs "
                    "an earlier one, and %s has no room for %d MiB more.",
                    step,
                    FOLDER,
                    -(-copy.size_bytes // _MIB),
                )
            return False
        if self._replicator:
            self._replicator.taken(mark)
        return True

    def is_first_to_say(self, warning: str) -> bool:
        """True on one of the ranks that ask. Call after `take`."""
        assert self._run is not None
        return self._run.ranks == 1 or self._store(f"{self._run.number}/said").add(warning, 1) == 1

    def lend(self, step: int, capture: Capture) -> Capture | None:
        """Takes a snapshot, for a background save to read until `take_back`. None if this run takes none."""
        if self.newest is None or self._keeper is None or self._world.outdated:
            return None
        with contextlib.suppress(NoRoomError):
            if self.take(step, capture):
                record = self._keeper[0].call("hold", _SAVE, self._world.rank, self.newest)
                return Snapshot(self._keeper[1], record).capture
        return None

    def take_back(self) -> None:
        self._tell("release", _SAVE)

    def saved(self, step: int) -> None:
        self._tell("saved", step)

    def saved_elsewhere(self, step: int) -> None:
        self._tell("saved_elsewhere", step)

    def _tell(self, *call: Any) -> None:
        if self._keeper:
            with contextlib.suppress(client.KeeperGoneError):  # a save does not need it
                self._keeper[0].call(*call)

    # Restoring. All ranks make these calls.

    @contextlib.contextmanager
    def survey(self, ranks: Ranks) -> Iterator[list[Candidate]]:
        """The whole snapshots, newest first. They stay as they are inside the block."""

        def look() -> Inventory | None:
            if self._keeper is None and (owner := owners.find(None)):
                self._attach(client.connect(owner, self._directory))
            return self._keeper[0].call("hold_all", _RESTORE) if self._keeper else None

        def judge(found: list[Inventory | None]) -> list[Any]:
            seen = [each for each in found if each]
            if any(each.is_folder_deleted for each in seen):
                _log.warning("%s was deleted, so the snapshots from before that are void.", self._directory)
            number = max([time.time_ns(), *(each.run.number + 1 for each in seen if each.run)])
            is_replicated = len({each and each.node for each in found}) > 1
            # Such as an evaluation that the training script has started.
            if any(each.has_other_writers for each in seen) and not any(each.is_writer for each in seen):
                _log.warning(
                    "Another process of this job takes snapshots for %s, so this one reads only the disk.",
                    self._directory,
                )
                return [([], number, is_replicated, True)] * len(found)
            if reason := why_none_is_whole(seen):
                _log.warning(
                    "No snapshot for %s is whole: %s. Either it was lost, or not all ranks take the same steps.",
                    self._directory,
                    reason,
                )
            return [(candidates, number, is_replicated, False) for candidates in recovery.survey(found)]

        ranks.each(lambda: None)  # or a quick rank would look while another is still taking its snapshot
        try:
            verdict = ranks.exchange(look, judge)
            candidates, self._next_number, self._has_other_nodes, self._is_onlooker = verdict
            if self._is_onlooker:  # or the writers would need room for one more copy
                self._tell("release", _RESTORE)
            yield candidates
        finally:
            self._tell("release", _RESTORE)

    def read_by_me(self, candidate: Candidate) -> dict[int, Snapshot]:
        return {rank: self._snapshot(self._held(rank, candidate.mark)) for rank in candidate.reads}

    def _held(self, rank: int, mark: Mark) -> Record:
        assert self._keeper is not None
        record: Record = self._keeper[0].call("held", _RESTORE, rank, mark)
        return record

    def _snapshot(self, record: Record) -> Snapshot:
        assert self._keeper is not None
        return Snapshot(self._keeper[1], record)

    def own(self, ranks: Ranks, candidate: Candidate, read: dict[int, Snapshot]) -> Snapshot:
        """This rank's snapshot: the one in `read`, or else fetched from another node."""
        mark, rank = candidate.mark, ranks.rank
        keeper, arena = ranks.everywhere(lambda: self._open(self._next_number))
        takers = [each for each in candidate.reads if each != rank]
        source = None if candidate.reader == rank else candidate.reader

        def fetch() -> None:
            store = self._store(f"{self._next_number}/fetch/{mark.run}-{mark.lap}-{mark.step}")
            dialled, admitted = join_both_ways(store, rank, source, takers)

            def serve() -> None:
                for link in admitted:
                    record = self._held(link.rank, mark)
                    transfer.send(link, arena, record, transfer.digests_of(arena, record))

            with transfer.meanwhile(serve, [*dialled, *admitted]):
                fitted = [transfer.receive(link, keeper, arena, is_replica=False) for link in dialled]
            if not all(fitted):
                raise NoRoomError(f"{FOLDER} has no room for a snapshot from another node")

        def hold() -> Snapshot:
            keeper.call("hold_all", _RESTORE)
            return self._snapshot(self._held(rank, mark))

        ranks.each(lambda: fetch() if takers or source is not None else None)
        return ranks.everywhere(lambda: read.get(rank) or hold())

    def resume(self, ranks: Ranks, base: Mark | None) -> None:
        """From here on, every snapshot but `base` is void."""
        if self._is_onlooker:
            return
        self._is_replicated = self._has_other_nodes
        ranks.each(lambda: self._begin_run(Run(self._next_number, ranks.size, base)))


def _agree_on_number() -> int:
    """Without a restore, the first rank to come chooses it for all."""
    if World().size == 1:
        return time.time_ns()
    key = f"run-{_environment.text('TORCHELASTIC_RESTART_COUNT')}"  # a store can outlive an attempt
    return int(private_store(dist.group.WORLD, "snapshots").compare_set(key, "", str(time.time_ns())))


def _room_needed(size_bytes: int, ranks: int, descriptor: int) -> str:
    here = min(_environment.integer("LOCAL_WORLD_SIZE", default=ranks), ranks)
    each_mib, usage = -(-size_bytes // _MIB), shutil.disk_usage(FOLDER)
    needed_mib = (2 if here == ranks else 4) * here * (each_mib + 1)
    reason = f"two copies of {each_mib} MiB" + (
        f" for each of {here} ranks, or less if they share it" * (here > 1)
    )
    others_mib = (usage.used - os.fstat(descriptor).st_blocks * 512) // _MIB
    taken = f", of which others use {others_mib} MiB" * (others_mib > 0)
    return (
        f"{FOLDER} is too small. Snapshots need {needed_mib} MiB of shared memory on this node ({reason}"
        f"{', and as much for replicas' * (here < ranks)}), and it has {usage.total // _MIB} MiB in all{taken}. "
        "Enlarge it with Docker's --shm-size, or in Kubernetes with an emptyDir of medium Memory"
    )
