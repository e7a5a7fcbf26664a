"""spawn, fork and start_processes: torch.multiprocessing's functions, with binding and a first cause."""

import contextlib
import logging
import multiprocessing
import operator
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import hf_numa
from hf_spawn._diagnosis import failure_report
from hf_spawn._diagnosis.first_cause import Verdict, judge
from hf_spawn._errors import provider
from hf_spawn._monitor.supervisor import Grace, Rank, Supervisor
from hf_spawn._multiprocessing import orphan_killer, private_store
from hf_spawn._os.devices import initialised_device
from hf_spawn._os.loop import Loop
from hf_spawn._os.process_tree import open_exit_fd
from hf_spawn._os.signals import forward_signals, signal_name
from hf_spawn._protocol.channel import Channel
from hf_spawn._protocol.contract import SUSPENDED
from hf_spawn._protocol.results import Identity
from hf_spawn._rank import binding
from hf_spawn._rank.client import RankClient
from hf_spawn._rank.import_hook import when_imported
from hf_spawn._rank.main import reseed
from hf_spawn._rank.torch_hooks.waits import watch_collectives

_log = logging.getLogger("hf_spawn")
_START_METHODS = ("spawn", "fork", "forkserver")


class ProcessContext:
    """The processes of one `start_processes` call, in `processes`. Not to be constructed directly."""

    def __init__(self) -> None:
        self.processes: list[BaseProcess] = []
        self._loop = Loop()
        self._supervisor = Supervisor(self._loop, Grace(), _log.warning)
        self._mark = orphan_killer.new_mark()
        self._verdict: Verdict | None = None
        self._terminated = False  # by a SIGTERM that the program has no handler for
        self._cleanup = contextlib.ExitStack()

    @property
    def sentinels(self) -> dict[int, int]:
        """The index of each process that has not been joined, by its multiprocessing sentinel."""
        ranks = self._supervisor.ranks
        return {process.sentinel: i for i, process in enumerate(self.processes) if not ranks[i].exited}

    def pids(self) -> list[int]:
        return [rank.who.pid for rank in self._supervisor.ranks]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """True once all processes have succeeded, false if `timeout` seconds pass first.

        If one fails, the others get SIGTERM, then SIGKILL after `grace_period` seconds, and the first cause
        is raised. If one exits with status 75, the others may finish, and SystemExit(75) is raised.
        SIGTERM and SIGUSR2 that arrive meanwhile are passed on, so that the processes can save.
        """
        supervisor = self._supervisor
        if grace_period is not None:
            supervisor.grace = replace(supervisor.grace, after_failure_s=grace_period)
        if self._verdict is None:
            with forward_signals(self._loop, (signal.SIGTERM, signal.SIGUSR2), self._pass_on):
                if not self._loop.run_until(lambda: supervisor.done, timeout):
                    return False
            self._verdict = self._finish()
            if self._terminated and self._verdict.state != "suspended":
                signal.raise_signal(signal.SIGTERM)
        if self._verdict.state == "suspended":
            raise SystemExit(SUSPENDED)
        if self._verdict.state == "failed":
            raise _to_exception(self._verdict)
        return True

    def _pass_on(self, number: int, is_fatal: bool) -> None:
        if number == signal.SIGTERM and is_fatal:
            self._terminated = True
            self._supervisor.interrupt(number)
        else:
            self._supervisor.send(number)

    def _start(self, make_process: Callable[..., BaseProcess], device: str) -> None:
        channel = Channel()
        fds = (channel.file_fd, channel.rank_bell.fileno())
        # Every start method knows how to hand a Connection to its child.
        with Connection(os.dup(fds[0])) as file, Connection(os.dup(fds[1])) as bell:
            process = make_process(kwargs={"mark": self._mark, "file": file, "bell": bell})
            try:
                process.start()
            except BaseException:
                channel.close()
                raise
        index, pid = len(self.processes), process.pid or 0
        rank = Rank(Identity(index, index, socket.gethostname(), device, pid), channel)
        self.processes.append(process)
        self._supervisor.add(rank)
        exit_fd = open_exit_fd(pid)
        self._cleanup.callback(os.close, exit_fd)
        self._loop.watch(exit_fd, partial(self._on_exit, exit_fd, rank, process))

    def _guard(self) -> None:
        killer = orphan_killer.start(self._mark, self.pids())
        self._cleanup.callback(killer.wait)
        self._cleanup.callback(killer.kill)

    def _on_exit(self, exit_fd: int, rank: Rank, process: BaseProcess) -> None:
        self._loop.unwatch(exit_fd)
        if process.exitcode is not None:
            process.join()  # or multiprocessing keeps it, with its descriptors
            self._supervisor.exited(rank, process.exitcode)
        elif not rank.exited:  # its last threads or its fork server are late, or it cannot be reaped
            self._loop.call_later(0.01, partial(self._on_exit, exit_fd, rank, process))

    def _abandon(self) -> None:
        if self._verdict is None:
            try:
                self._supervisor.stop()
                self._loop.run_until(lambda: self._supervisor.done)
            finally:  # a second Ctrl-C
                self._supervisor.kill()
                self._verdict = self._finish()

    def _finish(self) -> Verdict:
        verdict = judge([self._supervisor.finish()])
        for rank, process in zip(self._supervisor.ranks, self.processes, strict=True):
            if rank.rank_exit and rank.rank_exit.is_unreaped:  # or Python would wait for it at exit
                vars(multiprocessing.process)["_children"].discard(process)
        if verdict.state != "succeeded":
            orphan_killer.kill_marked(self._mark)
        self._cleanup.close()
        return verdict


def _to_exception(verdict: Verdict) -> Exception:
    """The exception that torch would raise, with its wording first and our findings after."""
    classes = provider()
    cause, who = next((e, e.who) for e in (verdict.first_cause, *verdict.others) if e and e.who)
    if verdict.first_cause and not verdict.first_cause.who:  # torch's exceptions must name some process
        text = failure_report.to_text(verdict, verdict.first_cause)
        return classes.ProcessRaisedException(text, who.rank, who.pid)  # type: ignore[no-any-return]
    index, pid, status = who.rank, who.pid, cause.status or 0
    if cause.kind == "exception":
        title = f"\n\n-- Process {index} terminated with the following error:"
        text = "\n".join([title, cause.traceback.rstrip(), *failure_report.aftermath(verdict)])
        error: Exception = classes.ProcessRaisedException(text, index, pid)
    else:
        name = signal_name(-status) if status < 0 else None
        how = f"terminated with signal {name}" if name else f"terminated with exit code {status}"
        text = f"process {index} {'hung' if cause.kind == 'hang' else how}\n{failure_report.to_text(verdict, cause)}"
        error = classes.ProcessExitedException(text, index, pid, status, name)
    return error


def _run(
    fn: Callable[..., object],
    index: int,
    args: tuple[Any, ...],
    placement: hf_numa.Placement | None,
    forked: bool,
    processes: int,
    *,
    mark: str,
    file: Connection,
    bell: Connection,
) -> None:
    orphan_killer.mark_process(mark)
    client = RankClient(os.dup(file.fileno()), os.dup(bell.fileno()), index)
    client.warn(binding.apply(placement))
    if placement and (torch := sys.modules.get("torch")) and torch.get_num_threads() > len(placement.cpus):
        torch.set_num_threads(len(placement.cpus))
    if forked:
        reseed()
    keep_private = partial(private_store.install, processes)
    when_imported({"torch": watch_collectives, "torch.distributed.rendezvous": keep_private})
    client.serve_collectives()
    try:
        fn(index, *args)
    except SystemExit as request:
        client.exiting(request)
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # the parent has had the same Ctrl-C, and prints the one traceback
    except BaseException as error:
        if not client.is_rank:
            raise
        client.raised(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next), whole=True)
        sys.exit(1)
    client.exiting(SystemExit(0))


def _check(fn: object, nprocs: int, start_method: str, devices: Sequence[int] | None) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function to call as fn(i, *args), not {fn!r}")
    if operator.index(nprocs) < 1:
        raise ValueError(f"nprocs must be at least 1, not {nprocs}")
    if start_method not in _START_METHODS:
        raise ValueError(f"start_method must be one of {', '.join(_START_METHODS)}, not {start_method!r}")
    if devices is not None and (len(devices) != nprocs or any(operator.index(d) < 0 for d in devices)):
        raise ValueError(f"devices must hold one index from 0 up for each of {nprocs} processes: {devices}")
    if start_method == "fork" and (runtime := initialised_device()):
        raise RuntimeError(
            f"cannot fork: {runtime} is already initialised in this process, and a forked child cannot use "
            "it. Use hf_spawn.spawn, or fork before the first use of a device (hf_numa.num_gpus() and "
            "num_npus() count devices without initialising them)."
        )


def start_processes(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    bind_numa: bool = True,
    *,
    devices: Sequence[int] | None = None,
) -> ProcessContext | None:
    """Call `fn(i, *args)` in `nprocs` processes, each bound to the NUMA node of its device, if known.

    Returns None when all have succeeded, or with `join=False` a context at once. A failure ends the other
    processes with their descendants, and raises ProcessRaisedException or ProcessExitedException.
    """
    _check(fn, nprocs, start_method, devices)
    args = tuple(args)
    hint = "Pass `devices`, or make only the job's devices visible."
    placements = binding.plan(nprocs, devices, _log.warning, hint) if bind_numa else [None] * nprocs
    process_class = multiprocessing.get_context(start_method).Process  # type: ignore[attr-defined]
    context = ProcessContext()
    try:
        for index, device in enumerate(binding.device_names(range(nprocs) if devices is None else devices)):
            arguments = (fn, index, args, placements[index], start_method != "spawn", nprocs)
            context._start(partial(process_class, target=_run, args=arguments, daemon=daemon), device)
        context._guard()
        if not join:
            return context
        context.join()
    except BaseException:
        context._abandon()
        raise
    return None


def spawn(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    bind_numa: bool = True,
    *,
    devices: Sequence[int] | None = None,
) -> ProcessContext | None:
    """`start_processes` in fresh interpreters. `fn` must be importable and `args` picklable."""
    return start_processes(fn, args, nprocs, join, daemon, "spawn", bind_numa, devices=devices)


def fork(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    bind_numa: bool = True,
    *,
    devices: Sequence[int] | None = None,
) -> ProcessContext | None:
    """`start_processes` in copies of this process, which must not have initialised a device."""
    return start_processes(fn, args, nprocs, join, daemon, "fork", bind_numa, devices=devices)
