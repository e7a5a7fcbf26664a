"""Small JSON files that survive a kill or a power cut at any moment."""

import json
import os
from pathlib import Path
from typing import Any


class NewerFormatError(Exception):
    """A later release wrote this file. It is not damaged, so it must not be skipped or overwritten."""


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_document(path: Path, document: dict[str, Any], version: int) -> None:
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        scratch.write_text(json.dumps({"version": version, **document}, indent=1) + "\n", encoding="utf-8")
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def read_document(path: Path, version: int) -> dict[str, Any]:
    """Raises `OSError`, `ValueError` for a damaged file, or `NewerFormatError`."""
    return parse_document(path.read_bytes(), path, version)


def parse_document(raw: bytes, path: object, version: int) -> dict[str, Any]:
    document = json.loads(raw)
    if not isinstance(document, dict) or type(document.get("version")) is not int:
        raise ValueError("it states no format version")
    found = document.pop("version")
    if found > version:
        raise NewerFormatError(
            f"{path} has format version {found}, and this hf-runtime reads up to {version}. Upgrade it."
        )
    return document
