"""`hf-runtime checkpoints`: the steps in a folder, their sizes and their health."""

import time
from typing import Any

from hf_runtime._checkpoint.storage import open_storage
from hf_runtime._checkpoint.storage.base import MANIFEST_FILE, Entry
from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.history import History, Point, parting
from hf_runtime._checkpoint.storage.manifest import (
    last_points,
    rank_file,
    read_manifest,
    readable,
    verify_files,
)
from hf_runtime._errors import CheckpointError
from hf_runtime._files import NewerFormatError

EMPTY = "holds no checkpoint of a `Checkpointer`. A trainer's own are not read by this command"


def summarize(directory: str, *, verify: bool) -> dict[str, Any]:
    """Without `verify`, it compares each file's size and reads only the manifests."""
    entries = found_in(directory)
    rows = entries[0].storage.each(lambda entry: _describe(entry, verify), entries) if entries else []
    resumes_from = next((row["step"] for row in rows if row["health"] == "ok"), None)
    last = last_points(readable(entries).values(), None) if resumes_from is not None else []
    return {
        "directory": str(directory),
        "verified": verify,
        "resumes_from": None if len(last) > 1 else resumes_from,
        "parted": [{"step": each.step, "job": each.history.job} for each in last] if len(last) > 1 else [],
        "checkpoints": rows[::-1],
    }


def found_in(directory: str) -> list[Entry]:
    (storage := open_storage(directory)).check(will_write=False)
    if storage.folder and not storage.folder.is_dir():
        raise CheckpointError(f"{directory} is not a folder. Name the one that Checkpointer was given")
    if rank_file(0) in storage.names():
        raise CheckpointError(f"{directory} is a single checkpoint. Name the folder above it")
    return storage.entries()


def refuse_parted(entries: list[Entry], step: int | None) -> None:
    if len(last := last_points(readable(entries).values(), step)) > 1:
        advice = "Choose one with --step, or move" if step is None else "Move"
        raise CheckpointError(f"Cannot choose a checkpoint: {parting(last)}. {advice} the other's away")


def _describe(entry: Entry, verify: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"step": entry.step, "path": str(entry)}
    row |= dict.fromkeys(("size_bytes", "ranks", "saved_at", "job"))
    try:
        manifest = read_manifest(entry)
        row["size_bytes"] = sum(int(each["bytes"]) for each in manifest.files.values())
        row["ranks"], row["saved_at"] = manifest.ranks, manifest.saved_at
        if not manifest.saved_at and (folder := entry.storage.folder):  # versions 1 and 2
            row["saved_at"] = (folder / entry.name / MANIFEST_FILE).stat().st_mtime
        row["job"] = manifest.point.history.job or None
        verify_files(entry, manifest, sizes_only=not verify)
    except DamagedError as error:
        return row | {"health": "damaged", "problem": str(error)}
    except (OSError, CheckpointError, NewerFormatError) as error:
        return row | {"health": "unreadable", "problem": str(error)}
    health = "not-finite" if manifest.not_finite else "rolled-back" if manifest.rolled_back else "ok"
    return row | {"health": health, "problem": manifest.objection}


def render(summary: dict[str, Any]) -> str:
    if not summary["checkpoints"]:
        return f"{summary['directory']} {EMPTY}."
    lines = [f"{'step':>10}  {'size':>10}  {'ranks':>5}  {'saved':19}  health"]
    for row in summary["checkpoints"]:
        saved = (
            time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["saved_at"])) if row["saved_at"] else "-"
        )
        health = ": ".join(filter(None, [row["health"], row["problem"]]))
        lines.append(
            f"{row['step']:>10}  {_size(row['size_bytes']):>10}  {row['ranks'] or '-':>5}  {saved:19}  {health}"
        )
    step = summary["resumes_from"]
    if parted := [Point(History(each["job"], {}), each["step"]) for each in summary["parted"]]:
        lines += ["", f"A restore will refuse this folder: {parting(parted)}."]
    else:
        lines += [
            "",
            "No step is fit to resume from." if step is None else f"The newest sound step is {step}.",
        ]
    if not summary["verified"]:
        lines.append("Only the files' sizes were checked. --verify reads every byte.")
    return "\n".join(lines)


def _size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "-"
    power = min(max((size_bytes.bit_length() - 1) // 10, 1), 4)
    return f"{size_bytes / 1024**power:.1f} {'KMGT'[power - 1]}iB"
