"""Looking at the files that a trainer wrote in its own format."""

import json
import re
import shutil
import zipfile
from pathlib import Path

_KEPT = 2


def numbered(folder: Path, pattern: str) -> dict[Path, int]:
    """Entries whose name matches `pattern`, highest number first. The pattern's one group is the number."""
    matches = filter(None, (re.fullmatch(pattern, path.name) for path in folder.glob("*")))
    return {folder / match[0]: int(match[1]) for match in sorted(matches, key=lambda match: -int(match[1]))}


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def prune(newest: Path, pattern: str) -> None:
    """Keeps `newest` and the one before it. Higher numbers are not this run's to delete."""
    paths = list(numbered(newest.parent, pattern))
    for old in paths[paths.index(newest) + _KEPT :]:
        remove(old)


def has_whole_files(folder: Path) -> bool:
    """Whether every file that shows where it should end does end there."""
    checks = dict.fromkeys((".pt", ".pth", ".bin", ".pkl"), is_whole_archive)
    checks[".safetensors"] = _is_whole_safetensors
    files = (path for path in folder.rglob("*") if path.suffix in checks and path.is_file())
    sharded = {path.parent for path in folder.rglob("*.distcp")}
    return all(checks[path.suffix](path) for path in files) and all(
        (shards / ".metadata").exists() for shards in sharded
    )


def is_whole_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def is_whole_archive(path: Path) -> bool:
    """`torch.save` writes a zip file, whose index comes last. A user's file of another kind passes."""
    with path.open("rb") as file:
        return not b"PK\3\4".startswith(file.read(4)) or zipfile.is_zipfile(file)


def _is_whole_safetensors(path: Path) -> bool:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size)))
        except ValueError:
            return False
    ends = (entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__")
    return bool(size == 8 + length + max(ends, default=0))


def is_url(place: object) -> bool:
    """Also once a stack has taken it for a path, as in /work/s3:/bucket."""
    return bool(re.search(r"://|(^|/)(s3a?|gc?s|az|abfss?|oss|obs|hdfs):/", str(place)))
