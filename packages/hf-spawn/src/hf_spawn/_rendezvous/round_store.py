"""What the nodes of one round tell each other through the store.

In a tick a node makes a fixed number of calls, and only one node reads what all have written, so the
store's load grows linearly. Only calls that every backend's store has are used: etcd's cannot compare and set.
"""

import json
import time
import zlib
from collections.abc import Callable
from itertools import islice
from typing import Any, get_args

from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import NodeResult, RankExit
from hf_spawn._rendezvous.clock import AwakeClock


def pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


class RoundStore:
    def __init__(
        self, store: Any, node: int, nodes: int, lost_after_s: float, clock: Callable[[], float] | None = None
    ) -> None:
        self.node = node
        self.nodes = nodes
        self._store = store
        self._lost_after_s = lost_after_s
        self._clock = clock or AwakeClock()
        self._gone: set[int] = set()
        self._beats: dict[int, tuple[int, float]] = {}  # of the watched nodes: the count, and since when
        self._span = 1
        self._counts: dict[str, int] = {}
        self._heard: set[NodeEvent] = set()
        self._sharing: list[int] = []
        self._results: list[dict[str, Any]] = []

    def announce(self, event: NodeEvent) -> None:
        """Each kind of event is kept once, however many nodes tell it."""
        if not self._store.check([f"news/{event}"]):
            self._store.set(f"news/{event}", str(self._store.add("order", 1)))
        self._store.add("news", 1)

    def events(self) -> list[NodeEvent]:
        """What has not been returned before, oldest first."""
        if not self._has_grown("news"):
            return []
        new = [e for e in get_args(NodeEvent) if e not in self._heard and self._store.check([f"news/{e}"])]
        self._heard.update(new)
        return sorted(new, key=lambda event: int(self._store.get(f"news/{event}")))

    def share(self, summary: object) -> None:
        self._store.set(f"summary/{self.node}", pack(summary))

    def summaries(self) -> dict[int, Any]:
        if len(self._sharing) < self.nodes - 1:
            known = set(self._sharing)
            others = (node for node in range(self.nodes) if node != self.node)
            self._sharing = [n for n in others if n in known or self._store.check([f"summary/{n}"])]
        found = self._store.multi_get([f"summary/{node}" for node in self._sharing]) if self._sharing else []
        return dict(zip(self._sharing, map(unpack, found), strict=True))

    def publish(self, view: object) -> None:
        self._store.set("view", pack(view))
        self._store.add("views", 1)

    def new_view(self) -> Any:
        return unpack(self._store.get("view")) if self._has_grown("views") else None

    def hand_in(self, result: dict[str, Any]) -> None:
        self._store.set(f"result/{self.node}", pack(result))
        if any(rank_exit.who is None for rank_exit in NodeResult.from_json(result).exits):
            self.announce("failed")

    def results_to_judge(self) -> list[dict[str, Any]] | None:
        """Every node's result, once all are in, on the lowest node that is still there."""
        if not all(map(self.is_gone, reversed(range(self.node)))):
            return None
        for node in range(len(self._results), self.nodes):
            if self._store.check([f"result/{node}"]):
                self._results.append(unpack(self._store.get(f"result/{node}")))
            elif self.is_gone(node):
                self._results.append(unpack(self._store.get(f"gone/{node}")))
            else:
                return None
        return self._results

    def give_verdict(self, verdict: object) -> None:
        # A judge that was given up for lost has a successor, unless it has given that one up too.
        replaced = self.is_gone(self.node) and not all(map(self.is_gone, range(self.node, self.nodes)))
        if not replaced and not self._store.check(["verdict"]):
            self._store.set("verdict", pack(verdict))

    def verdict(self) -> Any:
        return unpack(self._store.get("verdict")) if self._store.check(["verdict"]) else None

    def beat(self) -> None:
        """Show that we live, and watch the next node in the ring. Behind silent nodes, watch further."""
        self._store.add(f"beat/{self.node}", 1)
        now = self._clock()
        ring = ((self.node + step) % self.nodes for step in range(1, self.nodes))
        earlier, self._beats = self._beats, {}
        for node in islice((node for node in ring if not self.is_gone(node)), self._span):
            count = self._store.add(f"beat/{node}", 0)
            earlier_count, since = earlier.get(node, (count, now))
            if count != earlier_count:
                self._beats[node] = (count, now)
                self._span = len(self._beats)
                return
            self._beats[node] = (count, since)
            if now - since > self._lost_after_s:
                self.give_up(node, f"was lost: no heartbeat for {self._lost_after_s:g} s")
        self._span = min(2 * self._span, self.nodes)

    def give_up(self, node: int, what_happened: str) -> None:
        """A result that the node has handed in still holds."""
        host = unpack(self._store.get(f"member/{node}"))["host"]
        loss = RankExit("lost", None, f"node {node} (host {host}) {what_happened}", time.time(), host=host)
        if not self._store.check([f"result/{node}"]):
            self.announce("failed")
        self._store.set(f"gone/{node}", pack(NodeResult([loss]).to_json()))
        if self._store.add(f"given-up/{node}", 1) == 1:
            self._store.add("gone", 1)

    def is_gone(self, node: int) -> bool:
        if node not in self._gone and self._store.check([f"gone/{node}"]):
            self._gone.add(node)
        return node in self._gone

    def sign_off(self) -> None:
        self._store.add("signed-off", 1)

    def all_signed_off(self) -> bool:
        return bool(self._store.add("signed-off", 0) + self._store.add("gone", 0) >= self.nodes)

    def _has_grown(self, counter: str) -> bool:
        before, self._counts[counter] = self._counts.get(counter, 0), self._store.add(counter, 0)
        return self._counts[counter] != before
