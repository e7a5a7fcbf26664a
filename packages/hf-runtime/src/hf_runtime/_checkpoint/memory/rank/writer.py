"""One rank's snapshots for one checkpoint folder."""

import contextlib
import enum
import functools
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist

from hf_runtime import _environment
from hf_runtime import _progress as progress
from hf_runtime._checkpoint.background import Task
from hf_runtime._checkpoint.memory import owners
from hf_runtime._checkpoint.memory.arena import NoRoomError
from hf_runtime._checkpoint.memory.protocol import FOLDER, Generation, Keeper, Purpose, SnapshotId
from hf_runtime._checkpoint.memory.rank import client, overlapped
from hf_runtime._checkpoint.memory.rank.client import Client, KeeperGoneError
from hf_runtime._checkpoint.memory.rank.linked import Laggard, LinkedThread
from hf_runtime._checkpoint.memory.rank.overlapped import ChangedEarlyError, Overlapped
from hf_runtime._checkpoint.memory.rank.pinned import PinnedSnapshot
from hf_runtime._checkpoint.memory.rank.replication import Replicator
from hf_runtime._checkpoint.memory.rank.spare import Spare
from hf_runtime._checkpoint.memory.rank.staging import Copy, LayoutCache
from hf_runtime._checkpoint.state.capture import Capture
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.history import History
from hf_runtime._checkpoint.storage.retention import Retention
from hf_runtime._errors import CheckpointError
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import World, private_store

_log = logging.getLogger("hf_runtime")
_STOP_S = 5.0
_MIB = 1 << 20
_by_location: dict[str, "SnapshotWriter"] = {}
os.register_at_fork(after_in_child=_by_location.clear)


class Stage(enum.Enum):
    DETACHED = enum.auto()  # before the first restore or snapshot
    READ_ONLY = enum.auto()  # it has a generation, and no keeper knows it as a writer of that
    WRITING = enum.auto()


class Event(enum.Enum):
    BEGAN = enum.auto()
    JOINED = enum.auto()
    KEEPER_LOST = enum.auto()


class Outcome(enum.Enum):
    WHOLE = enum.auto()
    RUNNING = enum.auto()  # `settle` waits for it
    LEFT_OUT = enum.auto()  # for lack of room beside those that are still needed


def next_state(stage: Stage, event: Event) -> Stage:
    if stage is Stage.DETACHED and event is not Event.BEGAN:
        return stage
    return Stage.WRITING if event is Event.JOINED else Stage.READ_ONLY


def writer_for(storage: Storage) -> "SnapshotWriter":
    """Two Checkpointers with one folder have the same checkpoints, and so the same snapshots."""
    if storage.location not in _by_location:
        resolved = storage.resolved()
        _by_location[storage.location] = _by_location.setdefault(resolved.location, SnapshotWriter(resolved))
    return _by_location[storage.location]


def job_store(name: str) -> Any:
    return dist.PrefixStore(f"hf_runtime/snapshots/{name}/", dist.distributed_c10d._get_default_store())


class SnapshotWriter:
    def __init__(self, storage: Storage) -> None:
        self.storage, self._stage, self._world = storage, Stage.DETACHED, World()
        self._keeper: Client | None = None
        self._generation = Generation(0, 0)
        self._threads: list[LinkedThread] = []
        self._finishing: tuple[int, Task] | None = None
        self._spare: Spare | None = None
        self._changed_early: set[str] = set()
        self._has_warned = False
        self._layout = LayoutCache()
        self._retention: Retention | None = None
        self.leaves_room = False
        self.history: History | None = None
        """What this job's saves and snapshots continue. It begins with the first of those, or with a restore."""
        self.newest: SnapshotId | None = None
        """The last that this generation has begun."""
        self.read_in_part: SnapshotId | None = None
        """What a partial restore has loaded. A generation that begins without a full one keeps it for a start."""
        # Unlike `atexit`, this also runs at the end of a `multiprocessing` child.
        Finalize(None, self._leave, exitpriority=-99)

    def secrets(self) -> Secrets:
        return Secrets(self.storage.folder or self.storage)

    def find_keeper(self) -> Client | None:
        if self._keeper is None and (owner := owners.find(None)):
            self._keeper = client.connect(owner, self.storage)
        return self._keeper

    def open_keeper(self, generation: int) -> Client:
        if self._keeper is None:
            owner = owners.find(generation)
            assert owner is not None
            self._keeper = client.connect_or_start(owner, self.storage)
        self._keeper.arena.leaves_room = self.leaves_room
        return self._keeper

    def free_memory(self) -> None:
        if keeper := self._keeper:
            self.tell(lambda calls: keeper.arena.forget(calls.free()))

    @property
    def is_copying(self) -> bool:
        return self._finishing is not None and self._finishing[1].is_alive()

    def forget_keeper(self) -> None:
        if self._keeper:
            self._keeper.arena.orphan()
        self._keeper, self._stage = None, next_state(self._stage, Event.KEEPER_LOST)

    def tell(self, call: Callable[[Keeper], object]) -> None:
        if self._keeper:
            with contextlib.suppress(KeeperGoneError):  # the next snapshot starts a new one
                call(self._keeper.calls)

    def settle(self) -> None:
        """Waits for a snapshot in the background, and raises its error. Call before any other use."""
        if self._finishing is None:
            return
        step, task = self._finishing
        task.join()
        self._finishing = None
        if task.error is None:
            progress.snapshotted(step)
        elif not isinstance(task.error, ChangedEarlyError | KeeperGoneError):  # those are told
            raise CheckpointError(f"Step {step} has no snapshot: {task.error}.") from task.error

    def _give_up_spare(self) -> None:
        if spare := self._spare:
            spare.stop()
            self._spare = None
            self.tell(lambda calls: calls.abandon(spare.key))

    def _leave(self) -> None:
        if self._finishing:
            self._finishing[1].join(None if progress.is_suspending() else _STOP_S)
        if self._spare:
            self._spare.stop(_STOP_S)
        for thread in self._threads:
            thread.stop(_STOP_S)
        if not progress.is_suspending():  # which may exit with status 0
            self.tell(lambda calls: calls.exiting())

    def begin(self, generation: Generation) -> None:
        for thread in self._threads:
            thread.stop()
        self._world, self._generation, self._threads, self.newest = World(), generation, [], None
        self.history, self._stage = generation.history, next_state(self._stage, Event.BEGAN)
        self.tell(lambda calls: calls.join(self._world.rank, generation, None))

    def take(self, step: int, capture: Capture, retention: Retention, *, background: bool = False) -> Outcome:
        self._give_up_spare()
        snapshot_id = self._next_id(step)
        self._retention = self._retention or retention
        copy = Copy(capture, self._layout, self._generation.ranks)
        device, late = background and overlapped.device_of(copy), set(capture.stepped) - self._changed_early
        beside = Overlapped(copy, device, late, list(capture.optimizers)) if device else None
        try:
            return self._copy(copy, snapshot_id, beside)
        except KeeperGoneError:
            self.forget_keeper()
            if self._world.rank == 0 or _environment.leads_its_node():
                loss = "and its snapshots are lost. A new one takes over"
                _log.warning("The keeper of this node's snapshots was killed before step %d, %s.", step, loss)
            return self._copy(copy, snapshot_id, beside)

    def _next_id(self, step: int) -> SnapshotId:
        if (is_first := self._stage is Stage.DETACHED) or self._world.outdated:
            number, history = _agree_on_generation(self.history or History.new())
            self.begin(Generation(number, World().size, self.read_in_part if is_first else None, history))
        rewinds = last.rewinds + (step <= last.step) if (last := self.newest) else 0
        return SnapshotId(self._generation.number, rewinds, step)

    def _finish(
        self,
        keeper: Client,
        copy: Copy,
        snapshot_id: SnapshotId,
        beside: Overlapped | None,
        *,
        is_first: bool,
    ) -> None:
        if beside:
            self._check(keeper, copy, snapshot_id, beside)
        for thread in self._threads:
            thread.taken(snapshot_id)
        # Later snapshots take the place of an earlier one.
        if is_first and (device := overlapped.device_of(copy)):
            sizes = [copy.sources[number].size_bytes for number in copy.unshared]
            self._spare = Spare(keeper, self._world.rank, sizes, device)

    def _check(self, keeper: Client, copy: Copy, snapshot_id: SnapshotId, beside: Overlapped) -> None:
        try:
            beside.finish(self._generation.ranks, is_alone=self._is_alone)
        except Exception as error:
            if isinstance(error, ChangedEarlyError):
                self._changed_early.update(error.names)
                _log.warning(
                    "The snapshot of step %d is void: %s changed before the optimiser's next step. From now on "
                    "it is copied at the call, which holds the device up for that long.",
                    *(snapshot_id.step, error.names[0]),
                )
            keeper.calls.abandon((self._world.rank, snapshot_id))
            if isinstance(error, NoRoomError):
                raise _no_room(copy, self._generation.ranks, keeper, error.limit_bytes) from None
            raise

    @property
    def _is_alone(self) -> bool:
        return self._generation.ranks == 1 or any(each.is_alone for each in self._threads)

    def _join(self, keeper: Client) -> None:
        generation, rank = self._generation, self._world.rank
        if self.storage.folder:
            self.storage.folder.mkdir(parents=True, exist_ok=True)
        if not keeper.calls.join(rank, generation, self._retention):
            raise CheckpointError(
                f"another process of this job takes snapshots for {self.storage.location}, and the two are not "
                "in one process group. Call init_process_group first, or give each process its own folder"
            )
        if generation.ranks > 1 and not self._threads and not _environment.is_on_one_node():
            for kind in (Replicator, Laggard):
                self._threads.append(kind(keeper, self.secrets(), rank, generation))
                self._threads[-1].start(job_store(f"{generation.number}/{kind.__name__}"))
        for thread in self._threads:
            thread.keeper = keeper
        self._stage = next_state(self._stage, Event.JOINED)

    def _copy(self, copy: Copy, snapshot_id: SnapshotId, beside: Overlapped | None) -> Outcome:
        keeper, ranks = self.open_keeper(self._generation.number), self._generation.ranks
        if self._stage is Stage.READ_ONLY:
            self._join(keeper)
        key, self.newest = (self._world.rank, snapshot_id), snapshot_id
        for is_tight in (False, True):  # the room may have gone to a rank that is ahead
            kept, released = keeper.calls.begin(key, copy.sizes, is_tight)
            try:
                keeper.arena.forget(released)
                if beside:
                    beside.start(keeper, key)
                else:
                    copy.write(keeper, key, ranks, is_alone=self._is_alone)
            except BaseException as error:
                keeper.calls.abandon(key)
                if not isinstance(error, NoRoomError):
                    raise
                limit_bytes = error.limit_bytes
            else:
                finish = functools.partial(self._finish, keeper, copy, snapshot_id, beside, is_first=not kept)
                if not beside:
                    finish()
                    return Outcome.WHOLE
                # A daemon, since a device that hangs must not keep a failed rank alive.
                self._finishing = snapshot_id.step, Task("snapshot", finish, daemon=True)
                beside.hold_optimizers_back()
                return Outcome.RUNNING
            if kept >= 2:
                break
        else:
            raise _no_room(copy, ranks, keeper, limit_bytes)
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Step %d has no snapshot, and others may follow: a slower rank, a replica or a background save "
                "still needs an earlier one, and %s has no room for %d MiB more.",
                *(
                    snapshot_id.step,
                    "the memory limit" if limit_bytes else FOLDER,
                    -(-copy.size_bytes // _MIB),
                ),
            )
        return Outcome.LEFT_OUT

    def is_first_to_say(self, warning: str) -> bool:
        """True on one of the ranks that ask. Call after `take`."""
        number, ranks, *_ = self._generation
        return ranks == 1 or job_store(f"{number}/said").add(warning, 1) == 1

    def pin(self, step: int, capture: Capture) -> PinnedSnapshot | None:
        """Takes a snapshot, for a background save to read. None if this generation takes none."""
        if self.newest is None or self._retention is None or self._world.outdated:
            return None
        with contextlib.suppress(NoRoomError, KeeperGoneError):
            if self.take(step, capture, self._retention) is Outcome.WHOLE and (keeper := self._keeper):
                record = keeper.calls.hold(Purpose.SAVE, self._world.rank, self.newest)
                return PinnedSnapshot(keeper, record) if record else None
        return None

    def saved(self, step: int, retention: Retention | None) -> None:
        """The last snapshot is pruned for as the saves are, whichever `Checkpointer` took it."""
        self._retention = retention or self._retention
        self.tell(lambda calls: calls.saved(step, retention))


def _agree_on_generation(history: History) -> tuple[int, History]:
    """Without a restore, the first rank to come chooses its number and history for all."""
    offer = json.dumps([time.time_ns(), *history])
    if World().size > 1:
        key = f"run-{_environment.text('TORCHELASTIC_RESTART_COUNT')}"  # a store can outlive an attempt
        offer = private_store(dist.group.WORLD, "snapshots").compare_set(key, "", offer)
    number, job, continues = json.loads(offer)
    return int(number), History(job, continues)


def _no_room(copy: Copy, ranks: int, keeper: Client, limit_bytes: int | None) -> NoRoomError:
    here = min(_environment.integer("LOCAL_WORLD_SIZE", default=ranks), ranks)
    each_mib, usage = -(-copy.paged_bytes() // _MIB), shutil.disk_usage(FOLDER)
    needed_mib = (2 if here == ranks else 4) * here * (each_mib + 1)
    reason = f"two copies of {each_mib} MiB" + (
        f" for each of {here} ranks, or less if they share it" * (here > 1)
    )
    needs = (
        f"Snapshots need {needed_mib} MiB of shared memory on this node "
        f"({reason}{', and as much for replicas' * (here < ranks)})"
    )
    if limit_bytes:
        return NoRoomError(
            f"the job's memory limit of {limit_bytes // _MIB} MiB is too small. {needs}, beside all else. "
            "Raise it with Slurm's --mem, Docker's --memory or the pod's limit"
        )
    others_mib = (usage.used - os.fstat(keeper.descriptor).st_blocks * 512) // _MIB
    taken = f", of which others use {others_mib} MiB" * (others_mib > 0)
    return NoRoomError(
        f"{FOLDER} is too small. {needs}, and it has {usage.total // _MIB} MiB in all{taken}. "
        "Enlarge it with Docker's --shm-size, or in Kubernetes with an emptyDir of medium Memory"
    )
