"""Deciding to stop, and stopping."""

import contextlib
import logging
import os
import sys
import threading
import time
from typing import Any, NoReturn

from hf_runtime import _progress as progress
from hf_runtime._api.requests import succeeds
from hf_runtime._backends.activity import Task
from hf_runtime._backends.base import SUSPENDED_STATUS
from hf_runtime._checkpoint import wait_for_saves
from hf_runtime._errors import as_seconds
from hf_runtime._notice import signals
from hf_runtime._notice.agreement import agreement_of, widest_reached
from hf_runtime._notice.listener import listener

_log = logging.getLogger("hf_runtime")
_LINGER_S = 15.0
_last_call_at: float | None = None


def should_suspend(group: Any = None) -> bool:
    """Call on all ranks of `group` once a step. All get their first true in one step, and true ever after."""
    global _last_call_at
    process = listener()
    noticed = process.poll()
    now = time.monotonic()
    process.last_step_s, _last_call_at = now - (_last_call_at or now), now
    progress.polled()
    agreement = agreement_of(group)
    is_due = noticed if agreement is None else agreement.vote(noticed)
    if is_due:
        process.hear_from_peer()
        process.has_told = True
        process.backend.show_task(Task.SUSPEND, True)
        progress.suspending()
    return is_due


def finished() -> None:
    """This rank's work is done, so its exit status 0 is a success even after a request to stop."""
    listener().is_finished = True
    progress.exiting(is_finished=True)


def go_suspend(timeout: float = 500, raise_exception: bool = False) -> None:
    """Call after saving, to end this attempt: with status 75, or on HAI by waiting for the platform.

    It returns only where nothing would resume the job: with no cluster, or in HAI's other kinds of task.
    """
    deadline = time.monotonic() + as_seconds(timeout, "`timeout`")
    if not listener().backend.can_suspend() or signals.in_loader_worker():
        _log.warning("go_suspend did nothing: this process is not part of a training task on a cluster.")
        return
    progress.suspending()
    with progress.phase("saving"):
        status = _hand_over(deadline, raise_exception)
        _flush()
        while status is None:
            time.sleep(3600)
    _end(status)


def _hand_over(deadline: float, raise_exception: bool) -> int | None:
    """The status to exit with. None: the platform will stop us."""
    process = listener()
    backend = process.backend

    def remaining_s() -> float:
        return max(deadline - time.monotonic(), 0.1)

    if backend.takes_signals:
        process.start()  # a requeue sends SIGTERM, which must not change the exit status
    wait_for_saves()
    process.await_acknowledgement(remaining_s() / 4, raise_exception=False)
    peers = widest_reached() if backend.stops_whole_job else None
    if peers is not None and not peers.meet(remaining_s() * 3 / 4):
        _log.warning("Suspending without the ranks that have not called go_suspend.")
        peers = None

    def announce() -> None:
        backend.announce_suspend(remaining_s(), process.signal_number)

    announced = succeeds("go_suspend", announce, raise_exception) if peers is None or peers.leads else True
    if peers is not None:
        peers.meet(remaining_s())  # a rank that left sooner could get the leader killed before it has spoken
    if backend.exit_status is None and not announced:
        time.sleep(remaining_s())  # the platform may still stop us, but must not be awaited for ever
        return SUSPENDED_STATUS
    return backend.exit_status


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _end(status: int) -> NoReturn:
    if threading.current_thread() is not threading.main_thread():
        os._exit(status)  # SystemExit would end this thread alone
    threading.Thread(target=_cut_short, args=(status,), name="hf-runtime-exit", daemon=True).start()
    raise SystemExit(status)


def _cut_short(status: int) -> None:
    """Slurm drains a node whose ranks linger, as they do when a thread or an exit handler hangs."""
    threading.main_thread().join()
    time.sleep(_LINGER_S)
    os._exit(status)
