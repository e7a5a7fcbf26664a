"""Each file's size and checksum: XXH3, or CRC-32 in version 1."""

import contextlib
import io
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, Any

import xxhash

from hf_runtime._checkpoint.storage.base import Entry

_CHUNK_BYTES = 1 << 20

Checksums = dict[str, dict[str, int | str]]


class _Hashing(io.IOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.hash, self.tell = stream, xxhash.xxh3_64(), stream.tell  # type: ignore[method-assign]

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _CHUNK_BYTES):  # hashed while the write has it in the cache
            self._stream.write(chunk := view[start : start + _CHUNK_BYTES])
            self.hash.update(chunk)
        return len(view)


@contextlib.contextmanager
def sealing(entry: Entry, file: str, sealed: Checksums) -> Iterator[Any]:
    """A new file, whose checksum is added to `sealed`. That saves reading it back."""
    with entry.open_write(file) as stream:
        yield (hashing := _Hashing(stream))
        sealed[file] = {"bytes": stream.tell(), "xxh3": hashing.hash.hexdigest()}


def verify(entry: Entry, file: str, expected: Mapping[str, Any], *, size_only: bool) -> None:
    """Raises `OSError` or `ValueError` unless the file is as it was sealed."""
    kind, crc, hashed = "xxh3" if "xxh3" in expected else "crc32", 0, xxhash.xxh3_64()
    with entry.open_read(file) as stream:
        while not size_only and (chunk := stream.read(_CHUNK_BYTES)):
            if kind == "crc32":
                crc = zlib.crc32(chunk, crc)
            else:
                hashed.update(chunk)
        is_whole = stream.seek(0, io.SEEK_END) == expected["bytes"]
    if not is_whole or not (
        size_only or expected.get(kind) == (hashed.hexdigest() if kind == "xxh3" else crc)
    ):
        raise ValueError(f"{file} has changed or been cut short since it was written")
