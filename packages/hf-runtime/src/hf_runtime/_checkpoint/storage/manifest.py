"""One checkpoint's manifest: which files it has, and whether they are as they were sealed."""

import json
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hf_runtime._checkpoint.storage import checksums
from hf_runtime._checkpoint.storage.base import MANIFEST_FILE, Entry
from hf_runtime._checkpoint.storage.checksums import CheckedEntry, Checksums, DamagedError, as_damage
from hf_runtime._checkpoint.storage.history import History, Point, heads
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._files import NewerFormatError, parse_document

_VERSION = 3
ROLLED_BACK_FILE = "rolled-back"


@dataclass(frozen=True)
class Manifest:
    files: Checksums
    save_s: float
    not_finite: str | None
    """A parameter with a NaN or an infinity. Version 1 does not say."""
    rolled_back: bool
    point: Point
    saved_at: float | None

    @property
    def ranks(self) -> int:
        return sum(bool(re.fullmatch(r"rank-[0-9]+\.pickle", name)) for name in self.files)

    @property
    def objection(self) -> str | None:
        """Why a restore passes over this checkpoint, although it is whole."""
        rolled_back = "the job was rolled back to an earlier step" if self.rolled_back else None
        return why_not_finite(self.not_finite) or rolled_back


def why_not_finite(parameter: str | None) -> str | None:
    return parameter and f"its parameter {parameter} is not finite"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pickle"


def write_manifest(
    entry: Entry, point: Point, files: Checksums, save_s: float, not_finite: str | None
) -> None:
    times = {"save_s": save_s, "saved_at": time.time()}
    document = {"version": _VERSION, "step": point.step, **times, "not_finite": not_finite, "files": files}
    with entry.open_write(MANIFEST_FILE) as file:
        file.write(json.dumps(document | point.history._asdict(), indent=1).encode() + b"\n")


def read_manifest(entry: Entry) -> Manifest:
    with as_damage():
        document = parse_document(entry.read(MANIFEST_FILE), f"{entry}/{MANIFEST_FILE}", _VERSION)
        names = entry.files()
    files, save_s = document.get("files"), document.get("save_s")
    job, continues = document.get("job", ""), document.get("continues", {})
    if not (
        isinstance(files, dict)
        and rank_file(0) in files
        and all(isinstance(each, dict) and type(each.get("bytes")) is int for each in files.values())
        and isinstance(save_s, int | float)
        and isinstance(job, str)
        and isinstance(continues, dict)
        and all(type(step) is int for step in continues.values())
    ):
        raise DamagedError("its manifest is incomplete")
    if document.get("step") != entry.step:
        raise DamagedError(f"its manifest is for step {document.get('step')}")
    point = Point(History(job, continues), entry.step)
    return Manifest(
        files, save_s, document.get("not_finite"), ROLLED_BACK_FILE in names, point, document.get("saved_at")
    )


def manifest_or_damage(entry: Entry) -> Manifest | str:
    try:
        return read_manifest(entry)
    except DamagedError as error:
        return str(error)


def readable(entries: Iterable[Entry]) -> dict[Entry, Manifest]:
    """Without those that are damaged, closed to us or of a later release: whoever tries one of those says so."""

    def read(entry: Entry) -> Manifest | None:
        with suppress(DamagedError, NewerFormatError, PermissionError):
            return read_manifest(entry)
        return None

    entries = list(entries)
    found = entries[0].storage.each(read, entries) if entries else []
    return {entry: manifest for entry, manifest in zip(entries, found, strict=True) if manifest}


def last_points(manifests: Iterable[Manifest], step: int | None, also: Sequence[Point] = ()) -> list[Point]:
    """The `heads` among which a restore of `step` would have to choose."""
    found = [*((each.point, each.objection) for each in manifests), *((each, None) for each in also)]
    usable = [point for point, objection in found if not objection and step in (None, point.step)]
    return heads(usable, [point for point, _ in found])


def verify_files(
    entry: Entry, manifest: Manifest, share: slice = slice(None), *, sizes_only: bool = False
) -> None:
    """Raises `DamagedError` unless that share of the files is as it was sealed, or will be checked as it is read."""
    size_only = sizes_only or isinstance(entry, CheckedEntry)

    def verify(name: str) -> None:
        with as_damage():
            with_retries(partial(checksums.verify, entry, name, manifest.files[name], size_only=size_only))

    entry.storage.each(verify, sorted(manifest.files)[share])


def for_reading(entry: Entry, manifest: Manifest) -> Entry:
    """A folder's files are checked before anything is loaded, since the second read comes from the cache."""
    has_tables = all(
        type(at := facts.get("table_at")) is int and 0 <= at <= int(facts["bytes"])
        for name, facts in manifest.files.items()
        if name.endswith(".distcp")
    )
    if entry.storage.folder or not has_tables:
        return entry
    return CheckedEntry(entry.step, entry.revision, entry.name, entry.storage, manifest.files)
