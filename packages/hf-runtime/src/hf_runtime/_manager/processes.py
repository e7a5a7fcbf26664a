"""Finding, inspecting and ending a job's processes through `/proc`."""

import contextlib
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

_log = logging.getLogger("hf_runtime")
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Keeps data-loader workers and daemons below this process when their parents die."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def terminate_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)


def descendants(spared: Collection[int] = ()) -> list[int]:
    """The live ones, parents first, leaving out `spared` and everything below them."""
    children: dict[int, list[int]] = {}
    for pid in _all_pids():
        if (parent := _parent_if_alive(pid)) is not None and pid not in spared:
            children.setdefault(parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def started_with(variable: str, value: str) -> list[int]:
    entry = os.fsencode(f"{variable}={value}")
    return [pid for pid in _all_pids() if pid != os.getpid() and entry in _read(pid, "environ").split(b"\0")]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_all(find: Callable[[], list[int]]) -> None:
    """Repeats, since a process can fork between being found and being killed."""

    def none_left() -> bool:
        send(pids := find(), signal.SIGKILL)
        return not pids

    if not wait_until(none_left, timeout_s=30):
        _log.warning("Processes %s survive SIGKILL. They may be stuck in a driver or a file system.", find())


def wait_until(done: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def command_of(pid: int) -> str:
    return _read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()


def has_ended(pid: int) -> bool:
    return _parent_if_alive(pid) is None


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def _parent_if_alive(pid: int) -> int | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields and fields[0] not in (b"Z", b"X") else None
