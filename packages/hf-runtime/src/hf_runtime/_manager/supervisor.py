"""Runs a command again and again, until it finishes, fails for good, or the manager is told to stop."""

import contextlib
import logging
import math
import os
import random
import resource
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hf_runtime import _launcher
from hf_runtime._api.requests import succeeds
from hf_runtime._backends.activity import Task, path_beside
from hf_runtime._backends.base import SUSPENDED_STATUS
from hf_runtime._backends.hai import Hai
from hf_runtime._backends.slurm import Slurm
from hf_runtime._errors import ClusterError
from hf_runtime._manager import ipc_resources, lifecycle, output, processes, state_file
from hf_runtime._manager.child import Child
from hf_runtime._manager.lifecycle import STOP_SIGNALS, Event, Stage
from hf_runtime._manager.requests import RefusedError, Requests
from hf_runtime._manager.server import Server
from hf_runtime._manager.watchdog import ALLOWED_S, AwakeClock, Watchdog

_log = logging.getLogger("hf_runtime")
WATCHDOG_STATUS = 124  # as timeout(1)
_TICK_S = 0.1
_RECORD_EVERY_S = 60.0
_MAX_BACK_OFF_S = 60
_STABLE_S = 600.0
_INSTANT_SUSPENDS = 20  # in a row, before they are taken for a loop


@dataclass(frozen=True)
class Options:
    command: list[str]
    state_dir: Path | None
    suspend_after_s: float | None
    life_state: int | None
    watchdog_s: float
    max_restarts: int
    policy: lifecycle.Policy


def run(options: Options) -> int:
    """Returns the job's final exit status."""
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_signal_pipe())
        stopping = threading.Event()

        def patience_s() -> float:
            with contextlib.suppress(BlockingIOError):
                if set(os.read(signals, 4096)) & set(STOP_SIGNALS):
                    stopping.set()
            return output.STALL_S if stopping.is_set() else options.policy.grace_s

        streams = stack.enter_context(output.streams(patience_s))
        if Hai.detected() and Hai().can_suspend():
            raise ClusterError(
                "Under `hf-runtime run`, the job would not hear the HAI platform's requests to suspend. "
                "Start it without, since the platform is its manager."
            )
        history = None
        if options.state_dir is not None:
            stack.enter_context(state_file.locked(options.state_dir))
            history = state_file.load(options.state_dir)
        history = _take_over(history or state_file.Record(random.randrange(1, 2**31)), options)
        ipc = stack.enter_context(ipc_resources.held())
        processes.adopt_orphans()  # only now, so that what releases them is not one of our descendants
        server = stack.enter_context(contextlib.closing(Server(ipc.resources.socket, signals)))
        return _Supervisor(options, history, ipc, server, signals, streams, stopping).run()


@contextlib.contextmanager
def _signal_pipe() -> Iterator[int]:
    """Yields a pipe that receives signal numbers. PID 1 gets only the signals that it has handlers for."""
    read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    for number in (*STOP_SIGNALS, signal.SIGUSR2, signal.SIGCHLD):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, lambda *_: None)
    try:
        yield read_end
    finally:
        signal.set_wakeup_fd(-1)
        os.close(read_end)
        os.close(write_end)


def _take_over(history: state_file.Record, options: Options) -> state_file.Record:
    state_file.close_lost_attempt(history)
    if (old := history.resources) is not None:

        def survivors() -> list[int]:
            return processes.started_with("HF_RUNTIME_SOCKET", old.socket)

        if survivors():  # two copies of a job must never write the same checkpoints
            _log.warning("Stopping what is left of the job whose manager was killed.")
            processes.send(survivors(), signal.SIGTERM)
            processes.wait_until(lambda: not survivors(), options.policy.grace_s)
            processes.kill_all(survivors)
        ipc_resources.release(old)
    # Repeating an unfinished job's command line must not undo the state that the job has stored since.
    finished = bool(history.attempts) and history.attempts[-1].outcome == "finished"
    if options.life_state is not None and (finished or options.life_state != history.life_state_option):
        history.life_state = history.life_state_option = options.life_state
    history.command = options.command
    return history


def _back_off_s(in_a_row: int) -> int:
    return min(1 << (in_a_row - 1), _MAX_BACK_OFF_S)


class _Supervisor:
    def __init__(
        self,
        options: Options,
        history: state_file.Record,
        ipc: ipc_resources.IpcResources,
        server: Server,
        signals: int,
        streams: list[output.OutputStream],
        stopping: threading.Event,
    ) -> None:
        self._options = options
        self._history = history
        self._ipc = ipc
        self._server = server
        self._signals = signals
        self._history_dir = options.state_dir or ipc.folder
        self._streams = streams
        self._stopping = stopping
        self._clock = AwakeClock()
        self._is_stored = True
        self._is_stuck = False
        self._state = lifecycle.State(options.policy)
        self._file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):  # each client is a descriptor
            resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limits[1], self._file_limits[1]))

    def run(self) -> int:
        self._history.resources = self._ipc.resources
        try:
            return self._run_attempts()
        finally:
            self._history.resources = None
            self._save()

    def _run_attempts(self) -> int:
        failures = quick_failures = instant_suspends = 0
        while True:
            began = time.monotonic()
            requests, status = self._run_attempt()
            attempt = requests.attempt
            if attempt.outcome == "finished":
                return status
            _log.info("Attempt %d %s: %s.", attempt.number, attempt.outcome, attempt.reason)
            if self._state.stop_signal is not None:
                if status == SUSPENDED_STATUS and Slurm.detected():
                    succeeds(
                        "The requeue", lambda: Slurm().announce_suspend(60, self._state.stop_signal), False
                    )
                return status
            if self._is_stuck:
                _log.warning("No further attempt on this host, which cannot end the last one's processes.")
                return status
            resume_at = began + _TICK_S  # a command that exits 75 at once must not spin
            instant = (
                attempt.outcome == "suspended" and not self._state.asked and time.monotonic() - began < 1
            )
            instant_suspends = instant_suspends + 1 if instant else 0
            if instant_suspends > _INSTANT_SUSPENDS:
                pause_s = _back_off_s(instant_suspends - _INSTANT_SUSPENDS)
                _log.warning(
                    "The job keeps exiting 75 at once, unasked. The next attempt is in %d s.", pause_s
                )
                resume_at = time.monotonic() + pause_s
            if attempt.outcome != "suspended":
                failures += 1
                if failures > self._options.max_restarts:
                    return status
                quick_failures = 1 if time.monotonic() - began > _STABLE_S else quick_failures + 1
                pause_s = _back_off_s(quick_failures)
                _log.info("Restart %d of %d in %d s.", failures, self._options.max_restarts, pause_s)
                resume_at = time.monotonic() + pause_s
            while time.monotonic() < resume_at:
                self._serve(requests, None)
                if self._state.stop_signal is not None:
                    return status

    def _run_attempt(self) -> tuple[Requests, int]:
        options, watchdog, silence = self._options, Watchdog(), None
        suspend_at = time.monotonic() + (options.suspend_after_s or math.inf)
        self._ipc.reset(options.watchdog_s)
        self._state = lifecycle.State(options.policy)
        self._on(Event.TICK)
        self._save()  # before the job exists, so that a later manager can always find it
        started_at = time.time()
        child = Child(options.command, self._environment(suspend_at), self._file_limits, self._streams)
        requests = Requests(self._history, state_file.Attempt(len(self._history.attempts) + 1, started_at))
        self._history.attempts.append(requests.attempt)
        with contextlib.closing(child):
            self._save()
            while (code := child.poll()) is None:
                self._serve(requests, child)
                if time.monotonic() >= suspend_at:
                    self._on(f"--suspend-after {options.suspend_after_s:g}")
                if self._is_out_of_time(requests, child):
                    child.kill()
                elif not silence and (silence := self._ask(watchdog, child)):
                    _log.warning(
                        "Watchdog: %s, and no step. The stacks of the job's Python processes follow.", silence
                    )
                    child.show_stacks()
                    child.kill()
            if self._state.stage is not Stage.KILLING:
                self._let_ranks_finish(requests, child)
        self._is_stuck = child.is_stuck
        if requests.said_finished is None and code == 0 and self._state.asked:
            with contextlib.suppress(ClusterError):
                outcome = _launcher.report(self._history_dir, started_at).get("outcome")
                requests.said_finished = outcome and outcome == "succeeded"
        outcome, reason, status = _judge(requests, code, silence, self._state)
        requests.close(outcome, reason, status)
        self._save()
        return requests, status

    def _on(self, event: Event | signal.Signals | str) -> None:
        self._state = lifecycle.next_state(self._state, event, self._clock())
        if self._state.asked:
            self._ipc.raise_flag()  # before any write to the state folder, which may be slow
        if self._state.stop_signal:
            self._stopping.set()
        for stream in self._streams:
            stream.is_hurried = self._state.stage > Stage.RUNNING

    def _ask(self, watchdog: Watchdog, child: Child) -> str | None:
        activity, now = self._ipc.activity, self._clock()
        allowed_s = [each for task, each in ALLOWED_S.items() if activity.is_running(task)]
        is_busy = child.waits_for_reader or (activity.is_running(Task.CHECKPOINT) and child.is_writing())
        if activity.is_running(Task.SUSPEND) or (
            self._state.stage > Stage.RUNNING and self._ipc.has_listener
        ):
            allowed_s.append(self._options.policy.grace_s)
        signs = (child.bytes_heard, activity.touched_ns(), is_busy and now)
        return watchdog.verdict(now, signs, self._ipc.watchdog_s, max(allowed_s, default=0))

    def _is_out_of_time(self, requests: Requests, child: Child) -> bool:
        is_writing = math.isfinite(self._state.kill_at) and child.is_writing()
        self._on(Event.TICK_WHILE_WRITING if is_writing else Event.TICK)
        if self._state.stage is not Stage.KILLING:
            return False
        is_saving = is_writing or any(map(self._ipc.activity.is_running, (Task.SUSPEND, Task.CHECKPOINT)))
        if is_saving and not requests.said_saved:
            _log.warning(
                "The job is killed while it is saving, so that save is lost. Give it a longer --grace."
            )
        else:
            _log.warning("The job has not ended by itself, so it is killed.")
        return True

    def _let_ranks_finish(self, requests: Requests, child: Child) -> None:
        """A signal kills a wrapping shell at once, while the ranks below it are still saving."""
        self._serve(requests, child, wait_s=0)
        while self._state.stop_signal and (self._ipc.has_listener or child.is_handling_signal):
            if self._is_out_of_time(requests, child):
                return
            self._serve(requests, child)
            child.poll()

    def _serve(self, requests: Requests, child: Child | None, wait_s: float = _TICK_S) -> None:
        received = self._server.receive(wait_s)
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._signals, 4096):
                if number != signal.SIGCHLD:
                    self._signal(signal.Signals(number), child)
        verdicts = []
        for _, request in received:
            try:
                if child is None:
                    raise RefusedError("no attempt is running; the job is waiting to restart")
                if event := requests.handle(request, is_asked=bool(self._state.asked)):
                    self._on(event)
                verdicts.append((True, "ok"))
            except RefusedError as refusal:
                verdicts.append((False, str(refusal)))
        # One write covers the whole batch, and comes first: a client that is answered may exit at once.
        changed = any(success for success, _ in verdicts)
        if changed or time.time() - self._history.updated_at > (_RECORD_EVERY_S if self._is_stored else 1):
            self._save()
        for (connection, _), (success, message) in zip(received, verdicts, strict=True):
            self._server.reply(connection, success, message)

    def _signal(self, number: signal.Signals, child: Child | None) -> None:
        self._on(number)
        if self._state.stage is Stage.STOPPING and self._state.stop_signal == number:
            _log.info(
                "%s: suspending.%s", number.name, " Ctrl-C again kills the job." * (number == signal.SIGINT)
            )
            if child is not None and not self._ipc.has_listener:
                child.signal(number)  # it would never see the flag

    def _environment(self, suspend_at: float) -> dict[str, str]:
        resources = self._ipc.resources
        inherited = {name: value for name, value in os.environ.items() if name != "HF_RUNTIME_BACKEND"}
        return {
            "PYTHONUNBUFFERED": "1",  # output held in a buffer would look like silence
            "HF_RUNTIME_JOB_NAME": os.path.basename(self._options.command[0]),
            **inherited,
            "PYTHONFAULTHANDLER": "1",
            **_launcher.variables(self._history_dir, path_beside(resources.socket)),
            "HF_RUNTIME_SOCKET": resources.socket,
            "HF_RUNTIME_SUSPEND_KEY": str(resources.suspend_key),
            "HF_RUNTIME_WATCHDOG_KEY": str(resources.watchdog_key),
            "HF_RUNTIME_JOB_ID": str(self._history.job_id),
            "HF_RUNTIME_LIFE_STATE": str(self._history.life_state),
            "HF_RUNTIME_DEADLINE": repr(suspend_at) if math.isfinite(suspend_at) else "",
        }

    def _save(self) -> None:
        try:
            if self._options.state_dir is not None:
                state_file.save(self._options.state_dir, self._history)
        except OSError as error:  # a full disk is no reason to end a healthy job
            if self._is_stored:
                _log.warning(
                    "Cannot write to %s: %s. Until that works, only this manager knows the history and the life state.",
                    self._options.state_dir,
                    error.strerror,
                )
            self._is_stored = False
        else:
            self._is_stored = True


def _judge(
    requests: Requests, code: int, silence: str | None, state: lifecycle.State
) -> tuple[str, str, int]:
    """An attempt's outcome, the reason for it, and its exit status."""
    stop_signal = state.stop_signal
    # torchrun and shell scripts hide a rank's 75, so a clean go_suspend counts whatever the status.
    if code == SUSPENDED_STATUS or (requests.said_saved and not requests.failure):
        return "suspended", state.asked or "the job chose to", SUSPENDED_STATUS
    if silence:
        return "watchdog", silence, WATCHDOG_STATUS
    if code == 0 and stop_signal is not None and not requests.said_finished:
        return "stopped", f"{signal.Signals(stop_signal).name}, and it exited 0 unfinished", SUSPENDED_STATUS
    if code == 0 and state.asked and requests.said_finished is False:
        return "suspended", state.asked, SUSPENDED_STATUS
    if code == 0:
        return "finished", "", 0
    status, how = (
        (code, f"exit status {code}")
        if code > 0
        else (128 - code, f"signal {-code} ({signal.strsignal(-code)})")
    )
    if stop_signal is not None:
        return "stopped", f"{signal.Signals(stop_signal).name}, and it ended unsaved with {how}", status
    return "failed", f"{how}: {requests.failure}" if requests.failure else how, status
