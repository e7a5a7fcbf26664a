"""Gives each node's snapshots a replica on the next node, in a thread, on links apart from the job's.

A lost node's replicas are of use only if the other nodes still hold the same step. So the ranks replicate in
rounds, one snapshot at a time, and all keep the last round's snapshot until the next is done.
"""

import logging
import pickle
import time
from typing import Any

from hf_runtime._checkpoint import reporting
from hf_runtime._checkpoint.memory.protocol import Generation, Purpose, Record, SnapshotId
from hf_runtime._checkpoint.memory.rank import transfer
from hf_runtime._checkpoint.memory.rank.client import Client
from hf_runtime._checkpoint.memory.rank.linked import LinkedThread
from hf_runtime._errors import ClusterError
from hf_runtime._peers.links import Link, StoreLink, gone
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import Tree

_log = logging.getLogger("hf_runtime")
_PATIENCE_S = 0.05  # for each step of lead
_LONGEST_LEAD = 1024
_QUIET_OUTAGE_S = 20.0


def holders(nodes: list[str]) -> list[int]:
    """Given each rank's node, the rank on the next node that takes its replica. Empty on one node."""
    groups: dict[str, list[int]] = {}
    for rank, node in enumerate(nodes):
        groups.setdefault(node, []).append(rank)
    ring = list(groups.values())
    pairs = zip(ring, ring[1:] + ring[:1], strict=True)
    found = {rank: there[index % len(there)] for here, there in pairs for index, rank in enumerate(here)}
    return [found[rank] for rank in range(len(nodes))] if len(ring) > 1 else []


class Replicator(LinkedThread):
    def __init__(self, keeper: Client, secrets: Secrets, rank: int, generation: Generation) -> None:
        self._last_replicated, self._next_to_replicate = generation.base, SnapshotId(generation.number, 0, 0)
        self._said: set[object] = set()
        self._told_lag = 0
        super().__init__(keeper, secrets, rank, generation)

    def taken(self, snapshot_id: SnapshotId) -> None:
        if (broken := self.broken) and self._newest_at > broken[0] + _QUIET_OUTAGE_S:
            self._warn(
                broken,
                f"A link for replicas broke, and is not made again yet: {broken[1]} "
                "Until it is, the loss of a node will lose the snapshots since.",
            )
        super().taken(snapshot_id)

    def _warn(self, topic: object, warning: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            _log.warning("%s", warning)

    def _let_go(self, keeper: Client) -> None:
        keeper.calls.release(Purpose.REPLICA)

    def _work(self, keeper: Client, tree: Tree, store: Any) -> None:
        found = list(map(pickle.loads, tree.gather(pickle.dumps((keeper.node, self._last_replicated)))))
        nodes = [node for node, _ in found]
        # If the last links broke as a round ended, only some ranks know which snapshot it had.
        last = max(filter(None, (each for _, each in found)), default=None)
        by_rank = holders(nodes) if self._rank == 0 else []
        roles: list[Any] = [(to, [], nodes.count(nodes[rank]) == 1, last) for rank, to in enumerate(by_rank)]
        for rank, holder in enumerate(by_rank):
            roles[holder][1].append(rank)
        role = pickle.loads(tree.scatter([pickle.dumps(each) for each in roles or [None] * len(nodes)]))
        if role is None:
            return
        holder, senders, self.is_alone, self._last_replicated = role
        keeper.calls.protect(self._last_replicated, self._next_to_replicate)
        outgoing, incoming = transfer.join_both_ways(store, self._secrets, self._rank, holder, senders)
        self._links = [*outgoing, *incoming]
        tree.offer(is_blocked := isinstance(outgoing[0], StoreLink))
        if tree.verdict():  # the job's store would choke on them
            keeper.calls.protect(None, None)
            if is_blocked:
                raise ClusterError(
                    f"Rank {self._rank} cannot reach rank {holder}. Open the ports between their nodes."
                )
            return
        reached, lead = self._next_to_replicate, 0
        while True:
            record = self._next(keeper, self._next_to_replicate, reached, lead)
            began = time.monotonic()
            is_kept = self._exchange(keeper, record, outgoing[0], incoming)
            reports = tree.gather(pickle.dumps((record.snapshot_id, self._newest, is_kept)))
            verdict = pickle.dumps(_judge(list(map(pickle.loads, reports)), lead))
            last, reached, lead = pickle.loads(tree.scatter([verdict] * len(reports)))
            if last and self._rank == 0:
                self._tell_of_lag(time.monotonic() - began)
            self._last_replicated = last or self._last_replicated
            self._next_to_replicate = reached._replace(step=reached.step + lead)
            keeper.calls.protect(last, self._next_to_replicate)
            keeper.calls.release(Purpose.REPLICA)
            if self.broken and self._rank == 0:
                _log.info("A link for replicas broke, and is made again: %s", self.broken[1])
            self.broken = None

    def _tell_of_lag(self, round_s: float) -> None:
        """Call as a round ends, when the last one's replicas are oldest. Once, and whenever the lag has doubled."""
        before, newest = self._last_replicated, self._newest
        is_comparable = before and (before.generation, before.rewinds) == (newest.generation, newest.rewinds)
        if before and is_comparable and (lag := newest.step - before.step) >= max(2 * self._told_lag, 1):
            self._told_lag = lag
            reporting.announce(
                f"Replicas lag up to {lag} step{'s' * (lag > 1)} behind the snapshots, which the loss of a node "
                f"would cost. The last round took {round_s:.2f} s."
            )

    def _next(self, keeper: Client, next_to_replicate: SnapshotId, reached: SnapshotId, lead: int) -> Record:
        """The first snapshot from `next_to_replicate` on. If the job pauses short of that, its newest."""
        patience_s = _PATIENCE_S * lead
        with self._changed:
            while self._newest < next_to_replicate and not self._stopping.is_set():
                if self._newest >= reached and time.monotonic() - self._newest_at > patience_s:
                    next_to_replicate = self._newest
                else:
                    self._changed.wait(patience_s or None)
        while not self._stopping.is_set():
            record = keeper.calls.hold(Purpose.REPLICA, self._rank, next_to_replicate)
            if record:
                return keeper.sealed(Purpose.REPLICA, record.key)
            self._stopping.wait(_PATIENCE_S)  # it has just made room for the next
        raise gone(self._rank)

    def _exchange(self, keeper: Client, record: Record, outgoing: Link, incoming: list[Link]) -> bool:
        keeper.calls.name_chunks(record.key)
        with transfer.meanwhile(lambda: transfer.send(outgoing, keeper.arena, record), self._links):
            problems = {link.rank: transfer.receive(link, keeper, is_replica=True) for link in incoming}
        for rank, problem in problems.items():
            if problem:
                self._warn(
                    problem[:12],
                    f"A replica of rank {rank} is not kept, so the loss of its node may lose steps: {problem}.",
                )
        return not any(problems.values())


def _judge(
    reports: list[tuple[SnapshotId, SnapshotId, bool]], lead: int
) -> tuple[SnapshotId | None, SnapshotId, int]:
    """The snapshot that now has its replicas, the least snapshot for the next round, and by how many steps to aim beyond that.

    Ranks that step quicker than they can agree have dropped a snapshot by the time it is chosen. The lead
    makes them choose one that is still to come.
    """
    sent = {snapshot_id for snapshot_id, _, _ in reports}
    last = max(sent)
    reached = max(last._replace(step=last.step + 1), *(newest for _, newest, _ in reports))
    if len(sent) > 1:
        return None, reached, min(2 * lead + 1, _LONGEST_LEAD)
    return last if all(is_kept for _, _, is_kept in reports) else None, reached, lead * 3 // 4
