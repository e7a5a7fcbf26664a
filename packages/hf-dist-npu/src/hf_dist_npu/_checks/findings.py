"""Naming the node, device or link that explains the measurements."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hf_dist_npu._checks.links import Judge, Link, Member, by_nodes, typical
from hf_dist_npu._checks.pairing import ranks_by_node

Finding = dict[str, Any]
_MOST_NAMED = 4


@dataclass(frozen=True)
class Product:
    """How a rank did at matrix products."""

    platform: str  # other chips or libraries may add in another order, and so round differently
    digests: tuple[str, ...]  # of one product, computed several times
    is_exact: bool  # another product, of small whole numbers, has only one right answer


def _finding(kind: str, ranks: Iterable[int], message: str, node: int | None = None) -> Finding:
    return {"kind": kind, "ranks": list(ranks), "node": node, "message": message}


def slowness(
    members: Sequence[Member],
    links: Sequence[Link],
    gflops: Sequence[float],
    judge: Judge,
    noises: Sequence[float] = (),
) -> list[Finding]:
    found = list(_slow_everywhere(links, gflops, judge))
    for rank, evidence in judge.slow_ranks(gflops, noises).items():
        found.append(_finding("device", [rank], f"slow device: {members[rank]}: {evidence}"))
    for between_nodes in (False, True):
        alike = [link for link in links if link.between_nodes == between_nodes]
        slow = judge.slow_links(alike)
        good = {rank for link in alike if link not in slow for rank in link.ranks}
        culprits = _culprits(slow, good)
        where = "to other nodes" if between_nodes else "within its node"
        for node, ranks in ranks_by_node(members).items():
            whole = between_nodes and all(rank in culprits for rank in ranks)
            for named in [ranks] if whole else [[rank] for rank in ranks if rank in culprits]:
                own = [link for rank in named for link in culprits[rank]]
                name = (
                    f"node: node {node} ({members[ranks[0]].host})"
                    if whole
                    else f"device: {members[named[0]]}"
                )
                message = f"slow {name}: all {len(own)} links {where} are slow, such as {slow[own[0]]}"
                found.append(_finding("device", named, message, node if whole else None))
        for link, evidence in slow.items():
            # A culprit explains a link, unless its partner has never been seen to be fast either.
            rest = {rank for rank in link.ranks if rank not in culprits}
            if len(rest) == 2 or not rest <= good:
                names = " and ".join(str(members[rank]) for rank in link.ranks)
                found.append(_finding("link", link.ranks, f"slow link: {names}: {evidence}"))
    return found


def _culprits(slow: Iterable[Link], good: set[int]) -> dict[int, list[Link]]:
    """Ranks that are slow with two or more partners and fast with none. One partner must be known as good."""
    suspects = defaultdict(list)
    for link in slow:
        for rank in set(link.ranks) - good:
            suspects[rank].append(link)
    return {
        rank: own
        for rank, own in suspects.items()
        if len(own) > 1 and any(good.intersection(link.ranks) for link in own)
    }


def _slow_everywhere(links: Sequence[Link], gflops: Sequence[float], judge: Judge) -> Iterator[Finding]:
    expected = judge.expected
    devices: dict[tuple[int, ...], float] = {(rank,): speed for rank, speed in enumerate(gflops)}
    kinds = [("devices", "GFLOPS", devices, gflops, expected.gflops)]
    for between_nodes, name in ((False, "links within nodes"), (True, "links between nodes")):
        alike = [link for link in links if link.between_nodes == between_nodes]
        speeds: dict[tuple[int, ...], float] = {link.ranks: link.bandwidth_gb_s for link in alike}
        sample = by_nodes(alike, lambda link: link.bandwidth_gb_s)
        kinds.append((name, "GB/s", speeds, sample, expected.bandwidth_gb_s(between_nodes)))
    for name, unit, speeds, sample_speeds, wanted in kinds:
        if speeds and judge.falls_short(usual := typical(sample_speeds), wanted):
            short = [ranks for ranks, speed in speeds.items() if judge.falls_short(speed, wanted)]
            style = ".0f" if unit == "GFLOPS" else ".3g"
            message = (
                f"slow cluster: {len(short)} of {len(speeds)} {name} fall short: "
                f"{usual:{style}} {unit} is usual, and {wanted:{style}} is expected from {expected.source}"
            )
            yield _finding("cluster", sorted({rank for ranks in short for rank in ranks}), message)


def corruption(members: Sequence[Member], products: Sequence[Product]) -> list[Finding]:
    found = []

    def add(ranks: Sequence[int], evidence: str) -> None:
        names = ", ".join(str(members[rank]) for rank in ranks[:_MOST_NAMED])
        more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
        found.append(_finding("corruption", ranks, f"wrong arithmetic: {names}{more}: {evidence}"))

    voters: dict[str, dict[int, str]] = defaultdict(dict)
    for rank, product in enumerate(products):
        if not product.is_exact:
            add([rank], "a matrix product of whole numbers is wrong")
        elif len(set(product.digests)) > 1:
            add([rank], "a matrix product gives other bits when it is repeated")
        else:
            voters[product.platform][rank] = product.digests[0]
    for votes in voters.values():
        winner, count = Counter(votes.values()).most_common(1)[0]
        if 2 * count <= len(votes):
            add(list(votes), "a matrix product gives different bits, and no majority says which are right")
            continue
        for rank, digest in votes.items():
            if digest != winner:
                add([rank], f"a matrix product gives other bits than on the {count} ranks that agree")
    return found
