"""Ranks, the links between them, and what counts as slow."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Pair = tuple[int, int]
TOLERANCE = 2.5
_STEADY_TOLERANCE = 1.15  # far enough below 1.2 that what is a fifth slower does not slip through
_NOISE_WIDTHS = 3
_LATENCY_NOISE_S = 0.001
_PAIRS_OF_FOUR_NODES = 6


@dataclass(frozen=True)
class Member:
    rank: int
    node: int
    host: str
    device: str

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, {self.device})"


@dataclass(frozen=True)
class Link:
    ranks: Pair
    nodes: Pair
    latency_s: float
    bandwidth_gb_s: float
    noise: float = 0.0  # of the bandwidth

    @property
    def between_nodes(self) -> bool:
        return self.nodes[0] != self.nodes[1]

    def to_json(self) -> dict[str, Any]:
        keys = ("ranks", "between_nodes", "latency_s", "bandwidth_gb_s", "noise")
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class Expected:
    """What sound hardware reaches in our own tests. None where the source does not say."""

    source: str = ""
    backend: str | None = None
    gflops: float | None = None
    within_node_gb_s: float | None = None
    between_nodes_gb_s: float | None = None

    def bandwidth_gb_s(self, between_nodes: bool) -> float | None:
        return self.between_nodes_gb_s if between_nodes else self.within_node_gb_s


def typical(speeds: Sequence[float]) -> float:
    """The upper quartile. One slow rank of four spoils half of the links, and so the median."""
    return sorted(speeds)[len(speeds) * 3 // 4]


def noise_of(speeds: Sequence[float]) -> float:
    """How far the best lies above what a quarter reach. Noise only ever slows, so the best is the speed."""
    ranked = sorted(speeds, reverse=True)
    return ranked[0] / ranked[(len(ranked) + 2) // 4] - 1


def best_of(tries: Sequence[Link]) -> Link:
    """One link's measurements. Noise shows within each, and between them."""
    speeds = [each.bandwidth_gb_s for each in tries]
    noise = max(noise_of(speeds), statistics.median(each.noise for each in tries))
    return Link(tries[0].ranks, tries[0].nodes, min(each.latency_s for each in tries), max(speeds), noise)


def by_nodes(links: Iterable[Link], speed: Callable[[Link], float]) -> list[float]:
    """One figure for each pair of nodes, so that a bad node with many ranks does not set the standard."""
    speeds = defaultdict(list)
    for link in links:
        speeds[link.nodes].append(speed(link))
    return [typical(each) for each in speeds.values()]


@dataclass(frozen=True)
class Judge:
    tolerance: float
    expected: Expected
    by_noise: bool = False  # between peers, a gap within the tolerance counts too, unless noise explains it

    def falls_short(self, speed: float, reference: float | None) -> bool:
        return reference is not None and speed * self.tolerance < reference

    def slow_links(self, links: Collection[Link]) -> dict[Link, str]:
        """Each with its evidence."""
        slow: dict[Link, str] = {}
        for between_nodes in (False, True):
            if alike := [link for link in links if link.between_nodes == between_nodes]:
                slow |= self._slow_among(alike, between_nodes)
        return slow

    def _slow_among(self, alike: Sequence[Link], between_nodes: bool) -> dict[Link, str]:
        speeds = by_nodes(alike, lambda link: link.bandwidth_gb_s)
        expected = self.expected.bandwidth_gb_s(between_nodes)
        usual, words = typical(speeds), "others reach"
        usual_noise = statistics.median(link.noise for link in alike)
        # Two bad nodes of four spoil five links of six, and so the quartile. Among many, one may be lucky.
        lead = self._margin(usual_noise) if len(speeds) <= _PAIRS_OF_FOUR_NODES else self.tolerance
        if between_nodes and usual * lead < max(speeds) and not self.falls_short(usual, expected):
            usual, words = max(speeds), "the fastest reach"
        latency_s = 1 / typical(by_nodes(alike, lambda link: 1 / link.latency_s))
        slow, slightly = {}, []
        for link in alike:
            speed, noise = link.bandwidth_gb_s, max(link.noise, usual_noise)
            if expected and self._misses(speed, usual, expected):
                slow[link] = f"{speed:.3g} GB/s where the expected speed is {expected:.3g}"
            elif link.latency_s > latency_s * self.tolerance + _LATENCY_NOISE_S and not self.falls_short(
                speed, usual
            ):
                slow[link] = f"{link.latency_s * 1e6:.0f} us where others take {latency_s * 1e6:.0f}"
            elif speed * self._margin(noise, is_capped=between_nodes) < usual:
                slow[link] = f"{speed:.3g} GB/s where {words} {usual:.3g}{_share(speed, usual, noise)}"
                if not between_nodes and not self.falls_short(speed, usual):
                    slightly.append(link)
        # Paths within a node differ by design, so there a small gap counts only on all of a rank's links.
        good = {rank for link in alike if link not in slow for rank in link.ranks}
        for link in slightly:
            if good.issuperset(link.ranks):
                del slow[link]
        return slow

    def slow_ranks(self, gflops: Sequence[float], noises: Sequence[float] = ()) -> dict[int, str]:
        """Without `noises`, all that could be slow."""
        noises = noises or [0.0] * len(gflops)
        usual, usual_noise, expected = typical(gflops), statistics.median(noises), self.expected.gflops
        slow = {}
        for rank, speed in enumerate(gflops):
            noise = max(noises[rank], usual_noise)
            if expected and self._misses(speed, usual, expected):
                slow[rank] = f"{speed:.0f} GFLOPS where the expected speed is {expected:.0f}"
            elif speed * self._margin(noise) < usual:
                slow[rank] = f"{speed:.0f} GFLOPS where others reach {usual:.0f}{_share(speed, usual, noise)}"
        return slow

    def _margin(self, noise: float, *, is_capped: bool = True) -> float:
        """How many times slower than its peers is slow.

        A bad cable is erratic, so noise excuses only so much. Within a node, it is a busy host that is.
        """
        if not self.by_noise:
            return self.tolerance
        steady = max(_STEADY_TOLERANCE, 1 + _NOISE_WIDTHS * noise)
        return min(steady, self.tolerance) if is_capped else steady

    def _misses(self, speed: float, usual: float, expected: float) -> bool:
        """Where most fall short of what is expected, that is one finding, and the worst still stand out."""
        return (
            usual < expected and self.falls_short(speed, expected) and not self.falls_short(usual, expected)
        )


def _share(speed: float, usual: float, noise: float) -> str:
    return f" ({speed / usual:.0%}, with noise of {noise:.1%})"
