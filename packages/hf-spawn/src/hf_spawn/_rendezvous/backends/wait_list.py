"""Where launchers wait for one round, in a store that can compare and set.

Each takes a ticket and beats. One of them, the leader, holds a lease and alone reads everyone's keys. When
the round before is over and enough nodes are there, it calls the roll, so that a launcher that has died or
fallen ill while waiting gets no place. Then it closes the wait list, and whoever is left goes on to the next.
"""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from hf_spawn._rendezvous import spares
from hf_spawn._rendezvous.base import RendezvousConfig
from hf_spawn._rendezvous.round_store import pack
from hf_spawn._rendezvous.spares import Candidate

_DUPLICATE_AFTER_S = 2.0  # a launcher that is being replaced may overlap with its successor for a moment
_LEFT = "left"


@dataclass(frozen=True)
class Outcome:
    """How a wait list closed. No nodes: the job is over."""

    round_id: str = ""
    nodes: int = 0
    world_size: int = 0
    restarts: int = 0
    memory: dict[str, Any] | None = None
    kept: Sequence[str] = ()


@dataclass(frozen=True)
class Lease:
    """What the leader tells those who wait."""

    ticket: int = 0
    count: int = 0
    blocked: bool = False  # nodes of the round before are still busy
    roll_call: str = ""
    problem: str = ""


def within(store: Any, prefix: object) -> Any:
    from torch.distributed import PrefixStore

    return PrefixStore(str(prefix), store)


def outcome_of(store: Any, number: int) -> Outcome | None:
    key = f"lobby/{number}/outcome"
    return Outcome(**json.loads(store.get(key))) if store.check([key]) else None


def close(store: Any, number: int, outcome: Outcome) -> None:
    """The first outcome holds."""
    store.compare_set(f"lobby/{number}/outcome", "", json.dumps(asdict(outcome)))
    store.set("newest", str(number))


def first_open(store: Any) -> int:
    number = int(store.compare_set("newest", "", "0"))
    while outcome_of(store, number):
        number += 1
    return number


class _Pulses:
    """When each of several values last changed."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._seen: dict[object, tuple[object, float]] = {}

    def changed_at(self, key: object, value: object) -> float:
        if key not in self._seen or self._seen[key][0] != value:
            self._seen[key] = (value, self._clock())
        return self._seen[key][1]

    def silent_s(self, key: object, value: object) -> float:
        return -self.changed_at(key, value) + self._clock()


class WaitList:
    def __init__(
        self, store: Any, number: int, me: Candidate, config: RendezvousConfig, clock: Callable[[], float]
    ) -> None:
        self.before = (number and outcome_of(store, number - 1)) or Outcome()
        self._keys = within(store, f"lobby/{number}")
        self.me = replace(me, ticket=self._keys.add("tickets", 1))
        self._config = config
        self._pulses = _Pulses(clock)
        self._leader = _Leader(store, number, self.before, config, clock)
        self._beats = 0
        self._keys.set(f"beat/{self.me.ticket}", "0 ")
        self._keys.set(f"ticket/{self.me.ticket}", json.dumps(asdict(self.me)))

    def look(self, answered: str) -> Lease:
        """Beat, with the last roll call that we have answered, and do the leader's work if it is ours."""
        self._beats += 1
        self._keys.set(f"beat/{self.me.ticket}", f"{self._beats} {answered}")
        text = self._keys.compare_set("lease", "", json.dumps(asdict(Lease()))).decode()
        lease = Lease(**json.loads(text))
        lapsed = self._pulses.silent_s("lease", text) > self._config.lost_after_s
        if lapsed and lease.ticket != self.me.ticket:
            self._keys.set(f"beat/{lease.ticket}", _LEFT)
        # The store's host outlives the others in any case, so it does not wait for the lease to lapse.
        if lapsed or lease.ticket in (0, self.me.ticket) or (self.me.hosts_store and self._beats == 1):
            ours = replace(self._leader.look(), ticket=self.me.ticket, count=self._beats)
            lease = Lease(**json.loads(self._keys.compare_set("lease", text, json.dumps(asdict(ours)))))
        return lease

    def duplicate_rank(self) -> str | None:
        """The host of a living launcher that was here first with our node rank."""
        key = f"twin/{self.me.ticket}"
        return self._keys.get(key).decode() if self._keys.check([key]) else None

    def leave(self) -> None:
        self._keys.set(f"beat/{self.me.ticket}", _LEFT)
        text = self._keys.compare_set("lease", "", json.dumps(asdict(Lease()))).decode()
        if json.loads(text)["ticket"] == self.me.ticket:
            self._keys.compare_set("lease", text, json.dumps(asdict(Lease())))


class _Leader:
    def __init__(
        self, store: Any, number: int, before: Outcome, config: RendezvousConfig, clock: Callable[[], float]
    ) -> None:
        self._store = store
        self._number = number
        self._keys = within(store, f"lobby/{number}")
        self._last_round = within(store, before.round_id)
        self._awaited = set(range(before.nodes))
        self._config = config
        self._clock = clock
        self._pulses = _Pulses(clock)
        self._candidates: dict[int, Candidate] = {}
        self._enough_at: float | None = None
        self._roll_call = ""

    def look(self) -> Lease:
        config, beats = self._config, self._living()
        waiting = [self._candidates[ticket] for ticket in beats]
        if self._is_blocked():
            return Lease(blocked=True)
        self._refuse_duplicate_ranks(beats)
        ready = {
            ticket for ticket, beat in beats.items() if self._roll_call and beat.endswith(self._roll_call)
        }
        chosen = spares.choose(waiting, ready, config.min_nodes, config.max_nodes)
        if not chosen:
            self._enough_at, self._roll_call = None, ""
            return Lease(problem=spares.shortfall(waiting, config.min_nodes))
        if self._enough_at is None:
            self._enough_at = self._clock()
        more_may_come = len(chosen) < config.max_nodes and any(c.last_node_rank is None for c in chosen)
        if not more_may_come or self._clock() - self._enough_at >= config.last_call_s:
            self._roll_call = self._roll_call or uuid.uuid4().hex
        if all(candidate.ticket in ready for candidate in chosen):
            self._seat(chosen, spares.best_informed(waiting))
        return Lease(roll_call=self._roll_call)

    def _living(self) -> dict[int, str]:
        """Beats by ticket."""
        for ticket in range(1, self._keys.add("tickets", 0) + 1):
            if ticket not in self._candidates and self._keys.check([f"ticket/{ticket}"]):
                self._candidates[ticket] = Candidate(**json.loads(self._keys.get(f"ticket/{ticket}")))
        beats = self._keys.multi_get([f"beat/{ticket}" for ticket in self._candidates])
        return {
            ticket: beat
            for ticket, beat in zip(self._candidates, map(bytes.decode, beats), strict=True)
            if beat != _LEFT and self._pulses.silent_s(ticket, beat) <= self._config.lost_after_s
        }

    def _is_blocked(self) -> bool:
        """Each node of the round before must be back, or gone. One that was only silent may yet turn up."""
        self._awaited -= {candidate.last_node_rank for candidate in self._candidates.values()}
        self._awaited = {node for node in self._awaited if not self._last_round.check([f"gone/{node}"])}
        silences = [
            self._pulses.silent_s(("ran", node), self._last_round.add(f"beat/{node}", 0))
            for node in self._awaited
        ]
        return any(silent_s <= self._config.lost_after_s for silent_s in silences)

    def _refuse_duplicate_ranks(self, beats: dict[int, str]) -> None:
        holders: dict[int, Candidate] = {}
        for ticket in sorted(beats, key=lambda t: (self._candidates[t].last_node_rank is None, t)):
            if (node_rank := self._candidates[ticket].node_rank) is None:
                continue
            first = holders.setdefault(node_rank, self._candidates[ticket])
            if first.ticket != ticket:
                met_at = self._pulses.changed_at(("duplicate", ticket), first.ticket)
                if self._pulses.changed_at(first.ticket, beats[first.ticket]) > met_at + _DUPLICATE_AFTER_S:
                    self._keys.set(f"twin/{ticket}", first.host)

    def _seat(self, chosen: list[Candidate], informed: Candidate) -> None:
        round_id, first_rank = uuid.uuid4().hex, 0
        keys = within(self._store, round_id)
        for node, candidate in enumerate(chosen):
            keys.set(f"member/{node}", pack({"host": candidate.host}))
            keys.set(f"place/{candidate.ticket}", json.dumps([node, first_rank]))
            first_rank += candidate.ranks
        kept = [candidate.name for candidate in chosen if candidate.name in informed.shunned]
        outcome = Outcome(round_id, len(chosen), first_rank, informed.restarts, informed.memory, kept)
        close(self._store, self._number, outcome)
