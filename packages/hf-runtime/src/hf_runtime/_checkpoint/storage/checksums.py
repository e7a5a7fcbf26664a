"""Each file's size and checksum: XXH3, or CRC-32 in version 1.

A file of tensors also ends in a table with the checksum of each block, so that a part can be checked by itself.
"""

import contextlib
import io
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

import xxhash

from hf_runtime._checkpoint.storage.base import Entry
from hf_runtime._errors import CheckpointError

BLOCK_BYTES = 1 << 18
_DIGEST_BYTES = 8
_CHUNK_BYTES = 1 << 23

Checksums = dict[str, dict[str, int | str]]


class DamagedError(CheckpointError):
    """A file is missing or has changed. A read that fails in any other way says nothing about the file."""


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError) as error:
        raise DamagedError(str(error)) from error


def _changed(file: str) -> DamagedError:
    return DamagedError(f"{file} has changed or been cut short since it was written")


class _Hashing(io.IOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._size, self._table = stream, 0, bytearray()
        self.hash, self._block = xxhash.xxh3_64(), xxhash.xxh3_64()
        self.facts: dict[str, int | str] = {}

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        view = rest = memoryview(data).cast("B")
        while rest:  # hashed while the write has it in the cache
            self._stream.write(chunk := rest[: BLOCK_BYTES - self._size % BLOCK_BYTES])
            self.hash.update(chunk)
            self._block.update(chunk)
            self._size, rest = self._size + len(chunk), rest[len(chunk) :]
            if not self._size % BLOCK_BYTES:
                self._table += self._block.digest()
                self._block.reset()
        return len(view)

    def write_table(self) -> None:
        table = bytes(self._table) + (self._block.digest() if self._size % BLOCK_BYTES else b"")
        self.facts = {"table_at": self._size, "table_xxh3": xxhash.xxh3_64_hexdigest(table)}
        self.write(table)


@contextlib.contextmanager
def sealing(entry: Entry, file: str, sealed: Checksums) -> Iterator[Any]:
    """A new file, whose checksum is added to `sealed`. That saves reading it back."""
    with entry.open_write(file) as stream:
        yield (hashing := _Hashing(stream))
        sealed[file] = {"bytes": hashing.tell(), "xxh3": hashing.hash.hexdigest(), **hashing.facts}


def verify(entry: Entry, file: str, expected: Mapping[str, Any], *, size_only: bool) -> None:
    """Raises `OSError` or `DamagedError` unless the file is as it was sealed."""
    kind, crc, hashed = "xxh3" if "xxh3" in expected else "crc32", 0, xxhash.xxh3_64()
    with entry.open_read(file) as stream:
        while not size_only and (chunk := stream.read(_CHUNK_BYTES)):
            if kind == "crc32":
                crc = zlib.crc32(chunk, crc)
            else:
                hashed.update(chunk)
        is_whole = stream.seek(0, io.SEEK_END) == expected["bytes"]
        if is_whole and not size_only and type(at := expected.get("table_at")) is int:
            stream.seek(max(at, 0))
            is_whole = xxhash.xxh3_64_hexdigest(stream.read()) == expected.get("table_xxh3")
    if not is_whole or not (
        size_only or expected.get(kind) == (hashed.hexdigest() if kind == "xxh3" else crc)
    ):
        raise _changed(file)


@dataclass(frozen=True)
class CheckedEntry(Entry):
    """Checks each byte as it is read, so that none is fetched twice. Its reads raise `DamagedError`."""

    sealed: Mapping[str, Mapping[str, Any]] = field(compare=False)

    def read(self, file: str) -> bytes:
        return self._checked(file, 0, None, [self.sealed[file].get("xxh3")], 0)

    def table(self, file: str) -> list[str]:
        facts = self.sealed[file]
        data = self._checked(file, facts["table_at"], facts["bytes"], [facts.get("table_xxh3")], 0)
        return [data[at : at + _DIGEST_BYTES].hex() for at in range(0, len(data), _DIGEST_BYTES)]

    def blocks(self, file: str, table: list[str], numbers: range) -> bytes:
        end = min(numbers.stop * BLOCK_BYTES, self.sealed[file]["table_at"])
        return self._checked(
            file, numbers.start * BLOCK_BYTES, end, table[numbers.start : numbers.stop], BLOCK_BYTES
        )

    def _checked(self, file: str, start: int, end: int | None, digests: list[Any], block_bytes: int) -> bytes:
        for _ in range(2):  # the first may have been spoilt on its way
            with as_damage():
                view = memoryview(data := self.storage.get(f"{self.name}/{file}", start, end))
            size = block_bytes or max(len(view), 1)
            if [
                xxhash.xxh3_64_hexdigest(view[at : at + size]) for at in range(0, len(view), size)
            ] == digests:
                return data
        raise _changed(file)
