"""Threads that work with the same thread of every other rank, on links apart from the job's.

When any link breaks, all ranks hang up, and make their links anew.
"""

import contextlib
import itertools
import logging
import pickle
import threading
import time
from abc import ABC, abstractmethod
from typing import Any

import torch.distributed as dist

from hf_runtime._checkpoint.memory.protocol import Generation, SnapshotId
from hf_runtime._checkpoint.memory.rank.client import Client, KeeperGoneError
from hf_runtime._errors import ClusterError
from hf_runtime._peers.links import Link, PeerError, StoreGoneError, store_errors
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import Tree

_log = logging.getLogger("hf_runtime")
_BROKEN = "broken"
_PAUSE_S = 1.0


class _Guarded:
    """A corner of the job's store, until a rank has given up the links that were made in it, or this one stops.

    A thread that is inside torch when Python exits aborts the process.
    """

    def __init__(self, store: Any, corner: str, stopping: threading.Event, whole: Any = None) -> None:
        self._store, self._stopping = dist.PrefixStore(corner, store), stopping
        self._whole, self._looked_at = whole or self._store, time.monotonic()

    def within(self, corner: str) -> "_Guarded":
        return _Guarded(self._store, corner, self._stopping, self._whole)

    def __getattr__(self, name: str) -> Any:
        if self._stopping.is_set():
            raise PeerError("Replication has stopped.")
        if name == "check" and time.monotonic() - self._looked_at > _PAUSE_S:
            self._looked_at = time.monotonic()
            if self._whole.check([_BROKEN]):
                raise PeerError("Another rank has lost a link.")
        return getattr(self._store, name)


class LinkedThread(ABC):
    def __init__(self, keeper: Client, secrets: Secrets, rank: int, generation: Generation) -> None:
        self.keeper = keeper
        """A new one, if it was killed, is taken up with the next links."""
        self.broken: tuple[float, str] | None = None
        """Since when there have been no links, and why."""
        self.is_alone = False
        """True once this rank is known to be the only one on its node."""
        self._secrets, self._rank, self._generation = secrets, rank, generation
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._newest, self._newest_at = SnapshotId(0, 0, 0), 0.0
        self._tree: Tree | None = None
        self._links: list[Link] = []

    def start(self, store: Any) -> None:
        """`store` is an empty corner of the job's."""
        self._thread = threading.Thread(
            target=self._main, args=[store], name="hf-runtime-replica", daemon=True
        )
        self._thread.start()

    @abstractmethod
    def _work(self, keeper: Client, tree: Tree, store: Any) -> None: ...

    @abstractmethod
    def _let_go(self, keeper: Client) -> None: ...

    def taken(self, snapshot_id: SnapshotId) -> None:
        with self._changed:
            self._newest, self._newest_at = snapshot_id, time.monotonic()
            self._changed.notify()

    def stop(self, timeout_s: float | None = None) -> None:
        with self._changed:
            self._stopping.set()
            self._changed.notify()
        self._hang_up()
        self._thread.join(timeout_s)

    def _await(self, after: SnapshotId, timeout_s: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._newest > after or self._stopping.is_set(), timeout_s)

    def _hang_up(self) -> None:
        for link in self._links:
            link.hang_up()
        if tree := self._tree:
            tree.hang_up()

    def _main(self, whole: Any) -> None:
        tried_at = SnapshotId(0, 0, 0)
        try:
            for number in itertools.count():
                if self._try(store := _Guarded(whole, str(number), self._stopping)):
                    return
                # Links also break when the job ends. One more try for each snapshot is enough.
                self._await(self._newest, _PAUSE_S if self._newest > tried_at else None)
                if self._stopping.is_set():
                    return
                tried_at = self._newest
                with store_errors():
                    store.set(_BROKEN, "1")
        except PeerError as error:  # the job's own collectives will tell
            _log.debug("Snapshots are no longer replicated: %s", error)
        except ClusterError as error:
            _log.warning("Snapshots are not replicated, so the loss of a node will lose them. %s", error)
        except Exception:  # noqa: BLE001 - training goes on without replicas
            _log.exception("Snapshots are no longer replicated, so the loss of a node will lose them.")

    def _try(self, store: _Guarded) -> bool:
        """False if a link broke."""
        keeper = None
        try:
            ranks = self._generation.ranks
            self._tree = tree = Tree.join(
                store.within("tree"), self._secrets, self._rank, ranks, is_patient=True
            )
            if not self._stopping.is_set():
                self._work(keeper := self.keeper, tree, store.within("ring"))
        except StoreGoneError:
            raise
        except (PeerError, KeeperGoneError) as error:
            self.broken = self.broken or (time.monotonic(), str(error))
            return False
        finally:
            self._hang_up()
            self._tree, self._links = None, []
            if keeper:
                with contextlib.suppress(KeeperGoneError):
                    self._let_go(keeper)
        return True


class Laggard(LinkedThread):
    """Tells the keeper how far the slowest rank of all nodes has come, so that it keeps what that one will reach."""

    def _work(self, keeper: Client, tree: Tree, store: Any) -> None:
        nodes = tree.gather(keeper.node.encode())
        if tree.scatter([bytes([len(set(nodes)) == 1])] * len(nodes))[0]:
            return
        slowest = SnapshotId(self._generation.number, 0, -1)
        while not self._stopping.is_set():
            keeper.calls.lags(self._rank, slowest)
            self._await(slowest)
            ids = [pickle.loads(each) for each in tree.gather(pickle.dumps(self._newest))]
            slowest = pickle.loads(tree.scatter([pickle.dumps(min(ids))] * len(ids)))

    def _let_go(self, keeper: Client) -> None:
        keeper.calls.lags(self._rank, None)
