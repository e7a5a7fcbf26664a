"""Ranks, the links between them, and what counts as slow."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Pair = tuple[int, int]
_LATENCY_NOISE_S = 0.001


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

    @property
    def between_nodes(self) -> bool:
        return self.nodes[0] != self.nodes[1]

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("ranks", "between_nodes", "latency_s", "bandwidth_gb_s")}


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

    def falls_short(self, speed: float, reference: float | None) -> bool:
        return reference is not None and speed * self.tolerance < reference

    def slow_links(self, links: Collection[Link]) -> dict[Link, str]:
        """Each with its evidence."""
        slow = {}
        for between_nodes in (False, True):
            if not (alike := [link for link in links if link.between_nodes == between_nodes]):
                continue
            speeds = by_nodes(alike, lambda link: link.bandwidth_gb_s)
            expected = self.expected.bandwidth_gb_s(between_nodes)
            bandwidth, words = self._reference(speeds, expected)
            # Two bad nodes of four spoil five links of six, and so the quartile. Noise only ever slows.
            if between_nodes and not expected and self.falls_short(bandwidth, max(speeds)):
                bandwidth, words = max(speeds), "the fastest reach"
            latency_s = 1 / typical(by_nodes(alike, lambda link: 1 / link.latency_s))
            for link in alike:
                if self.falls_short(link.bandwidth_gb_s, bandwidth):
                    slow[link] = f"{link.bandwidth_gb_s:.3g} GB/s where {words} {bandwidth:.3g}"
                elif link.latency_s > latency_s * self.tolerance + _LATENCY_NOISE_S:
                    slow[link] = f"{link.latency_s * 1e6:.0f} us where others take {latency_s * 1e6:.0f}"
        return slow

    def slow_ranks(self, gflops: Sequence[float]) -> dict[int, str]:
        reference, words = self._reference(gflops, self.expected.gflops)
        return {
            rank: f"{speed:.0f} GFLOPS where {words} {reference:.0f}"
            for rank, speed in enumerate(gflops)
            if self.falls_short(speed, reference)
        }

    def _reference(self, speeds: Sequence[float], expected: float | None) -> tuple[float, str]:
        """Where most fall short of what is expected, that is one finding, and the worst still stand out."""
        usual = typical(speeds)
        if expected and usual < expected and not self.falls_short(usual, expected):
            return expected, "the expected speed is"
        return usual, "others reach"
