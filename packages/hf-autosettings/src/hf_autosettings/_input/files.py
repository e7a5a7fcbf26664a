"""Text and JSON as people really save them, and writes that never leave half a file."""

import json
import math
import os
from pathlib import Path
from typing import Any

from hf_autosettings._input.errors import InputError

DATA = Path(__file__).parents[1] / "data"
MIB = 2**20
PathLike = str | os.PathLike[str]


def read_text(path: PathLike, kind: str, limit_bytes: int) -> str:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the {kind} must be given as one path, not as {path!r:.60}.")
    try:
        with open(path, "rb") as file:
            too_big = os.fstat(file.fileno()).st_size > limit_bytes
            raw = b"" if too_big else file.read(limit_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {kind} {path}: {error.strerror}. Check the path.") from None
    if too_big or len(raw) > limit_bytes:
        raise InputError(
            f"{path} is over the limit of {limit_bytes // MIB} MiB for a {kind}. Check that it is the right file."
        )
    # A stray byte in a comment or a note must not spoil the rest.
    return raw.decode(json.detect_encoding(raw), "replace").replace("\r\n", "\n").replace("\r", "\n")


def read_object(path: PathLike, kind: str) -> dict[str, Any]:
    text = read_text(path, kind, MIB)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. Fix that spot."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} nests too deeply or holds too long a number to be read.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold one JSON object ({{...}}), not a {type(value).__name__}.")
    return value


def check_version(found: object, newest: int, source: object) -> None:
    if isinstance(found, bool) or not isinstance(found, int) or found < 1:
        raise InputError(f"{source}: the format version must be a whole number from 1, not {found!r}.")
    if found > newest:
        raise InputError(
            f"{source} has format version {found}, and this release reads up to {newest}. Upgrade hf-autosettings."
        )


def is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**63


def write_text(path: PathLike, text: str) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name}.{os.getpid()}.tmp"
    try:
        if target.exists() and not target.is_file():  # A device or pipe must not be replaced.
            target.write_text(text, encoding="utf-8")
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another path.") from None
