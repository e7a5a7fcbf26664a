"""Who runs and who waits. Pure: the wait list brings the facts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Candidate:
    """A launcher that waits for a place."""

    ticket: int
    host: str
    ranks: int
    restarts: int
    hosts_store: bool = False
    node_rank: int | None = None  # in a static job, the only place that it can take
    last_node_rank: int | None = None  # its place in the round before
    name: str = ""
    shunned: list[str] = field(default_factory=list, hash=False)  # as in `Standing`
    memory: dict[str, Any] | None = field(default=None, hash=False)


def best_informed(waiting: Sequence[Candidate]) -> Candidate:
    return max(waiting, key=lambda c: (c.restarts, c.last_node_rank is not None))


def choose(waiting: Sequence[Candidate], ready: Collection[int], least: int, most: int) -> list[Candidate]:
    """The next round's nodes in order, or none if there are too few. `ready` holds tickets.

    A node that ran keeps its place, and its number where it can, for the sake of what it has in memory.
    One that is shunned comes after every spare.
    """
    shunned = best_informed(waiting).shunned if waiting else []
    queue = sorted(
        waiting,
        key=lambda c: (
            c.name in shunned,
            c.last_node_rank is None,
            not c.hosts_store,
            c.ticket not in ready,
            c.ticket,
        ),
    )
    fixed = {c.node_rank: c for c in reversed(queue) if c.node_rank is not None}
    if fixed:
        return [fixed[node] for node in range(most)] if fixed.keys() >= set(range(most)) else []
    chosen = queue[:most]
    if len(chosen) < least:
        return []
    kept = {
        c.last_node_rank: c for c in chosen if c.last_node_rank is not None and c.last_node_rank < len(chosen)
    }
    rest = [c for c in chosen if c.last_node_rank not in kept]
    others = iter(sorted(rest, key=lambda c: (not c.hosts_store, c.host, c.ticket)))
    return [kept[node] if node in kept else next(others) for node in range(len(chosen))]


def shortfall(waiting: Sequence[Candidate], least: int) -> str:
    taken = {candidate.node_rank for candidate in waiting}
    if None in taken:
        return f"{len(waiting)} of {least} nodes came"
    missing = [str(node) for node in range(least) if node not in taken]
    more = f" and {len(missing) - 8} more" if len(missing) > 8 else ""
    return f"no launcher came with --node-rank {', '.join(missing[:8])}{more}"
