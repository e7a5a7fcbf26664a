"""The links of a report as a grid: by pair of ranks in a small job, and by node in a large one."""

import statistics
from collections import defaultdict
from typing import Any

from hf_dist_npu._checks.links import Pair, typical

_COLUMNS = 16
# From slow to fast, in the terminal's 256 colours: red, orange, yellow, and two blues.
_COLOURS = [(0.4, 196), (0.6, 208), (0.8, 220), (0.95, 153), (float("inf"), 75)]


def draw(report: dict[str, Any], *, colour: bool) -> list[str]:
    def row(label: int, shares: list[float | None]) -> str:
        return f"{label:>10} " + "".join(_cell(share, colour) for share in shares)

    def heading(count: int) -> str:
        return " " * 11 + "".join(f"{column:>4}" for column in range(count))

    shares, ranks = _shares(report), range(len(report["devices"]))
    scale = "in % of the expected or usual bandwidth"
    if len(ranks) <= _COLUMNS:
        rows = [row(a, [shares.get((min(a, b), max(a, b))) for b in ranks]) for a in ranks]
        return [f"      links by rank, {scale}:", heading(len(ranks)), *rows]
    # A slow node drags down one link of each partner, which the median leaves out.
    by_rank = defaultdict(list)
    for link in report["links"]:
        for rank in link["ranks"]:
            by_rank[rank, link["between_nodes"]].append(shares[tuple(link["ranks"])])
    by_node = defaultdict(list)
    for (rank, _), own in by_rank.items():
        by_node[report["devices"][rank]["node"]].append(statistics.median_high(own))
    cells = [min(by_node[node], default=None) for node in range(max(by_node) + 1)]
    rows = [row(first, cells[first : first + _COLUMNS]) for first in range(0, len(cells), _COLUMNS)]
    return [f"      each node's slowest rank, {scale}:", heading(min(len(cells), _COLUMNS)), *rows]


def _shares(report: dict[str, Any]) -> dict[Pair, float]:
    shares: dict[Pair, float] = {}
    for between_nodes, key in ((False, "within_node_gb_s"), (True, "between_nodes_gb_s")):
        alike = [link for link in report["links"] if link["between_nodes"] == between_nodes]
        if speeds := {tuple(link["ranks"]): link["bandwidth_gb_s"] for link in alike}:
            reference = max(report["expected"][key] or 0, typical(list(speeds.values())))
            shares |= {pair: speed / reference for pair, speed in speeds.items()}
    return shares


def _cell(share: float | None, colour: bool) -> str:
    if share is None:
        return "   ."
    text = f"{min(round(100 * share), 999):>4}"
    background = next(code for limit, code in _COLOURS if share < limit)
    return f"\x1b[38;5;16;48;5;{background}m{text}\x1b[0m" if colour else text
