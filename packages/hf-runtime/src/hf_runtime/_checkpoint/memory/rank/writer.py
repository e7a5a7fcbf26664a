"""One rank's snapshots for one checkpoint folder."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import torch.distributed as dist

from hf_runtime import _environment
from hf_runtime import _progress as progress
from hf_runtime._checkpoint.collective.ranks import Ranks
from hf_runtime._checkpoint.memory import owners, recovery
from hf_runtime._checkpoint.memory.arena import NoRoomError
from hf_runtime._checkpoint.memory.protocol import (
    Generation,
    Inventory,
    SnapshotId,
    latest_generation,
    newest_part,
)
from hf_runtime._checkpoint.memory.rank import client, pinned, transfer
from hf_runtime._checkpoint.memory.rank.client import Client, KeeperGoneError
from hf_runtime._checkpoint.memory.rank.linked import Laggard, LinkedThread
from hf_runtime._checkpoint.memory.rank.replication import Replicator, join_both_ways
from hf_runtime._checkpoint.memory.rank.staging import Copy, LayoutCache
from hf_runtime._checkpoint.memory.reading import Snapshot, refuse_changed
from hf_runtime._checkpoint.memory.recovery import Candidate, Survey
from hf_runtime._checkpoint.memory.server.pool import FOLDER
from hf_runtime._checkpoint.state.capture import Capture
from hf_runtime._checkpoint.storage.history import History
from hf_runtime._errors import CheckpointError
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import World, private_store

_log = logging.getLogger("hf_runtime")
_RESTORE = "restore"
_STOP_S = 5.0
_MIB = 1 << 20
_by_folder: dict[Path, "SnapshotWriter"] = {}
os.register_at_fork(after_in_child=_by_folder.clear)


def of(directory: Path) -> "SnapshotWriter":
    """Two Checkpointers with one folder have the same checkpoints, and so the same snapshots."""
    if directory not in _by_folder:
        resolved = directory.resolve()
        _by_folder[directory] = _by_folder.setdefault(resolved, SnapshotWriter(resolved))
    return _by_folder[directory]


class SnapshotWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._keeper: Client | None = None
        self._writes_to: Client | None = None
        """The keeper, once this run has joined it."""
        self._world = World()
        self._generation: Generation | None = None
        self._survey: Survey | None = None
        self._is_replicated = False
        self._threads: list[LinkedThread] = []
        self._has_warned = False
        self._layout = LayoutCache()
        self._retention: tuple[int | None, int | None] | None = None
        self.history: History | None = None
        """What this job's saves and snapshots continue. It begins with the first of those, or with a restore."""
        self.newest: SnapshotId | None = None
        """The last that this run has begun."""
        self.read_in_part: SnapshotId | None = None
        """What a partial restore has loaded. A run that begins without a full one keeps it for a start."""
        # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
        Finalize(None, self._leave, exitpriority=-99)

    def _open(self, generation: int) -> Client:
        if self._keeper is None:
            owner = owners.find(generation)
            assert owner is not None
            self._keeper = client.connect_or_start(owner, self._directory)
        return self._keeper

    def _forget_keeper(self) -> None:
        assert self._keeper is not None
        self._keeper.arena.orphan()
        self._keeper = self._writes_to = None

    def _leave(self) -> None:
        for thread in self._threads:
            thread.stop(_STOP_S)
        if not progress.is_suspending():  # which may exit with status 0
            self._tell("exiting")

    def _store(self, name: str) -> Any:
        store = dist.distributed_c10d._get_default_store()
        return dist.PrefixStore(f"hf_runtime/snapshots/{name}/", store)

    def _begin_generation(self, generation: Generation) -> None:
        for thread in self._threads:
            thread.stop()
        self._world, self._generation, self._threads, self.newest = World(), generation, [], None
        self.history, self._writes_to = generation.history, None
        self._tell("join", self._world.rank, generation, self._is_replicated)

    # Taking

    def take(self, step: int, capture: Capture, retention: tuple[int | None, int | None]) -> bool:
        """False if it was left out, for lack of room beside those that are still needed."""
        if self._generation is None or self._world.outdated:
            self._is_replicated = False
            number, history = _agree_on_generation(self.history or History.new())
            self._begin_generation(
                Generation(number, World().size, None if self._generation else self.read_in_part, history)
            )
        assert self._generation is not None
        generation, last = self._generation, self.newest
        self._retention = self._retention or retention
        snapshot_id = SnapshotId(generation.number, last.rewinds + (step <= last.step) if last else 0, step)
        copy = Copy(capture, self._layout, generation.ranks)
        try:
            is_taken = self._copy(copy, generation, snapshot_id)
        except KeeperGoneError:
            self._forget_keeper()
            if self._world.rank == 0 or _environment.leads_its_node():
                _log.warning(
                    "The keeper of this node's snapshots was killed before step %d, and its snapshots are lost. "
                    "A new one takes over.",
                    step,
                )
            is_taken = self._copy(copy, generation, snapshot_id)
        for thread in self._threads if is_taken else ():
            thread.taken(snapshot_id)
        return is_taken

    def _join_as_writer(self, generation: Generation) -> Client:
        keeper, rank = self._open(generation.number), self._world.rank
        self._directory.mkdir(parents=True, exist_ok=True)
        if not keeper.call("join", rank, generation, self._is_replicated, True):
            raise CheckpointError(
                f"another process of this job takes snapshots for {self._directory}, and the two are not in "
                "one process group. Call init_process_group first, or give each process its own folder"
            )
        keeper.call("retain", self._retention)
        if generation.ranks > 1 and not self._threads and not _environment.is_on_one_node():
            self._threads = [
                kind(
                    keeper,
                    self._store(f"{generation.number}/{kind.__name__}"),
                    Secrets(self._directory),
                    rank,
                    generation,
                )
                for kind in (Replicator, Laggard)
            ]
        for thread in self._threads:
            thread.keeper = keeper
        return keeper

    def _copy(self, copy: Copy, generation: Generation, snapshot_id: SnapshotId) -> bool:
        keeper = self._writes_to = self._writes_to or self._join_as_writer(generation)
        rank, self.newest = self._world.rank, snapshot_id
        is_alone = generation.ranks == 1 or any(each.is_alone for each in self._threads)
        for is_tight in (False, True):  # the room may have gone to a rank that is ahead
            kept, released = keeper.call("begin", rank, snapshot_id, copy.sizes, is_tight)
            try:
                keeper.arena.forget(released)
                copy.write(keeper, keeper.arena, rank, snapshot_id, generation.ranks, is_alone=is_alone)
                return True
            except BaseException as error:
                keeper.call("abandon", rank, snapshot_id)
                if not isinstance(error, NoRoomError):
                    raise
            if kept >= 2:
                break
        else:
            raise NoRoomError(_room_needed(copy.paged_bytes(), generation.ranks, keeper.descriptor))
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Step %d has no snapshot, and others may follow: a slower rank, a replica or a background save "
                "still needs an earlier one, and %s has no room for %d MiB more.",
                snapshot_id.step,
                FOLDER,
                -(-copy.size_bytes // _MIB),
            )
        return False

    def is_first_to_say(self, warning: str) -> bool:
        """True on one of the ranks that ask. Call after `take`."""
        assert self._generation is not None
        return (
            self._generation.ranks == 1 or self._store(f"{self._generation.number}/said").add(warning, 1) == 1
        )

    def pin(self, step: int, capture: Capture) -> pinned.PinnedSnapshot | None:
        """Takes a snapshot, for a background save to read. None if this run takes none."""
        if self.newest is None or self._retention is None or self._world.outdated:
            return None
        with contextlib.suppress(NoRoomError, KeeperGoneError):
            if self.take(step, capture, self._retention) and (keeper := self._keeper):
                record = keeper.call("hold", pinned.PURPOSE, self._world.rank, self.newest)
                return pinned.PinnedSnapshot(keeper, record) if record else None
        return None

    def saved(self, step: int, retention: tuple[int | None, int | None]) -> None:
        """The last snapshot is pruned for as the saves are, whichever `Checkpointer` took it."""
        self._retention = retention
        self._tell("retain", retention)
        self._tell("saved", step)

    def saved_elsewhere(self, step: int) -> None:
        self._tell("saved_elsewhere", step)

    def _tell(self, *call: Any) -> None:
        if self._keeper:
            with contextlib.suppress(KeeperGoneError):  # the next snapshot starts a new one
                self._keeper.call(*call)

    # Restoring. All ranks make these calls.

    @contextlib.contextmanager
    def survey(self, ranks: Ranks) -> Iterator[Survey]:
        """The whole snapshots, newest first. They stay as they are inside the block."""

        def look() -> Inventory | None:
            try:
                if self._keeper is None and (owner := owners.find(None)):
                    self._keeper = client.connect(owner, self._directory)
                return self._keeper.call("hold_all", _RESTORE) if self._keeper else None
            except KeeperGoneError:
                self._forget_keeper()
                return None

        def judge(found: list[Inventory | None]) -> list[Survey]:
            seen = [each for each in found if each]
            if any(each.is_folder_deleted for each in seen):
                _log.warning("%s was deleted, so the snapshots from before that are void.", self._directory)
            number = max([time.time_ns(), *(each.generation.number + 1 for each in seen if each.generation)])
            generation = latest_generation(seen)
            survey = Survey(
                [], number, len({each and each.node for each in found}) > 1, generation and generation.history
            )
            if any(each.has_other_writers for each in seen) and not any(each.is_writer for each in seen):
                _log.warning(
                    "Another process of this job takes snapshots for %s, so this one reads only the disk.",
                    self._directory,
                )
                return [survey._replace(is_onlooker=True)] * len(found)
            reached, lacking = newest_part(seen) or (None, None)
            return [
                survey._replace(candidates=candidates, reached=reached, lacking=lacking)
                for candidates in recovery.survey(found)
            ]

        ranks.gather_apply(
            lambda: None
        )  # or a quick rank would look while another is still taking its snapshot
        try:
            self._survey = survey = ranks.exchange(look, judge)
            if survey.is_onlooker:  # or the writers would need room for one more copy
                self._tell("release", _RESTORE)
            yield survey
        finally:
            self._tell("release", _RESTORE)

    def read_by_me(self, candidate: Candidate) -> dict[int, Snapshot]:
        """Without those that have changed, which are dropped."""
        found = {rank: self._intact(rank, candidate.snapshot_id) for rank in candidate.reads}
        return {rank: snapshot for rank, snapshot in found.items() if snapshot}

    def _intact(self, rank: int, snapshot_id: SnapshotId) -> Snapshot | None:
        assert self._keeper is not None
        if self._keeper.arena.is_intact(record := self._keeper.sealed(_RESTORE, rank, snapshot_id)):
            return Snapshot(self._keeper.arena, record)
        self._keeper.call("discard", rank, snapshot_id)
        return None

    def check(self, read: Mapping[int, Snapshot]) -> None:
        if self._keeper:
            refuse_changed(self._keeper.arena, [each.record for each in read.values()])

    def own(self, ranks: Ranks, candidate: Candidate, read: dict[int, Snapshot]) -> Snapshot:
        """This rank's snapshot: the one in `read`, or else fetched from another node."""
        assert self._survey is not None
        snapshot_id, rank, number = candidate.snapshot_id, ranks.rank, self._survey.next_number
        keeper = ranks.on_each_rank(lambda: self._open(number))
        takers = [each for each in candidate.reads if each != rank]
        source = None if candidate.reader == rank else candidate.reader

        def fetch() -> None:
            store = self._store(
                f"{number}/fetch/{snapshot_id.generation}-{snapshot_id.rewinds}-{snapshot_id.step}"
            )
            dialled, admitted = join_both_ways(store, Secrets(self._directory), rank, source, takers)

            def serve() -> None:
                for link in admitted:
                    transfer.send(link, keeper.arena, read[link.rank].record)

            with transfer.meanwhile(serve, [*dialled, *admitted]):
                problems = [transfer.receive(link, keeper, is_replica=False) for link in dialled]
            for problem in filter(None, problems):
                raise CheckpointError(problem)

        def hold() -> Snapshot:
            keeper.call("hold_all", _RESTORE)
            if (snapshot := self._intact(rank, snapshot_id)) is None:
                raise CheckpointError("it counts on a chunk of this node that has changed")
            return snapshot

        ranks.gather_apply(lambda: fetch() if takers or source is not None else None)
        return ranks.on_each_rank(lambda: read.get(rank) or hold())

    def resume(self, ranks: Ranks, base: SnapshotId | None, history: History | None = None) -> None:
        """From here on, every snapshot but `base` is void. Call after `survey`."""
        survey = self._survey
        assert survey is not None
        self.history = history or ranks.on_rank_0(lambda: survey.history or self.history or History.new())
        if not survey.is_onlooker:
            self._is_replicated = survey.has_other_nodes
            generation = Generation(survey.next_number, ranks.size, base, self.history)
            ranks.gather_apply(lambda: self._begin_generation(generation))


def _agree_on_generation(history: History) -> tuple[int, History]:
    """Without a restore, the first rank to come chooses its number and history for all."""
    offer = json.dumps([time.time_ns(), *history])
    if World().size > 1:
        key = f"run-{_environment.text('TORCHELASTIC_RESTART_COUNT')}"  # a store can outlive an attempt
        offer = private_store(dist.group.WORLD, "snapshots").compare_set(key, "", offer)
    number, job, continues = json.loads(offer)
    return int(number), History(job, continues)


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
