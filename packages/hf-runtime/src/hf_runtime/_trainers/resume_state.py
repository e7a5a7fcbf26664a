"""What each rank must remember beyond a trainer's own checkpoint, in a file inside that checkpoint."""

import re
import time
from pathlib import Path
from typing import Any

import torch

from hf_runtime._errors import CheckpointError
from hf_runtime._trainers import files, weights

VERSION = 2
_NAME = r"hf_runtime_([0-9]+)_of_([0-9]+)\.pt"


def path_of(folder: Path, rank: int, ranks: int) -> Path:
    return folder / f"hf_runtime_{rank}_of_{ranks}.pt"


def write(folder: Path, rank: int, ranks: int, note: dict[str, Any], not_finite: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A file of its own, so that no rank has to read every rank's note.
    mark = path_of(folder, rank, ranks).with_suffix(".not-finite")
    if not_finite:
        mark.write_text(not_finite, encoding="utf-8")
    else:
        mark.unlink(missing_ok=True)
    scratch = folder / f".hf_runtime_{rank}.part"
    torch.save({"version": VERSION, "saved_at": time.time(), **note}, scratch)
    scratch.replace(path_of(folder, rank, ranks))


def ranks_of(folder: Path) -> int | None:
    """How many ranks made the latest save into `folder`. None if none of them left a note."""
    matches = filter(None, (re.fullmatch(_NAME, path.name) for path in folder.glob("hf_runtime_*")))
    latest = max(matches, key=lambda match: (folder / match[0]).stat().st_mtime_ns, default=None)
    return int(latest[2]) if latest else None


def are_complete(folder: Path, ranks: int) -> bool:
    return all(path_of(folder, rank, ranks).exists() for rank in range(ranks))


def read(folder: Path, rank: int, ranks: int) -> dict[str, Any]:
    note: dict[str, Any] = torch.load(path_of(folder, rank, ranks), "cpu", weights_only=True)
    check_version(note, folder)
    return note


def share(folder: Path, saved_ranks: int, rank: int, ranks: int) -> list[dict[str, Any]]:
    """The notes of those ranks whose sums this one takes over. On more ranks, some have none."""
    return [read(folder, each, saved_ranks) for each in range(rank, saved_ranks, ranks)]


def first(folder: Path) -> dict[str, Any]:
    """The first rank's note, or nothing where it has left no whole one."""
    ranks = ranks_of(folder)
    path = path_of(folder, 0, ranks or 1)
    return (
        torch.load(path, "cpu", weights_only=True, mmap=True)
        if path.exists() and files.is_whole_archive(path)
        else {}
    )


def not_finite(folder: Path) -> str | None:
    """The name of such a parameter in this checkpoint."""
    if "saved_at" not in first(folder):
        return weights.nan_in_folder(folder)
    mark = min(folder.glob(f"hf_runtime_*_of_{ranks_of(folder)}.not-finite"), default=None)
    return mark.read_text(encoding="utf-8") if mark else None


def check_version(note: dict[str, Any], checkpoint: Path | str) -> None:
    if note["version"] > VERSION:
        raise CheckpointError(
            f"{checkpoint} has format version {note['version']}, and this hf-runtime reads up to {VERSION}. "
            "Upgrade it."
        )
