"""Gives each node's snapshots a replica on the next node, in a thread, on links apart from the job's.

A lost node's replicas are of use only if the other nodes still hold the same step. So the ranks replicate in
rounds, one snapshot at a time, and all keep the last round's snapshot, the anchor, until the next is done.
"""

import contextlib
import logging
import pickle
import threading
import time
from typing import Any

from hf_runtime._checkpoint.memory import transfer
from hf_runtime._checkpoint.memory.arena import Arena
from hf_runtime._checkpoint.memory.client import Client, KeeperGoneError
from hf_runtime._checkpoint.memory.records import Mark, Record, Run
from hf_runtime._peers.joining import join
from hf_runtime._peers.links import Link, PeerError, PeerGoneError, StoreLink
from hf_runtime._peers.tree import Tree

_log = logging.getLogger("hf_runtime")
_HOLD = "replica"
_PATIENCE_S = 0.05  # for each step of lead
_LONGEST_LEAD = 1024


def holders(nodes: list[str]) -> list[int]:
    """Given each rank's node, the rank on the next node that takes its replica. Empty on one node."""
    groups: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        groups.setdefault(node, []).append(rank)
    ring = list(groups.values())
    pairs = zip(ring, ring[1:] + ring[:1], strict=True)
    found = {rank: there[index % len(there)] for here, there in pairs for index, rank in enumerate(here)}
    return [found[rank] for rank in range(len(nodes))] if len(ring) > 1 else []


class _Stoppable:
    """The job's store, until `stop`. A thread that is inside torch when Python exits aborts the process."""

    def __init__(self, store: Any, stopping: threading.Event) -> None:
        self._store, self._stopping = store, stopping

    def __getattr__(self, name: str) -> Any:
        if self._stopping.is_set():
            raise PeerError("Connection closed by peer: replication has stopped.")
        return getattr(self._store, name)


class Replicator:
    def __init__(self, client: Client, arena: Arena, stores: tuple[Any, Any], rank: int, run: Run) -> None:
        """`stores` are two empty corners of the job's store."""
        self._client, self._arena, self._rank, self._run = client, arena, rank, run
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._newest, self._newest_at = Mark(0, 0, 0), 0.0
        self._tree: Tree | None = None
        self._links: list[Link] = []
        self._has_warned = False
        self.is_alone = False
        """True once this rank is known to be the only one on its node."""
        guarded = [_Stoppable(store, self._stopping) for store in stores]
        self._thread = threading.Thread(
            target=self._main, args=guarded, name="hf-runtime-replica", daemon=True
        )
        self._thread.start()

    def taken(self, mark: Mark) -> None:
        with self._changed:
            self._newest, self._newest_at = mark, time.monotonic()
            self._changed.notify()

    def stop(self, timeout_s: float | None = None) -> None:
        with self._changed:
            self._stopping.set()
            self._changed.notify()
        self._hang_up()
        self._thread.join(timeout_s)

    def _hang_up(self) -> None:
        for link in self._links:
            link.hang_up()
        if self._tree:
            self._tree.hang_up()

    def _main(self, tree_store: Any, ring_store: Any) -> None:
        try:
            self._replicate(tree_store, ring_store)
        except (PeerError, KeeperGoneError) as error:  # the job's own collectives will tell
            _log.debug("Snapshots are no longer replicated: %s", error)
        except Exception:  # noqa: BLE001 - training goes on without replicas
            _log.exception("Snapshots are no longer replicated, so the loss of a node will lose them.")
        finally:
            self._hang_up()
            self._tree, self._links = None, []
            with contextlib.suppress(KeeperGoneError):
                self._client.call("release", _HOLD)

    def _replicate(self, tree_store: Any, ring_store: Any) -> None:
        self._tree = tree = Tree(tree_store, self._rank, self._run.ranks, is_patient=True)
        nodes = [each.decode() for each in tree.gather(self._client.node.encode())]
        by_rank = holders(nodes) if self._rank == 0 else []
        roles: list[Any] = [
            (holder, [], nodes.count(nodes[rank]) == 1) for rank, holder in enumerate(by_rank)
        ]
        for rank, holder in enumerate(by_rank):
            roles[holder][1].append(rank)
        role = pickle.loads(tree.scatter([pickle.dumps(each) for each in roles or [None] * len(nodes)]))
        if role is None:
            return
        holder, senders, self.is_alone = role
        floor, lead = Mark(self._run.number, 0, 0), 0
        self._client.call("protect", self._run.base, floor)
        outgoing, incoming = join_both_ways(ring_store, self._rank, holder, senders)
        self._links = [*outgoing, *incoming]
        if isinstance(outgoing[0], StoreLink):
            _log.warning(
                "Rank %d cannot reach rank %d, so its replicas go through the job's store, which is slow.",
                self._rank,
                holder,
            )
        reached = floor
        while True:
            record = self._next(floor, reached, lead)
            has_room = self._exchange(record, outgoing[0], incoming)
            reports = tree.gather(pickle.dumps((record.mark, self._newest, has_room)))
            verdict = pickle.dumps(_judge(list(map(pickle.loads, reports)), lead))
            anchor, reached, lead = pickle.loads(tree.scatter([verdict] * len(reports)))
            floor = reached._replace(step=reached.step + lead)
            self._client.call("protect", anchor, floor)
            self._client.call("release", _HOLD)

    def _next(self, floor: Mark, reached: Mark, lead: int) -> Record:
        """The first snapshot from `floor` on. If the job pauses short of that, its newest."""
        patience_s = _PATIENCE_S * lead
        with self._changed:
            while self._newest < floor and not self._stopping.is_set():
                if self._newest >= reached and time.monotonic() - self._newest_at > patience_s:
                    floor = self._newest
                else:
                    self._changed.wait(patience_s or None)
        while not self._stopping.is_set():
            record: Record | None = self._client.call("hold", _HOLD, self._rank, floor)
            if record:
                return record
            self._stopping.wait(_PATIENCE_S)  # it has just made room for the next
        raise PeerGoneError(self._rank)

    def _exchange(self, record: Record, outgoing: Link, incoming: list[Link]) -> bool:
        client, arena = self._client, self._arena
        digests = transfer.digests_of(arena, record)
        client.call("name_chunks", _HOLD, record.rank, record.mark, digests)
        with transfer.meanwhile(lambda: transfer.send(outgoing, arena, record, digests), self._links):
            fitted = [transfer.receive(link, client, arena, is_replica=True) for link in incoming]
        if not (all(fitted) or self._has_warned):
            self._has_warned = True
            _log.warning(
                "/dev/shm has no room for another node's replicas, so the loss of that node will lose its "
                "snapshots. Each rank's needs up to %s bytes more.",
                f"{2 * sum(size for _, size in record.extents):,}",
            )
        return all(fitted)


def _judge(reports: list[tuple[Mark, Mark, bool]], lead: int) -> tuple[Mark | None, Mark, int]:
    """The new anchor, the least snapshot for the next round, and by how many steps to aim beyond that.

    Ranks that step quicker than they can agree have dropped a snapshot by the time it is chosen. The lead
    makes them choose one that is still to come.
    """
    sent = {mark for mark, _, _ in reports}
    last = max(sent)
    reached = max(last._replace(step=last.step + 1), *(newest for _, newest, _ in reports))
    if len(sent) > 1:
        return None, reached, min(2 * lead + 1, _LONGEST_LEAD)
    return last if all(has_room for _, _, has_room in reports) else None, reached, lead * 3 // 4


def join_both_ways(
    store: Any, rank: int, dials: int | None, expects: list[int]
) -> tuple[list[Link], list[Link]]:
    """The link that this rank dials, if any, and those that it admits. Two ranks may dial each other."""
    dialled: dict[int, Link] = {}
    with transfer.meanwhile(lambda: dialled.update(join(store, rank, dials, ())), ()):
        admitted = join(store, rank, None, expects)
    for link in (*dialled.values(), *admitted.values()):
        link.is_patient = True
    return list(dialled.values()), [admitted[peer] for peer in expects]
