"""Choosing among checkpoints that a trainer wrote in its own format."""

import json
import logging
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

from .._errors import CheckpointError

_log = logging.getLogger("hf_runtime")


def numbered(folder: Path, pattern: str) -> list[Path]:
    """Entries whose name matches `pattern`, highest step first. The pattern's one group is the step."""
    matches = (re.fullmatch(pattern, path.name) for path in folder.glob("*"))
    return [folder / match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]


def newest_whole(candidates: list[Path], is_whole: Callable[[Path], bool]) -> str | None:
    for path in candidates:
        if is_whole(path):
            return str(path)
        _log.warning("Skipping the torn checkpoint %s.", path)
    if candidates:
        raise CheckpointError(
            f"No checkpoint in {candidates[0].parent} is whole. To start afresh, move them away."
        )
    return None


def is_whole_archive(path: Path) -> bool:
    """`torch.save` writes a zip file, whose index comes last."""
    return zipfile.is_zipfile(path)


def is_whole_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return True
