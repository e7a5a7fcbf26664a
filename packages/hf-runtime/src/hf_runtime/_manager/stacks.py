"""Shows where a silent job hangs."""

import contextlib
import functools
import logging
import resource
import signal

from hf_runtime import _launcher
from hf_runtime._manager import processes

_log = logging.getLogger("hf_runtime")
_DUMP_WAIT_S = 2.0


def show(root: int, pids: list[int]) -> None:
    """May end the processes."""
    # hf-spawn's ranks send their dumps to it, not to stderr, and it folds equal stacks into one.
    grouped = _launcher.installed().collect_stacks(root) if _launcher.installed() else ""
    if 'File "' in grouped:
        _log.warning("%s", grouped)
    else:
        _abort_each(pids)


def _abort_each(pids: list[int]) -> None:
    """Under PYTHONFAULTHANDLER, SIGABRT prints every thread's stack even when the GIL is stuck.

    All are frozen first: else the first rank's death would move the others from where they hang.
    """
    processes.send(pids, signal.SIGSTOP)
    for pid in reversed(pids):
        _log.warning("Process %d: %.200s", pid, processes.command_of(pid))
        with contextlib.suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))  # a rank's core file is gigabytes
        processes.send([pid], signal.SIGABRT)
        processes.send([pid], signal.SIGCONT)
        processes.wait_until(functools.partial(processes.has_ended, pid), _DUMP_WAIT_S)
