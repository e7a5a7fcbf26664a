"""Finding, inspecting and ending a job's processes."""

import contextlib
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable

import psutil

_log = logging.getLogger("hf_runtime")
REAP_WAIT_S = 30.0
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
    children: dict[int, list[psutil.Process]] = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.pid not in spared:
                children.setdefault(process.ppid(), []).append(process)
    found = children.pop(os.getpid(), [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return [process.pid for process in found if not has_ended(process.pid)]


def started_with(variable: str, value: str) -> list[int]:
    def matches(pid: int) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return _living_thread(pid).environ().get(variable) == value
        return False

    return [pid for pid in psutil.pids() if pid != os.getpid() and matches(pid)]


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_all(find: Callable[[], list[int]]) -> bool:
    """False if some survive. Repeats, since a process can fork between being found and being killed."""

    def none_left() -> bool:
        send(pids := find(), signal.SIGKILL)
        return not pids

    if not (have_gone := wait_until(none_left, REAP_WAIT_S)):
        _log.warning("Processes %s survive SIGKILL. They may be stuck in a driver or a file system.", find())
    return have_gone


def written_bytes(pids: Iterable[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            total += psutil.Process(pid).io_counters().write_chars
    return total


def wait_until(done: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def command_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return " ".join(_living_thread(pid).cmdline())
    return ""


def has_ended(pid: int) -> bool:
    try:
        _living_thread(pid)
    except psutil.Error:
        return True
    return False


def _living_thread(pid: int) -> psutil.Process:
    """A process whose main thread has exited looks like a zombie, while its other threads still hold devices."""
    process = psutil.Process(pid)
    if process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
        return process
    for thread in process.threads():
        if thread.id != pid:
            return psutil.Process(thread.id)
    raise psutil.NoSuchProcess(pid)
