"""Finding, awaiting and ending the processes of a job."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable

import psutil

# These remove shared memory and semaphores once their clients are dead, and then exit.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANER_WAIT_S = 1.0
_DEATH_WAIT_S = 10.0  # a process that is stuck in a driver may never go
REAP_WAIT_S = 30.0  # as torchrun's


class ReapDeadline:
    """When to give up on a process that is ending. One that has a large heap to free is not stuck."""

    def __init__(self) -> None:
        self._available, self._since = psutil.virtual_memory().available, time.monotonic()

    def has_passed(self) -> bool:
        if (available := psutil.virtual_memory().available) > self._available + (1 << 30):
            self._available, self._since = available, time.monotonic()
        return time.monotonic() - self._since >= REAP_WAIT_S


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def kill_all(find: Callable[[], Iterable[psutil.Process]]) -> list[psutil.Process]:
    """Kill what `find` returns, and return the survivors. Each is frozen first, so that none can fork unseen."""
    seen: set[psutil.Process] = set()
    cleaners: list[psutil.Process] = []
    frozen: list[psutil.Process] = []
    while new := [p for p in find() if p not in seen and p.pid != os.getpid() and is_alive(p)]:
        seen.update(new)
        for process in new:
            if _is_cleaner(process):
                cleaners.append(process)
            elif _send(process, signal.SIGSTOP):
                frozen.append(process)
    _wait([process for process in frozen if _send(process, signal.SIGKILL)], _DEATH_WAIT_S)
    _wait(cleaners, _CLEANER_WAIT_S)
    _wait([process for process in cleaners if _send(process, signal.SIGKILL)], _DEATH_WAIT_S)
    return list(filter(is_alive, frozen))


def _is_cleaner(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    return False


def _send(process: psutil.Process, number: int) -> bool:
    try:
        process.send_signal(number)
    except psutil.Error:
        return False
    return True


def _wait(processes: list[psutil.Process], timeout_s: float) -> None:
    # psutil.wait_procs would reap our children and take their status from the caller.
    deadline = time.monotonic() + timeout_s
    for process in processes:
        while is_alive(process) and time.monotonic() < deadline:
            time.sleep(0.002)


def reap_children() -> list[tuple[int, int]]:
    """(pid, status) of every child that has ended. A negative status is a signal."""
    ended = []
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended.append((child[0], os.waitstatus_to_exitcode(child[1])))
    except ChildProcessError:
        pass
    return ended


def is_alive(process: psutil.Process) -> bool:
    try:
        if not process.is_running():
            return False
        # The main thread turns zombie while the others still hold the process's files.
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def open_exit_fd(pid: int) -> int:
    """A descriptor that turns readable when the process ends, whoever holds its pipes open."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):  # before Linux 5.3, or the process is already gone
        read_fd, write_fd = os.pipe()
        threading.Thread(target=_write_on_exit, args=(pid, write_fd), daemon=True).start()
        return read_fd


def _write_on_exit(pid: int, fd: int) -> None:
    with open(fd, "wb", buffering=0) as pipe:
        try:
            process = psutil.Process(pid)
            while is_alive(process):
                time.sleep(0.1)
        except psutil.NoSuchProcess:
            pass
        try:
            pipe.write(b"x")
        except BrokenPipeError:
            return


def own_age_s() -> float:
    """Since this process began. psutil's `create_time` can be a second off."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
