"""The kernel's two spellings of a set of CPUs or nodes: `0-3,8` and `00000000,0000010f`."""

from collections.abc import Iterable
from itertools import groupby

_MAX_ID = 1 << 16


def parse_list(text: str) -> frozenset[int]:
    ids: set[int] = set()
    for part in text.replace(",", " ").split():
        first, dash, last = part.partition("-")
        low, high = int(first), int(last if dash else first)
        if not low <= high < _MAX_ID:
            raise ValueError(f"{part} is no range of ids")
        ids.update(range(low, high + 1))
    return frozenset(ids)


def parse_mask(text: str) -> frozenset[int]:
    mask = int(text.replace(",", ""), 16)
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def format_list(ids: Iterable[int]) -> str:
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ids))), lambda pair: pair[1] - pair[0]):
        run = [value for _, value in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ",".join(parts) or "none"
