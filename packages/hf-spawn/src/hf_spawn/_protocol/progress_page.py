"""The memory that a rank shares with its launcher, so that a step costs no message."""

import contextlib
import ctypes
import mmap
import os
from typing import Any

import psutil

from hf_spawn._os.memfd import memfd_create

_FILE_NAME = "hf-spawn-progress-4"  # the number changes with the layout
_LIBC = ctypes.CDLL(None, use_errno=True)
RING = 256
# The phases that the history knows by name. Time in any other phase counts as training.
CHECKPOINT_PHASES = ("saving", "restoring", "snapshotting")


class Step(ctypes.Structure):
    _fields_ = (
        ("at", ctypes.c_double),  # time.monotonic()
        ("steps", ctypes.c_int64),
        ("phases_s", ctypes.c_double * 4),  # `Page.phases_s` at that moment
        ("loss", ctypes.c_double),  # NaN until it is known
        # The rest holds only once `Page.timed` counts the entry.
        ("timed_at", ctypes.c_double),
        (
            "own_s",
            ctypes.c_double,
        ),  # the step's time, without phases and waits for other ranks; NaN if unknown
        ("lag_s", ctypes.c_double),  # how long after `at` the device ended the step
        ("overlaps_s", ctypes.c_double * 4),  # `Page.overlaps_s` up to this step
    )


class Page(ctypes.Structure):
    """Only the rank writes. It stores `calls` and `timed` last, so the launcher never reads half a step."""

    _fields_ = (
        ("semaphore", ctypes.c_int64 * 8),
        ("rank_pid", ctypes.c_int64),
        ("writer_pid", ctypes.c_int64),  # the rank, or the Python program that a rank's shell script started
        ("calls", ctypes.c_int64),  # entries ever written to `ring`; one call can report several steps
        ("timed", ctypes.c_int64),  # those of them that are complete; a device's times come some steps late
        ("has_timed_device", ctypes.c_bool),  # whether some step's waits were timed on one
        ("steps", ctypes.c_int64),  # of this attempt
        ("step", ctypes.c_int64),
        ("is_numbered", ctypes.c_bool),  # whether `step` counts from the job's start, or only the attempt's
        ("resumed_after", ctypes.c_int64),
        ("may_have_resumed", ctypes.c_bool),  # although it counts from 0
        ("dummy_steps", ctypes.c_int64),  # that the optimizer's own count includes; kept across restarts
        ("records_imports", ctypes.c_bool),  # the launcher sets it, for the sake of a standby
        ("halts_at_divergence", ctypes.c_bool),  # and this, for --on-divergence restart
        ("loss", ctypes.c_double),
        ("is_importing", ctypes.c_bool),
        ("loss_step", ctypes.c_int64),  # or -1
        (
            "diverged_step",
            ctypes.c_int64,
        ),  # the first of the latest run of steps without a finite loss, or -1
        ("is_finished", ctypes.c_bool),  # the script has said that its work is done
        ("is_unfinished", ctypes.c_bool),  # or that it ends early
        ("waits", ctypes.c_int64),
        ("phases_s", ctypes.c_double * 4),  # so far, in CHECKPOINT_PHASES and then in all others
        ("overlaps_s", ctypes.c_double * 4),  # how much less they have cost the device, which had work queued
        ("phases_done", ctypes.c_int64 * 4),
        ("phase_steps", ctypes.c_int64 * 4),  # the step last saved or restored, or -1
        ("phase", ctypes.c_char * 64),  # the innermost open one
        ("phase_at", ctypes.c_double),
        ("limited_phase", ctypes.c_char * 64),  # the open one whose limit ends first
        ("limited_phase_at", ctypes.c_double),
        ("phase_limit_s", ctypes.c_double),
        ("activity", ctypes.c_char * 16),  # what its main thread did when last asked
        ("is_waiting", ctypes.c_bool),
        ("moves", ctypes.c_int64),  # how often that thread was found in other functions than the time before
        ("passes", ctypes.c_int64),  # how often it was found in a new forward pass
        ("build_lock", ctypes.c_char * 4096),  # the lock file of the torch extension that it builds
        ("build_lock_ns", ctypes.c_int64),  # that file's time, to tell it from a later one
        ("ring", Step * RING),
    )

    def ask(self) -> None:
        """Have the rank refresh `activity` and `is_waiting`."""
        _LIBC.sem_post(ctypes.byref(self))

    def await_question(self) -> None:
        _LIBC.sem_wait(ctypes.byref(self))


def phase_index(name: str) -> int:
    return CHECKPOINT_PHASES.index(name) if name in CHECKPOINT_PHASES else len(CHECKPOINT_PHASES)


def create() -> tuple[int, Page]:
    fd = memfd_create(_FILE_NAME)
    os.ftruncate(fd, ctypes.sizeof(Page))
    page = open_page(fd)
    _LIBC.sem_init(ctypes.byref(page), 1, 0)
    page.phase_steps[:] = [-1] * len(page.phase_steps)
    page.loss_step = page.diverged_step = -1
    return fd, page


def open_page(fd: int) -> Page:
    memory: Any = mmap.mmap(fd, ctypes.sizeof(Page))
    return Page.from_buffer(memory)


def find() -> Page | None:
    """The page of the rank that this process descends from, for a program behind --no-python."""
    with contextlib.suppress(psutil.Error):
        lineage = [os.getpid(), *(parent.pid for parent in psutil.Process().parents())]
        for pid in lineage:
            for path in memory_files(pid, _FILE_NAME):
                with contextlib.suppress(OSError), open(path, "r+b") as file:
                    if (page := open_page(file.fileno())).rank_pid in lineage:
                        return page
    return None


def memory_files(pid: int, name: str) -> list[str]:
    """Paths to the memfds of that name which a process holds, if we may look."""
    paths = []
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(f"/memfd:{name} "):
                    paths.append(entry.path)
    return paths
