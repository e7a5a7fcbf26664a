"""Watching the ranks of one attempt on one node, and stopping the rest when one fails."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from hf_spawn._diagnosis.first_cause import is_timeout
from hf_spawn._diagnosis.stacks import crash_stack, read_stacks
from hf_spawn._os import cgroup
from hf_spawn._os.loop import Loop, Timer
from hf_spawn._os.signals import signal_name
from hf_spawn._protocol.channel import Channel
from hf_spawn._protocol.events import Collectives, Exiting, NodeEvent, Raised, Warned
from hf_spawn._protocol.results import SUSPENDED, Identity, NodeResult, RankExit, Snapshot

_ECHO_WAIT_S = 2.0  # how long the cause of an echo has to show itself
_SAVE_WAIT_S = 600.0  # how long the others may go on saving after one rank has exited 75
_STACK_WAIT_S = 5.0


@dataclass(frozen=True)
class Grace:
    """Seconds between a request to stop and SIGKILL."""

    after_signal_s: float = 30.0
    after_failure_s: float = 3.0  # short: without the failed rank, the others cannot save together


@dataclass(eq=False)
class Rank:
    who: Identity
    channel: Channel
    stderr_tail: Callable[[], str] = str  # the end of its standard error, where we relay that
    leads_group: bool = False  # signals go to its whole process group
    stop_mark: Path | None = None  # made before a SIGTERM that is our own doing, and not the cluster's
    rank_exit: RankExit | None = None  # can be known while it still runs its exit handlers
    exited: bool = False
    collectives: list[dict[str, Any]] | None = None
    signals_sent: set[int] = field(default_factory=set)


class Supervisor:
    """Its owner starts the ranks, calls `exited` for each, and runs the loop until `done`."""

    def __init__(
        self,
        loop: Loop,
        grace: Grace,
        warn: Callable[[str], None],
        announce: Callable[[NodeEvent], None] = lambda event: None,
        dump_folder: Path | None = None,
    ) -> None:
        self.grace = grace
        self.ranks: list[Rank] = []
        self._loop = loop
        self._warn = warn
        self._announce = announce
        self._dump_folder = dump_folder
        self._state: Literal["running", "interrupted", "suspending", "stopping"] = "running"
        self._oom_kills = cgroup.oom_kills()
        self._warned = False
        self._timers: list[Timer] = []
        self._snapshots: list[Snapshot] = []
        self._hang = ""

    @property
    def done(self) -> bool:
        return all(rank.exited for rank in self.ranks)

    @property
    def running(self) -> bool:
        """True until something has begun to end the attempt."""
        return self._state == "running"

    def add(self, rank: Rank) -> None:
        self.ranks.append(rank)
        rank.channel.rank_bell.close()
        self._loop.watch(rank.channel.bell.fileno(), partial(self._on_bell, rank))

    def exited(self, rank: Rank, status: int) -> None:
        rank.exited = True
        # Another rank may have said why first, and its event may be waiting behind this exit.
        for each in self.ranks:
            self._read_events(each)
        told = rank.rank_exit
        if told is None or (told.status in (0, SUSPENDED) and status != told.status):
            self._record(rank, self._describe_exit(rank, status))
        elif told.kind == "exit" and told.status and not told.traceback:
            rank.rank_exit = replace(told, traceback=rank.stderr_tail())

    def send(self, number: int, spare: Rank | None = None) -> None:
        for rank in self.ranks:
            if not rank.exited and rank is not spare:
                self._send(rank, number)

    def interrupt(self, number: int) -> None:
        """Pass on a signal that asks the job to end. One rank's exit no longer cuts the others short."""
        self.send(number)
        self.send(signal.SIGCONT)
        if self._state == "running":
            self._enter("interrupted")
            self._after(self.grace.after_signal_s, self.kill)

    def suspend(self) -> None:
        if self._state in ("running", "interrupted"):
            self._enter("suspending")
            self._after(max(_SAVE_WAIT_S, self.grace.after_signal_s), self.kill)

    def stop(self, grace_s: float | None = None, spare: Rank | None = None) -> None:
        """End the attempt. `spare` has failed, and gets the long grace period for its exit handlers."""
        if self._state == "running":
            self._enter("stopping")
            with contextlib.suppress(OSError):
                for mark in filter(None, (rank.stop_mark for rank in self.ranks)):
                    mark.touch()
            self.send(signal.SIGTERM, spare)
            self.send(signal.SIGCONT)
            grace_s = self.grace.after_failure_s if grace_s is None else grace_s
            self._after(grace_s, partial(self.send, signal.SIGKILL, spare))
            self._after(max(grace_s, self.grace.after_signal_s), self.kill)

    def kill(self) -> None:
        self._enter("stopping")
        self.send(signal.SIGKILL)

    def stop_hung(self, reason: str) -> None:
        """Take every rank's stack, then end the attempt."""
        if self._state == "suspending":
            self.kill()
        if self._state != "running":
            return
        self._snapshots = self._take_snapshots(wake=True)
        self._hang = reason
        self.stop()

    def snapshots(self) -> list[Snapshot]:
        """What each rank is doing. The job goes on as it was, and a stopped process stays stopped."""
        return self._take_snapshots(wake=False)

    def _take_snapshots(self, wake: bool) -> list[Snapshot]:
        live = [rank for rank in self.ranks if not rank.exited]
        for rank in live:
            rank.collectives = None
            rank.channel.ask_for_collectives()
        self._await_collectives(live)
        stacks = read_stacks([rank.who.pid for rank in live], _STACK_WAIT_S, wake=wake)
        # A rank that has only reported an echo is on its way out, and no suspect.
        live = [rank for rank in live if not (rank.rank_exit and rank.rank_exit.echo)]
        return [Snapshot(rank.who, stacks[rank.who.pid], rank.collectives) for rank in live]

    def finish(self) -> NodeResult:
        self._enter("stopping")
        for rank in self.ranks:
            self._loop.unwatch(rank.channel.bell.fileno())
            rank.channel.close()
        return NodeResult(
            [rank.rank_exit for rank in self.ranks if rank.rank_exit], self._snapshots, self._hang
        )

    def _await_collectives(self, ranks: list[Rank]) -> None:
        # Before the stacks, whose signal can wake a rank. One that holds the GIL never answers.
        waiting = Loop()
        for rank in ranks:
            waiting.watch(rank.channel.bell.fileno(), partial(self._on_bell, rank, waiting))
        waiting.run_until(lambda: all(rank.collectives is not None for rank in ranks), timeout_s=1.0)

    def _enter(self, state: Literal["interrupted", "suspending", "stopping"]) -> None:
        self._state = state
        while self._timers:
            self._loop.cancel(self._timers.pop())

    def _after(self, delay_s: float, callback: Callable[[], None]) -> None:
        self._timers.append(self._loop.call_later(delay_s, callback))

    def _send(self, rank: Rank, number: int) -> None:
        rank.signals_sent.add(number)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            whole_group = rank.leads_group and os.getpgid(rank.who.pid) == rank.who.pid
            (os.killpg if whole_group else os.kill)(rank.who.pid, number)

    def _on_bell(self, rank: Rank, loop: Loop | None = None) -> None:
        if not rank.channel.answer_bell():
            (loop or self._loop).unwatch(rank.channel.bell.fileno())
        self._read_events(rank)

    def _read_events(self, rank: Rank) -> None:
        for event in rank.channel.new_events():
            describe = partial(RankExit, who=rank.who, time=event.time)
            match event:
                case Collectives(entries):
                    rank.collectives = entries
                case Warned(message) if not self._warned:
                    self._warn(message)
                    self._warned = True
                case Exiting(status, message, echo):
                    message = f"exited with status {status}: {message}".rstrip(": ")
                    self._record(rank, describe("exit", message=message, status=status, echo=echo))
                case Raised(message, text, echo):
                    self._record(
                        rank, describe("exception", message=message, status=1, traceback=text, echo=echo)
                    )

    def _describe_exit(self, rank: Rank, status: int) -> RankExit:
        describe = partial(RankExit, who=rank.who, time=time.time(), status=status)
        if status >= 0:
            stderr_tail = rank.stderr_tail() if status else ""
            return describe("exit", message=f"exited with status {status}", traceback=stderr_tail)
        if (
            status == -signal.SIGKILL
            and signal.SIGKILL not in rank.signals_sent
            and cgroup.oom_kills() > self._oom_kills
        ):
            return describe(
                "oom", message="was killed by the kernel: the host or its cgroup ran out of memory"
            )
        stack = crash_stack(rank.channel.crash_text()) or rank.stderr_tail()
        return describe("signal", message=f"was killed by {signal_name(-status)}", traceback=stack)

    def _record(self, rank: Rank, rank_exit: RankExit) -> None:
        asked = self._state == "stopping" or (self._state != "running" and rank_exit.status != SUSPENDED)
        rank.rank_exit = replace(rank_exit, after_stop=asked)
        if rank_exit.status == 0 or asked or self._state == "suspending":
            return
        if rank_exit.status == SUSPENDED:
            self._announce("suspended")
            self.suspend()
        elif rank_exit.echo:
            self._after(_ECHO_WAIT_S, partial(self._on_unexplained, rank_exit))
        else:
            self._announce("failed")
            self.stop(spare=rank)

    def _on_unexplained(self, echo: RankExit) -> None:
        if is_timeout(echo):
            self._announce("hung")
            self.stop_hung("a collective timed out")
        else:
            self._announce("failed")
            self.stop()
