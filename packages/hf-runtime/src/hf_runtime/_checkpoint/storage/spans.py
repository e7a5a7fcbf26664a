"""Fills buffers from a file in a store: each block that they need is fetched once, and several at a time."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from hf_runtime._checkpoint.storage.checksums import BLOCK_BYTES, CheckedEntry

_BLOCKS_IN_A_REQUEST = 32
_REQUESTS_AT_ONCE = 6


class Span(Protocol):
    """Some bytes of a file, and where they go."""

    file: str
    start: int
    end: int

    def take(self, data: memoryview, offset: int) -> None:
        """They come in order. `offset` counts from `start`."""


class Fetcher:
    def __init__(self, entry: CheckedEntry) -> None:
        self._entry = entry
        self._tables: dict[str, list[str]] = {}

    def fill(self, spans: Sequence[Span]) -> None:
        new = sorted({span.file for span in spans} - self._tables.keys())
        self._tables.update(zip(new, self._entry.storage.each(self._entry.table, new), strict=True))
        waiting, begun = deque(sorted(spans, key=lambda span: (span.file, span.start))), list[Span]()
        for file, start, data in self._fetched(list(_requests(waiting))):
            end = start + len(data)
            while waiting and waiting[0].file == file and waiting[0].start < end:
                begun.append(waiting.popleft())
            for span in begun:
                low = max(span.start, start)
                span.take(data[low - start : span.end - start], low - span.start)
            begun = [span for span in begun if span.end > end]

    def _fetched(self, requests: list[tuple[str, range]]) -> Iterator[tuple[str, int, memoryview]]:
        def fetch(file: str, blocks: range) -> tuple[str, int, memoryview]:
            data = self._entry.blocks(file, self._tables[file], blocks)
            return file, blocks.start * BLOCK_BYTES, memoryview(data)

        at_once = _REQUESTS_AT_ONCE if self._entry.storage.is_concurrent else 1
        with ThreadPoolExecutor(at_once, "hf-runtime-download") as pool:
            sent = (pool.submit(fetch, *request) for request in requests)
            ahead = deque(itertools.islice(sent, at_once))  # which bounds the memory
            while ahead:
                answer = ahead.popleft().result()
                ahead.extend(itertools.islice(sent, 1))
                yield answer


def _requests(ordered: Sequence[Span]) -> Iterator[tuple[str, range]]:
    runs: list[tuple[str, int, int]] = []
    for span in ordered:
        first, stop = span.start // BLOCK_BYTES, -(-span.end // BLOCK_BYTES)
        if runs and runs[-1][0] == span.file and first <= runs[-1][2]:
            _, first, earlier_stop = runs.pop()
            stop = max(stop, earlier_stop)
        runs.append((span.file, first, stop))
    for file, first, stop in runs:
        for at in range(first, stop, _BLOCKS_IN_A_REQUEST):
            yield file, range(at, min(at + _BLOCKS_IN_A_REQUEST, stop))
