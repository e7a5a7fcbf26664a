"""The keeper takes each snapshot's digests as soon as it is written, off the training step.

They tell later whether a byte has changed. The keeper does it, since a rank may die right after its snapshot.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import xxhash

from hf_runtime._checkpoint.memory.server.index import Chunk, Held

_THREADS = 16  # one for each rank of a node
_BUFFER_BYTES = 512 << 10  # fits a core's own cache


class Sealer:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)

    def seal(self, descriptor: int, snapshot: Held) -> None:
        self._threads.submit(self._seal, descriptor, snapshot)

    def _seal(self, descriptor: int, snapshot: Held) -> None:
        snapshot.layout_digest = xxhash.xxh3_128_digest(snapshot.layout)
        buffer = memoryview(bytearray(_BUFFER_BYTES))
        for chunk in snapshot.chunks.values():
            if chunk.users and chunk.digest is None:
                chunk.digest = b""  # so that the thread of a rank that shares it goes on to the next
                chunk.digest = _digest(descriptor, chunk, buffer)


def _digest(descriptor: int, chunk: Chunk, buffer: memoryview) -> bytes:
    """Read, not mapped: mapped pages would make the keeper the OOM killer's first choice."""
    hashed, end = xxhash.xxh3_128(), chunk.offset + chunk.size_bytes
    try:
        for start in range(chunk.offset, end, len(buffer)):
            part = buffer[: end - start]
            hashed.update(part[: os.preadv(descriptor, [part], start)])
    except OSError:  # as for a page with an uncorrectable error
        return b"unreadable"
    return hashed.digest()
