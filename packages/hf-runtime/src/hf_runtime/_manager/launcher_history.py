"""What an hf-spawn inside the job knows: its steps, restarts and signs of life, on all nodes."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from hf_runtime._errors import ClusterError

VARIABLE = "HF_SPAWN_HISTORY_DIR"
_EVENTS = "events.jsonl"
_PROBE_BYTES = 16 << 10


def is_cut_off(folder: Path) -> bool:
    """Whether hf-spawn keeps a history in a folder that takes no more."""
    if not (folder / _EVENTS).exists():
        return False
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            return probe.write(bytes(_PROBE_BYTES)) < _PROBE_BYTES
    except OSError:
        return True


class Live(NamedTuple):
    alive_at: float
    updated_at: float
    state: str


def live(folder: Path) -> Live | None:
    try:
        found = json.loads((folder / "live.json").read_bytes())
        return Live(float(found["alive_at"]), float(found["updated_at"]), str(found["state"]))
    except (OSError, ValueError, TypeError, KeyError):
        return None


def report(folder: Path) -> dict[str, Any] | None:
    """The document of `hf-watch report --json`, if there is a history and an hf-spawn that reads it."""
    if not (folder / _EVENTS).exists():
        return None
    try:
        import hf_spawn
    except ImportError:
        return None
    read = getattr(hf_spawn, "read_report", None)
    try:
        return read and read(folder)
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot read hf-spawn's history in {folder}: {error}") from None
