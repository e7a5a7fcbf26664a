"""All that we know of hf-spawn, which need not be installed. docs/architecture.md has the contract."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_runtime import _environment
from hf_runtime._errors import ClusterError

_OLDEST = (0, 3)


@functools.cache
def installed() -> Any:
    try:
        module = importlib.import_module("hf_spawn")
    except ImportError:
        return None
    if tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST:
        raise ClusterError(
            f"hf-spawn {module.__version__} is too old for this hf-runtime. Upgrade both together."
        )
    return module


def parent() -> Any:
    """hf_spawn, if it may have started this process. With --no-python, it has not been imported."""
    return installed() if "hf_spawn" in sys.modules or keeper_socket() else None


def keeper_socket() -> str:
    """Empty unless hf-spawn's launcher watches this rank."""
    return _environment.text("HF_SPAWN_KEEPER_SOCKET")


def diverged_step() -> int | None:
    """The step whose loss was not finite, while hf-spawn has the job try that again."""
    text = _environment.text("HF_SPAWN_DIVERGED_STEP")
    return int(text) if text.isdecimal() else None


def without_job_marks(environment: Mapping[str, str]) -> dict[str, str]:
    """For a process that is to outlive the ranks of `hf_spawn.spawn`."""
    return {name: value for name, value in environment.items() if not name.startswith("HF_SPAWN_JOB_")}


def has_stopped_this_rank() -> bool:
    """As it does after another rank's failure."""
    error_file = _environment.text("TORCHELASTIC_ERROR_FILE")
    return error_file.endswith(".json") and os.path.exists(error_file.removesuffix(".json") + ".stopped")


def variables(history_dir: Path, heartbeat_file: str) -> dict[str, str]:
    """For a command that may run hf-spawn."""
    return {"HF_SPAWN_HISTORY_DIR": str(history_dir), "HF_SPAWN_HEARTBEAT_FILE": heartbeat_file}


def report(history_dir: Path, since: float) -> dict[str, Any]:
    """The document of `hf-watch report --json`. Empty unless hf-spawn has run there `since` then."""
    try:
        found = installed().read_report(history_dir) if installed() else {}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ClusterError(f"Cannot read hf-spawn's history in {history_dir}: {error}") from None
    return found if found.get("attempts") and (found["attempts"][-1]["end"] or since) >= since else {}
