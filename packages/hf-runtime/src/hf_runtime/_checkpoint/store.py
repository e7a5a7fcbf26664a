"""The checkpoint folder: the commit, checksums, retention, and finding the newest.

A checkpoint is written under a hidden name and renamed when whole, so a visible one was whole once.
"""

import os
import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .._files import read_document, sync, write_document

_VERSION = 1
_MANIFEST = "manifest.json"
_SCRATCH = ".incomplete-"
_CHUNK_BYTES = 4 << 20

Checksums = dict[str, dict[str, int]]


@dataclass(frozen=True, order=True)
class Entry:
    step: int
    revision: int
    """Saving a step again adds a revision, because a folder cannot be replaced atomically."""
    path: Path


@dataclass(frozen=True)
class Manifest:
    files: Checksums
    save_s: float

    @property
    def ranks(self) -> int:
        return sum(name.startswith("rank-") for name in self.files)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pickle"


def entries(directory: Path) -> list[Entry]:
    """Newest first."""
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return []
    matches = filter(None, (re.fullmatch(r"step-([0-9]+)(?:\.([0-9]+))?", name) for name in names))
    return sorted((Entry(int(m[1]), int(m[2] or 0), directory / m[0]) for m in matches), reverse=True)


def begin(directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    for leftover in directory.glob(f"{_SCRATCH}*"):
        discard(leftover)
    scratch = _scratch_in(directory)
    scratch.mkdir()
    return scratch


def discard(scratch: Path) -> None:
    shutil.rmtree(scratch, ignore_errors=True)


def seal(folder: Path, names: Iterable[str]) -> Checksums:
    """Forces these files to disk, and measures them."""
    checksums = {}
    for name in names:
        sync(folder / name)
        checksums[name] = _measure(folder / name)
    return checksums


def commit(scratch: Path, step: int, sealed: Checksums, save_s: float) -> Entry:
    files = sealed | seal(scratch, set(os.listdir(scratch)) - set(sealed))
    write_document(scratch / _MANIFEST, {"step": step, "save_s": save_s, "files": files}, _VERSION)
    directory = scratch.parent
    revision = max((entry.revision + 1 for entry in entries(directory) if entry.step == step), default=0)
    path = scratch.rename(directory / (f"step-{step:08d}" + (f".{revision}" if revision else "")))
    sync(directory)
    sync(directory.parent)  # the folder itself may be new
    return Entry(step, revision, path)


def prune(saved: Entry, keep: int | None, damaged: Collection[Path]) -> None:
    """Keeps `keep` sound steps up to the one just saved. Later steps, from another run, are left alone."""
    kept_steps: set[int] = set()
    for entry in entries(saved.path.parent):
        if entry > saved:
            continue
        if entry.step in kept_steps or len(kept_steps) == keep:
            # Hidden first: a kill in the middle must not leave half a checkpoint in view.
            discard(entry.path.rename(_scratch_in(entry.path.parent)))
        elif entry.path not in damaged:
            kept_steps.add(entry.step)


def read_manifest(entry: Entry) -> Manifest:
    """Raises `OSError` or `ValueError` if it is damaged."""
    document = read_document(entry.path / _MANIFEST, _VERSION)
    files, save_s = document.get("files"), document.get("save_s")
    if not isinstance(files, dict) or rank_file(0) not in files or not isinstance(save_s, int | float):
        raise ValueError("its manifest is incomplete")
    if document.get("step") != entry.step:
        raise ValueError(f"its manifest is for step {document.get('step')}")
    return Manifest(files, save_s)


def verify(folder: Path, expected: Mapping[str, Mapping[str, int]]) -> None:
    """Raises `OSError` or `ValueError` unless each file is as it was sealed."""
    for name, checksum in expected.items():
        if _measure(folder / name) != checksum:
            raise ValueError(f"{name} has changed or been cut short since it was written")


def _scratch_in(directory: Path) -> Path:
    return directory / f"{_SCRATCH}{os.urandom(6).hex()}"


def _measure(path: Path) -> dict[str, int]:
    size = crc = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"bytes": size, "crc32": crc}
