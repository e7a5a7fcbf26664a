"""SIGTERM and SIGUSR2 as suspend notices, in the training process and nowhere else.

USR2 and not USR1, which NCCL may catch.
"""

import atexit
import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

NOTICES = (signal.SIGTERM, signal.SIGUSR2)


class _Handler:
    def __init__(self, on_notice: Callable[[int], None], earlier: Any) -> None:
        self.on_notice = on_notice
        self.earlier = signal.SIG_DFL if earlier is None else earlier

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.on_notice(number)
        if callable(self.earlier):
            self.earlier(number, frame)


def install(on_notice: Callable[[int], None]) -> None:
    for number in NOTICES:
        if not isinstance(earlier := signal.getsignal(number), _Handler):
            signal.signal(number, _Handler(on_notice, earlier))
    _shield_spawned_workers()
    atexit.unregister(_ignore_warnings)
    atexit.register(_ignore_warnings)


def _ignore_warnings() -> None:
    """Python drops its handlers before it unloads torch, and a warning in that second would kill a finished job."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def is_replaced() -> bool:
    """Whether the script has put a handler of its own in the place of ours."""
    return any(callable(each) and not isinstance(each, _Handler) for each in map(signal.getsignal, NOTICES))


def are_ours_alone() -> bool:
    """Whether no code but ours learns of these signals."""
    handlers = [signal.getsignal(number) for number in NOTICES]
    return not any(callable(each.earlier if isinstance(each, _Handler) else each) for each in handlers)


def leave_forked_child() -> None:
    """`terminate()` must end a helper process as it did before, and a time-limit warning must not."""
    for number in NOTICES:
        handler = signal.getsignal(number)
        if isinstance(handler, _Handler):
            fatal_warning = number == signal.SIGUSR2 and handler.earlier == signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if fatal_warning else handler.earlier)


def in_loader_worker() -> bool:
    get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return get_worker_info is not None and get_worker_info() is not None


def forked_by_loader() -> bool:
    """For a child just forked, before torch has marked it as a worker; or for a parent that spawns one."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("torch.utils.data.dataloader", "torchdata.stateful_dataloader")):
            return frame.f_code.co_name == "__init__"
        if module == "torch.utils.data._utils.worker":
            return False  # a worker's own child
        frame = frame.f_back
    return False


@functools.cache
def _shield_spawned_workers() -> None:
    """They inherit the mask, and so are safe from their start, in every thread."""
    from multiprocessing import context, resource_tracker

    launch = context.SpawnProcess._Popen

    def launch_shielded(process: Any) -> Any:
        if not forked_by_loader():
            return launch(process)
        resource_tracker.ensure_running()  # its start unblocks SIGTERM
        process._hf_runtime_shield = _ShieldWhenUnpickled()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
        try:
            return launch(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    context.SpawnProcess._Popen = staticmethod(launch_shielded)  # type: ignore[method-assign, assignment]


class _ShieldWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return shield_loader_worker, ()


def shield_loader_worker() -> None:
    """Slurm signals every process of a step. A worker that died of it would fail the rank before it saved.

    torch replaces a worker's SIGTERM handler, but leaves its signal mask alone.
    """
    parent = os.getppid()

    def obey_only_the_parent() -> None:
        while True:
            received = signal.sigwaitinfo(NOTICES)
            if received.si_signo == signal.SIGTERM and (received.si_pid == parent or os.getppid() != parent):
                os._exit(0)  # as torch's own handler does

    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)
    threading.Thread(target=obey_only_the_parent, name="hf-runtime-shield", daemon=True).start()
