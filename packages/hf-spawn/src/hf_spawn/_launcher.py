"""The `hf-spawn` process: attempts, one after another, until the job is over."""

import importlib.util
import math
import os
import resource
import signal
import socket
import time
from dataclasses import replace

import psutil

from hf_spawn import _binding, _kernel, _preload, _report
from hf_spawn._attempt import Attempt, Site, template_lost
from hf_spawn._console import open_consoles
from hf_spawn._exceptions import UsageError
from hf_spawn._forker import Forker, TemplateLost
from hf_spawn._job import ENDING_SIGNALS, Job, has_torch
from hf_spawn._logs import FAILURE_FILE, LogFolder
from hf_spawn._loop import Loop
from hf_spawn._many_nodes import ManyNodes
from hf_spawn._nodes import JobAlreadyOver, MeetingFailed, Nodes, Round
from hf_spawn._one_node import OneNode
from hf_spawn._outcome import SUSPENDED, Ending, NodeResult
from hf_spawn._rank import Script
from hf_spawn._signals import SignalPipe
from hf_spawn._template import Setup
from hf_spawn._tree import descendants, kill_all
from hf_spawn._verdict import Verdict, judge

_READER_PATIENCE_S = 15.0  # at the end, for a reader of our output that takes nothing
_REMINDER_S = 15.0
_SAME_SIGNAL_S = 1.0  # Slurm signals both the launcher and the template


class Launcher:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._loop = Loop()
        self._signals = SignalPipe({*job.signals, signal.SIGCHLD})
        self._loop.watch(self._signals.fd, self._on_signals)
        self._consoles = open_consoles()
        self._strangers = set(descendants(os.getpid()))  # a shell's background jobs, if it exec'd us
        self._attempt: Attempt | None = None
        self._forker: Forker | None = None
        self._said: set[str] = set()
        self._signalled: dict[int, tuple[float, bool]] = {}
        self._interrupt: int | None = None
        self._impatient = False  # not to wait for the other nodes' results
        self._restarts = 0
        self._exchanging = False

    def run(self) -> int:
        """Returns the exit status."""
        job, meeting = self._job, self._job.meeting
        alone = meeting.max_nodes == 1 and meeting.backend in ("static", "c10d")
        nodes: Nodes
        nodes = (
            OneNode(meeting, job.ranks, has_torch()) if alone else ManyNodes(self._loop, meeting, job.ranks)
        )
        unbound = [None] * job.ranks
        placements = _binding.plan(job.ranks, self._say, None, job.exclusive_cores) if job.bind else unbound
        devices = _binding.device_names(range(job.ranks))
        site = Site(job, self._loop, nodes, self._consoles, placements, devices, self._say_once)
        logs = LogFolder(job.logs, meeting.run_id)
        if logs.is_kept and job.logs.folder is None:
            self._say(f"logs are in {logs.path}")
        _kernel.adopt_orphans()
        try:
            status = self._run_attempts(site, logs)
            nodes.leave(job_is_over=self._interrupt is None or status == SUSPENDED)
            return status
        except JobAlreadyOver:
            self._say("the job finished without needing this node")
            return 0
        except MeetingFailed as error:
            self._say(f"the nodes did not meet at {meeting.endpoint}: {error}")
            return 1
        finally:
            self._end_template()
            logs.close()
            self._flush()

    def _run_attempts(self, site: Site, logs: LogFolder) -> int:
        while True:
            verdict = self._run_attempt(site, logs)
            if verdict is None:  # stopped before the ranks started, so there is nothing to save
                number = self._interrupt or 0
                return SUSPENDED if number == signal.SIGUSR2 else 128 + number
            if verdict.state == "succeeded":
                return 0
            if verdict.state == "suspended":
                return SUSPENDED
            cause = verdict.first_cause
            if cause and not (self._interrupt and cause.status == -self._interrupt):
                self._report(verdict, cause, logs)
            if self._interrupt:
                return 128 + self._interrupt
            if verdict.state == "regrouping":
                self._say("restarting to let another node in")
            elif self._restarts >= self._job.max_restarts:
                return 1
            else:
                self._restarts += 1
                self._say(f"restart {self._restarts} of {self._job.max_restarts}")

    def _join(self, nodes: Nodes, forker: Forker) -> Round | None:
        meeting = self._job.meeting
        text = f"still waiting for {meeting.min_nodes} nodes to meet at {meeting.endpoint}"
        delay_s = _REMINDER_S if meeting.min_nodes > 1 else math.inf
        reminder = self._loop.call_later(delay_s, lambda: self._say(text))
        try:
            return nodes.join(forker, self._restarts, lambda: self._interrupt)
        finally:
            self._loop.cancel(reminder)

    def _run_attempt(self, site: Site, logs: LogFolder) -> Verdict | None:
        if self._forker is None or self._forker.lost:
            self._end_template()
            self._forker = self._start_template(site, logs)
        self._exchanging = False
        forker = self._forker
        self._loop.run_until(lambda: forker.ready or forker.lost or self._interrupt)
        try:
            fresh_interpreter = self._must_exec(forker)
            round_ = None if self._interrupt else self._join(site.nodes, forker)
        except TemplateLost:
            return judge([NodeResult([template_lost()])])
        if round_ is None:
            return None

        self._restarts = round_.restarts
        self._attempt = Attempt(site, round_, logs)
        result = self._attempt.run(forker, fresh_interpreter, lambda: self._sweep(forker, site.nodes))
        self._attempt, self._exchanging = None, True
        statuses = {ending.status for ending in result.endings}
        if self._interrupt and statuses != {0} and SUSPENDED not in statuses:
            self._impatient = True
            host = socket.gethostname()
            message = f"hf-spawn on host {host} was ended by {_kernel.signal_name(self._interrupt)}"
            ending = Ending("signal", None, message, time.time(), -self._interrupt, host=host)
            result = replace(result, endings=[*result.endings, ending])
        return judge(site.nodes.exchange(result, lambda: self._impatient))

    def _start_template(self, site: Site, logs: LogFolder) -> Forker:
        job = self._job
        environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", **os.environ}
        environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = job.signals_flag
        if threads := _binding.thread_count(site.placements):
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        preload = self._plan_preload()
        script = job.command if preload and isinstance(job.command, Script) else None
        setup = Setup(os.getpid(), job.signals, preload.modules if preload else (), script, logs)
        forker = Forker(self._loop, setup, environment, lambda number: self._on_signal(number, False))
        # We hold four descriptors for each rank. The ranks keep the limit that the user set.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        return forker

    def _plan_preload(self) -> _preload.Preload | None:
        """None where ranks are to be exec'd."""
        job = self._job
        if job.preload is None or not isinstance(job.command, Script):
            return None
        if job.own_devices:
            reason: str | None = "--virtual-local-rank gives each rank its own visible devices"
        elif not job.preload and importlib.util.find_spec("torch_npu"):
            reason = "torch_npu is installed, and forking is unproven on NPUs (--preload torch tries it)"
        else:
            preload = _preload.plan(job.command, job.preload, has_torch())
            if (reason := preload.exec_reason) is None:
                return preload
        self._say_once(f"starting each rank in a fresh interpreter: {reason}")
        return None

    def _must_exec(self, forker: Forker) -> bool:
        if forker.ready is None:
            if forker.lost:
                raise TemplateLost
            return True
        if forker.ready.failed_module in (self._job.preload or ()):
            raise UsageError(f"--preload: {forker.ready.exec_reason}.")
        if forker.ready.exec_reason:
            self._say_once(f"starting each rank in a fresh interpreter: {forker.ready.exec_reason}")
        return not forker.ready.can_fork

    def _sweep(self, forker: Forker, nodes: Nodes) -> None:
        """Kill what an attempt has left: data-loader workers hold device memory."""
        kept = () if forker.lost else (forker.pid, nodes.helper_pid)
        kill_all(lambda: [process for process in self._own_processes() if process.pid not in kept])

    def _own_processes(self) -> list[psutil.Process]:
        strangers = self._strangers | {p for stranger in self._strangers for p in descendants(stranger.pid)}
        return [process for process in descendants(os.getpid()) if process not in strangers]

    def _end_template(self) -> None:
        if self._forker:
            kill_all(self._own_processes)
            self._forker.close()
            self._forker = None
            _kernel.reap_children()

    def _on_signals(self) -> None:
        for number in self._signals.read():
            if number == signal.SIGCHLD:
                _kernel.reap_children()  # as PID 1 of a container, we are sent every orphan
            else:
                self._on_signal(number, True)

    def _on_signal(self, number: int, to_launcher: bool) -> None:
        at, was_to_launcher = self._signalled.get(number, (0.0, to_launcher))
        if was_to_launcher != to_launcher and time.monotonic() - at < _SAME_SIGNAL_S:
            return
        self._signalled[number] = (time.monotonic(), to_launcher)
        supervisor = self._attempt.supervisor if self._attempt else None
        if supervisor is None:
            if number in ENDING_SIGNALS or (number == signal.SIGUSR2 and not self._exchanging):
                self._interrupt = self._interrupt or number
                self._impatient = True
        elif number not in ENDING_SIGNALS:
            supervisor.send(number)
        elif number == signal.SIGINT and self._interrupt:
            supervisor.kill()
        else:
            if number == signal.SIGINT:
                self._say("stopping the ranks; Ctrl-C again kills them")
            self._interrupt = self._interrupt or number
            supervisor.interrupt(number)

    def _report(self, verdict: Verdict, cause: Ending, logs: LogFolder) -> None:
        text = f"the job failed, {_report.to_text(verdict, cause)}"
        if logs.is_kept:
            document = _report.to_json(verdict, cause, self._restarts)
            try:
                for path in (logs.file(self._restarts, FAILURE_FILE), logs.root / FAILURE_FILE):
                    _report.save(document, path)
                text += f"\nthis report is in {logs.root / FAILURE_FILE}"
            except OSError as error:
                text += f"\nthis report could not be saved: {error}"
        self._say(text)

    def _say(self, text: str) -> None:
        self._consoles[2].write(self, f"hf-spawn: {text}\n".encode(errors="backslashreplace"))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def _flush(self) -> None:
        for console in self._consoles.values():
            while not console.wait_until_written(0.1):
                patience_s = 1.0 if self._interrupt else _READER_PATIENCE_S
                if time.monotonic() - console.progress_at > patience_s:
                    break
                self._loop.run_until(lambda: False, 0)
