"""What the pool and its ranks say to each other, and where."""

import contextlib
import os
import pickle
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import pytest

# Only in a rank does the config's stash hold this: its RankSession.
RANK_SESSION: "pytest.StashKey[Any]" = pytest.StashKey()


Report = dict[str, Any]  # a serialised TestReport


@dataclass(frozen=True)
class Orders:
    arguments: list[str]
    files: list[str]
    sys_path: list[str]
    warning_options: list[str]  # of the interpreter, as in `python -W error -m pytest`
    junit_family: str | None  # None if no JUnit file is written


@dataclass(frozen=True)
class Task:
    """Run a test."""

    nodeid: str
    address: str
    shared_scopes: int  # how many of the test's ancestors, from the session down, the next test has too
    number: int


@dataclass(frozen=True)
class Unwind:
    """Tear down the fixtures of scopes that have ended since the rank's last test."""

    shared_scopes: int
    for_good: bool = False


class RankWarning(NamedTuple):
    module: str
    category: str
    text: str
    filename: str
    lineno: int


def address_of(item: pytest.Item) -> str:
    """Outside the rootdir, a test's id depends on the arguments, and tests of two files may share one."""
    return f"{item.path}::{item.nodeid.partition('::')[2]}"


def outcome_of(report: Report) -> str:
    if "wasxfail" in report and report["outcome"] != "failed":
        return "xfailed" if report["outcome"] == "skipped" else "xpassed"
    if report["outcome"] == "failed" and str(report["longrepr"]).startswith("[XPASS(strict)]"):
        return "xpassed strictly"
    return str(report["outcome"])


def summary_of(report: Report) -> str:
    details = report["longrepr"]
    crash = details.get("reprcrash") if isinstance(details, dict) else None
    text = crash["message"] if crash else details[-1] if isinstance(details, tuple) else details
    return str(text).partition("\n")[0]


def is_subtest(report: Report) -> bool:
    return "_subtest.context" in report


class Outbox:
    """A rank's messages to the pool, each a kind and a value. Those that can wait travel with the next."""

    def __init__(self, pool: Connection) -> None:
        self._pool = pool
        self._held: list[tuple[str, Any]] = []
        self._lock = threading.RLock()  # subtests may run in threads

    def hold(self, kind: str, value: Any = None) -> None:
        with self._lock:
            self._held.append((kind, value))

    def send(self, kind: str, value: Any = None) -> None:
        with self._lock:
            messages, self._held = [*self._held, (kind, value)], []
            self._pool.send_bytes(pickle.dumps(messages))


@contextlib.contextmanager
def socket_address(folder: Path) -> Iterator[str]:
    """A socket's path may have only 107 bytes, whatever the folder's has."""
    fd = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{fd}/socket"
    finally:
        os.close(fd)
