"""Which pairs of ranks to test, so that the time does not grow with the number of nodes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hf_dist_npu._checks.links import Judge, Link, Member, Pair, best_of

RETESTS = 4  # noise only ever slows, so a suspect is measured again and keeps its best
_ROUNDS = 3
_ALL_NODE_PAIRS = [[(0, 1), (2, 3)], [(0, 2), (1, 3)], [(0, 3), (1, 2)]]  # three rounds cover four nodes
_ALL_RANK_PAIRS_UP_TO = 16


def ranks_by_node(members: Iterable[Member]) -> dict[int, list[int]]:
    nodes = defaultdict(list)
    for member in members:
        nodes[member.node].append(member.rank)
    return dict(nodes)


class Survey:
    """`measure` tests pairs side by side. Every rank runs the same survey on the same figures."""

    def __init__(
        self, members: Sequence[Member], judge: Judge, measure: Callable[[list[Pair]], list[Link]]
    ) -> None:
        self.links: dict[Pair, Link] = {}
        self.rounds = 0
        self._members = members
        self._nodes = ranks_by_node(members)
        self._judge = judge
        self._measure = measure
        self._tries: dict[Pair, list[Link]] = defaultdict(list)

    def within_nodes(self, *, quick: bool) -> None:
        """A ring gives each rank two links, which is enough to tell a slow rank from a slow link."""
        pairs: list[Pair] = []
        for ranks in self._nodes.values():
            ring = quick and len(ranks) > 3
            pairs += itertools.pairwise([*ranks, ranks[0]]) if ring else itertools.combinations(ranks, 2)
        self._test(pairs)

    def between_nodes(self) -> None:
        for number in range(_ROUNDS):
            if node_pairs := self._round(number):
                self.rounds += 1
                self._test([pair for a, b in node_pairs for pair in self._rank_pairs(a, b)])

    def _round(self, number: int) -> list[Pair]:
        nodes = list(self._nodes)
        if len(nodes) <= 4:
            return [(nodes[a], nodes[b]) for a, b in _ALL_NODE_PAIRS[number] if b < len(nodes)]
        if number == 0:
            return list(zip(nodes[::2], nodes[1::2], strict=False))
        sound = self._verdicts()
        good = {node for pair in sound if sound[pair] for node in pair}
        meetings = Counter(node for pair in sound for node in pair)
        free = [node for node in nodes if node in good]
        pairs, unmatched = [], []
        for suspect in sorted(set(nodes) - good, key=lambda node: (meetings[node], node)):
            partner = next((node for node in free if frozenset((suspect, node)) not in sound), None)
            if partner is None:
                unmatched.append(suspect)
            else:
                free.remove(partner)
                pairs.append((suspect, partner))
        # Neighbours tend to share a switch, so good nodes that are not needed try the paths between switches.
        return pairs + _across(unmatched) + (_across(free) if number == 1 else [])

    def _verdicts(self) -> dict[frozenset[int], bool]:
        """For each pair of nodes that has met, whether all went well."""
        slow = self._judge.slow_links(self.links.values())
        sound: dict[frozenset[int], bool] = {}
        for link in self.links.values():
            if link.between_nodes:
                nodes = frozenset(link.nodes)
                sound[nodes] = sound.get(nodes, True) and link not in slow
        return sound

    def _rank_pairs(self, a: int, b: int) -> Iterable[Pair]:
        fewer, more = sorted((self._nodes[a], self._nodes[b]), key=len)
        if len(self._nodes) <= 4 and len(self._members) <= _ALL_RANK_PAIRS_UP_TO:
            return itertools.product(fewer, more)
        return zip(itertools.cycle(fewer), more)

    def _test(self, pairs: Iterable[Pair]) -> None:
        todo = [(min(pair), max(pair)) for pair in pairs]
        for _ in range(1 + RETESTS):
            for step in self._steps(todo):
                for new in self._measure(step):
                    self._tries[new.ranks].append(new)
                    self.links[new.ranks] = best_of(self._tries[new.ranks])
            # One noisy try must not clear a link that more tries would show to be slow.
            slow = self._judge.slow_links([replace(link, noise=0.0) for link in self.links.values()])
            if not (todo := [link.ranks for link in slow if len(self._tries[link.ranks]) <= RETESTS]):
                break

    def _steps(self, pairs: Iterable[Pair]) -> Iterable[list[Pair]]:
        """A node has one pair at work in a step, since its ranks may share a bus or an adapter."""
        steps = defaultdict(list)
        taken: dict[int, set[int]] = defaultdict(set)
        for pair in pairs:
            a, b = (taken[self._members[rank].node] for rank in pair)
            step = next(step for step in itertools.count() if step not in a and step not in b)
            a.add(step)
            b.add(step)
            steps[step].append(pair)
        return steps.values()


def _across(nodes: Sequence[int]) -> list[Pair]:
    half = len(nodes) // 2
    return list(zip(nodes[:half], nodes[half:], strict=False))
