"""The Linux process controls that Python does not wrap, or not everywhere."""

import ctypes
import os
import signal
import threading
import time

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none leaves our tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """Be killed when the thread that started us ends. Only for parents that fork from their main thread."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def outlive_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, 0)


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


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
