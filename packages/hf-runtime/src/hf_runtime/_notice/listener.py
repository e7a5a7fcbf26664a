"""Catches a suspend notice whenever it comes, and holds it until the job asks."""

import atexit
import contextlib
import logging
import os
import threading
import time

from hf_runtime import _environment
from hf_runtime import _progress as progress
from hf_runtime._backends import Backend, current, detect
from hf_runtime._errors import ClusterError, as_seconds
from hf_runtime._hai.segments import LOWERED, RAISED
from hf_runtime._notice import signals

_log = logging.getLogger("hf_runtime")
_POLL_S = 0.02
_ACKNOWLEDGE_TIMEOUT_S = 500.0
# The platform kills the job seconds after a notice, so saving must not wait long for a slow manager.
_ACKNOWLEDGE_WAIT_S = 2.0

# All that an idle poll reads: the cluster's own flag, or a constant. An odd byte means "look closer".
_alarm: bytes | memoryview = RAISED


class Listener:
    """One process's knowledge of the notice. Signal handlers write to it, so it takes no lock there."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.noticed = False
        self.has_told = False  # a poll has returned true
        self.is_finished = False
        self.signal_number: int | None = None
        self.last_save_s = 0.0
        self.last_step_s = 0.0
        self._starting = threading.RLock()
        self._started = False
        self._handlers_due = backend.takes_signals
        self._flag: bytes | memoryview = LOWERED
        self._owes_acknowledgement = False
        self._acknowledging = threading.Lock()
        self._acknowledged = threading.Event()
        self._acknowledgement_error: ClusterError | None = None
        self._awaited = False
        self._warned = False
        self._has_shared_signal = False

    def start(self) -> None:
        if (self._started and not self._handlers_due) or signals.in_loader_worker():
            return
        with self._starting:
            if self._handlers_due and threading.current_thread() is threading.main_thread():
                signals.install(self._on_signal)
                self._handlers_due = False
            if not self._started:
                self._start_watching()
                self._started = True
            self._publish()

    def poll(self) -> bool:
        self.start()
        if not self.noticed and self._flag[0] & 1:
            self._notice()
        return self.noticed

    def hear_from_peer(self) -> None:
        """Another rank had the notice, and has acknowledged it."""
        self.noticed = True
        self._publish()

    def await_acknowledgement(self, timeout_s: float, raise_exception: bool) -> None:
        """Only the first call waits."""
        if self._awaited or not self._owes_acknowledgement:
            return
        self._awaited = True
        self._begin_acknowledging()
        wait_s = timeout_s if raise_exception else min(timeout_s, _ACKNOWLEDGE_WAIT_S)
        if not self._acknowledged.wait(wait_s) and raise_exception:
            raise ClusterError(f"The manager did not take the acknowledgement in {wait_s:g} s.")
        if self._acknowledgement_error and raise_exception:
            raise self._acknowledgement_error

    def _start_watching(self) -> None:
        if self.backend.name == "none":
            return
        if self._handlers_due:
            _log.warning("Signals are not caught yet: call hf_runtime.start() from the main thread.")
        self._look()
        atexit.register(self._at_exit, os.getpid())
        threading.Thread(target=self._watch, name="hf-runtime-listener", daemon=True).start()

    def _watch(self) -> None:
        if _environment.is_first_rank() or _environment.leads_its_node():
            self.backend.report({"source": "listening", "at": time.time()})
        while not self.noticed:
            time.sleep(_POLL_S)
            self._look()
            if self.backend.takes_signals and not self._handlers_due and signals.is_replaced():
                self._handlers_due = True  # the next poll puts ours in front again
                self._publish()
        self._begin_acknowledging()

    def _at_exit(self, pid: int) -> None:
        if pid != os.getpid() or self.is_finished or not (self.noticed or self._flag[0] & 1):
            return
        if self.has_told:
            if self.backend.can_suspend() and self.backend.exit_status != 0:  # a simulated suspend exits 0
                progress.exiting(is_finished=False)
        elif not self._has_shared_signal and signals.are_ours_alone():
            progress.exiting(is_finished=True)  # it had no way to learn of the notice, so it ran to its end

    def _look(self) -> None:
        try:
            flag = self.backend.flag()
            if flag is not None and flag is not self._flag:
                self._flag = flag
                self._publish()
            # Agreeing takes up to two steps, and a save can be slower than the last one.
            if self._flag[0] & 1 or self.backend.time_is_up(2 * self.last_step_s + 1.5 * self.last_save_s):
                self._notice()
        except ClusterError as error:
            _log.log(logging.DEBUG if self._warned else logging.WARNING, "%s", error)
            self._warned = True

    def _on_signal(self, number: int) -> None:
        self.signal_number = number
        self._has_shared_signal |= not signals.are_ours_alone()
        self._notice()

    def _notice(self) -> None:
        self._owes_acknowledgement = self.noticed = True
        self._publish()

    def _publish(self) -> None:
        global _alarm
        _alarm = self._flag
        if self.noticed or self._handlers_due:  # checked second, so that no notice is overwritten
            _alarm = RAISED

    def _begin_acknowledging(self) -> None:
        if self._owes_acknowledgement and self._acknowledging.acquire(blocking=False):
            threading.Thread(target=self._acknowledge, name="hf-runtime-acknowledge", daemon=True).start()

    def _acknowledge(self) -> None:
        try:
            self.backend.acknowledge(_ACKNOWLEDGE_TIMEOUT_S)
        except ClusterError as error:
            _log.warning("The suspend notice was not acknowledged. %s", error)
            self._acknowledgement_error = error
        self._acknowledged.set()


_listener: Listener | None = None
_creating = threading.RLock()  # a signal handler of the user's may call us while we hold it


def listener() -> Listener:
    global _listener
    with _creating:
        _listener = _listener or Listener(current())
        return _listener


def start() -> None:
    """Begins to listen for a suspend notice. The first poll implies it; call it sooner to cover start-up."""
    listener().start()


def receive_suspend_command(timeout: float = 500, raise_exception: bool = False) -> bool:
    """True once this process has been asked to suspend. With several ranks, use `should_suspend`."""
    if not _alarm[0] & 1:
        return False
    if not listener().poll():
        return False
    listener().has_told = True
    listener().await_acknowledgement(as_seconds(timeout, "`timeout`"), raise_exception)
    return True


def _after_fork() -> None:
    """The child has none of our threads, so it starts again if it ever polls."""
    global _alarm, _creating, _listener
    _alarm, _creating, _listener = RAISED, threading.RLock(), None
    signals.leave_forked_child()
    with contextlib.suppress(ClusterError):
        if signals.forked_by_loader() and detect().takes_signals:
            signals.shield_loader_worker()


os.register_at_fork(after_in_child=_after_fork)
