"""Whether a fork of this process would work like a fresh one."""

import contextlib
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}
# What a rank gets only after the fork.
_RANK_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_RESTART_COUNT"
)


@contextlib.contextmanager
def rank_variables_read() -> Iterator[list[str]]:
    """Lists those that the block looks up. `get`, `in` and `os.getenv` all go through `__getitem__`."""
    read: list[str] = []
    original = type(os.environ)

    def look_up(environ: Any, name: str) -> str:
        if isinstance(name, str) and _RANK_VARIABLES.fullmatch(name):
            read.append(name)
        return original.__getitem__(environ, name)

    os.environ.__class__ = type(original.__name__, (original,), {"__getitem__": look_up})
    try:
        yield read
    finally:
        os.environ.__class__ = original


def unsafe_thread() -> str | None:
    """Names a thread that a forked child would miss, if there is one."""
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            return thread.name
    if not _native_threads():
        return None
    # A library that is ready for fork, as OpenBLAS is, stops its threads when one happens.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if (pid := os.fork()) == 0:
            os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + 0.2  # a joined thread lingers in /proc for a moment
    while (left := _native_threads()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return left[0] if left else None


def _native_threads() -> list[str]:
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if task.name != str(os.getpid()):
                names.append((task / "comm").read_text().strip())
    return [name for name in names if name not in _FORK_SAFE_THREADS]


def shadowed_module(folder: str, own: str) -> str | None:
    """Names a loaded module that a fresh process would have taken from the script's folder."""
    with contextlib.suppress(OSError):
        for path in Path(folder).iterdir():
            loaded = getattr(sys.modules.get(path.stem), "__file__", None)
            if not loaded or path.name == own or Path(loaded).resolve().is_relative_to(path.resolve()):
                continue
            if path.suffix == ".py" or (path / "__init__.py").is_file():
                return path.name
    return None
