"""Watching the ranks of one attempt on one node, and stopping the rest when one fails."""

import base64
import contextlib
import math
import os
import signal
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from hf_spawn._diagnosis.first_cause import LOST_CONTACT, TIMED_OUT
from hf_spawn._diagnosis.peer_errors import abort_for_a_peer, complaint
from hf_spawn._diagnosis.stacks import crash_stack, is_dying, is_exiting, is_stopped, name_all, read_stacks
from hf_spawn._monitor.meter import Meter
from hf_spawn._os import cgroup
from hf_spawn._os.loop import Loop, Timer
from hf_spawn._os.process_tree import ReapDeadline
from hf_spawn._os.signals import signal_name
from hf_spawn._protocol.channel import Channel, find
from hf_spawn._protocol.contract import SUSPENDED
from hf_spawn._protocol.events import Answered, Exiting, NodeEvent, Raised, Warned
from hf_spawn._protocol.results import Activity, Identity, NodeResult, RankExit, Stack, StackSample

_ECHO_WAIT_S = 2.0  # how long the cause of an echo has to show itself
_SAVE_WAIT_S = 600.0  # how long the others may go on saving after one rank has exited 75
_STACK_WAIT_S = 5.0
_ANSWER_WAIT_S = 3.0  # a rank that holds the GIL never answers
_ABORT_WAIT_S = 120.0  # NCCL's watchdog aborts a minute after its message
_LULL_S = 3.0  # in a save's writing, after which it is taken for stuck
_LONGEST_SAVE_S = 3600.0
_POLL_S = 0.1
_REAP_POLL_S = 2.5
DUMPS_FOLDER = "flight_recorder"


@dataclass(frozen=True)
class Grace:
    """Seconds between a request to stop and SIGKILL."""

    after_signal_s: float = 30.0
    after_failure_s: float = 3.0  # short: without the failed rank, the others cannot save together
    is_scheduled: bool = False  # a scheduler follows its SIGTERM with SIGKILL, at a time that only it knows
    waits_for_saves: bool = True  # false where the user has set the time


@dataclass(eq=False)
class Rank:
    who: Identity
    channel: Channel
    stderr_tail: Callable[[], str] = str  # the end of its standard error, where we relay that
    leads_group: bool = False  # signals go to its whole process group
    stop_mark: Path | None = None  # made before a SIGTERM that is our own doing, and not the cluster's
    recent_stderr: Callable[[], str] | None = None  # more of it: a watchdog's last words are long
    is_saving: Callable[[], bool] = bool
    meter: Meter = field(default_factory=Meter)
    rank_exit: RankExit | None = None  # can be known while it still runs its exit handlers
    exited: bool = False
    died_unasked: bool = False  # it was on its way out when we stopped the ranks
    reap_deadline: ReapDeadline | None = None
    activity: Activity | None = None
    dump: str = ""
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
        self.ending_at = math.inf  # when something began to end the attempt
        self.job_is_saving = False  # perhaps on another node, for which these ranks wait
        self._loop = loop
        self._warn = warn
        self._announce = announce
        self._dump_folder = dump_folder
        self._state: Literal["running", "interrupted", "suspending", "stopping"] = "running"
        self._oom_kills = cgroup.oom_kills()
        self._warned = False
        self._timers: list[Timer] = []
        self._samples: list[StackSample] = []
        self._before_abort: dict[Identity, StackSample] = {}
        self._abort_due_at = 0.0
        self._seen_at = 0.0
        self._hang = ""
        self._reaper = loop.call_later(_REAP_POLL_S, self._give_up_on_unreaped)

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
        if rank.exited:  # we had given it up
            return
        rank.exited = True
        # Another rank may have said why first, and its event may be waiting behind this exit.
        for each in self.ranks:
            self._read_events(each)
        told = rank.rank_exit
        if told is None or (told.status in (0, SUSPENDED) and status != told.status):
            self._record(rank, self._describe_exit(rank, status))
        elif told.kind == "exit" and told.status and not told.traceback:
            rank.rank_exit = replace(told, traceback=rank.stderr_tail())

    def send(self, number: int, to: Sequence[Rank] | None = None) -> None:
        ranks = [rank for rank in (self.ranks if to is None else to) if not rank.exited]
        is_fatal = self._state == "stopping" and number in (signal.SIGTERM, signal.SIGKILL)
        if is_fatal and (saving := [rank.who.rank for rank in ranks if rank.is_saving()]):
            self._warn(f"sending {signal_name(number)} to {name_all(saving)} in the middle of a save")
        for rank in ranks:
            self._send(rank, number)

    def interrupt(self, number: int) -> None:
        """Pass on a signal that asks the job to end. One rank's exit no longer cuts the others short."""
        self.send(number)
        self.send(signal.SIGCONT)
        if self._state == "running":
            self._enter("interrupted")
            self._kill_after(self.grace.after_signal_s, signal_name(number), number == signal.SIGTERM)

    def suspend(self) -> None:
        if self._state in ("running", "interrupted"):
            self._enter("suspending")
            is_told = any(signal.SIGTERM in rank.signals_sent for rank in self.ranks)
            self._kill_after(
                max(_SAVE_WAIT_S, self.grace.after_signal_s), "another rank had exited 75", is_told
            )

    def _kill_after(self, delay_s: float, what: str, is_from_scheduler: bool) -> None:
        leaves_it = is_from_scheduler and self.grace.is_scheduled

        def on_time() -> None:
            if ranks := [rank.who.rank for rank in self.ranks if not rank.exited]:
                late = f"{name_all(ranks)} had not ended {delay_s:g} s after {what}"
                if leaves_it:
                    self._warn(f"{late}; a save gets all the time that the scheduler gives")
                else:
                    self._warn(
                        f"{late}, so any save is cut short by SIGKILL. --shutdown-timeout gives more time"
                    )
                    self.kill()

        def is_saving() -> bool:
            return self.job_is_saving

        self._after(
            delay_s, on_time if leaves_it else partial(self._after_saves, self.ranks, on_time, is_saving)
        )

    def _after_saves(
        self,
        ranks: Sequence[Rank],
        action: Callable[[], None],
        is_saving: Callable[[], bool] = bool,
        is_over: Callable[[], bool] = bool,
    ) -> None:
        """Act once these ranks have stopped writing. A save that is cut short can ruin the one before it too."""
        began_at = time.monotonic()

        def poll() -> None:
            live = [rank for rank in ranks if not rank.exited]
            for rank in live:
                rank.meter.look(rank.who.pid)
            now, wrote_at = time.monotonic(), max([began_at, *(rank.meter.wrote_at for rank in live)])
            goes_on = live and (now - wrote_at < _LULL_S or is_saving()) and not is_over()
            if goes_on and self.grace.waits_for_saves and now - began_at < _LONGEST_SAVE_S:
                self._after(_POLL_S, poll)
            else:
                action()

        poll()

    def stop(self, grace_s: float | None = None, spare: Rank | None = None) -> None:
        """End the attempt. `spare` has failed, and gets the long grace period for its exit handlers."""
        if self._state == "running":
            self._enter("stopping")
            for rank in self.ranks:
                rank.died_unasked = rank.exited or is_dying(rank.who.pid)
            with contextlib.suppress(OSError):
                for mark in filter(None, (rank.stop_mark for rank in self.ranks)):
                    mark.touch()
            grace_s = self.grace.after_failure_s if grace_s is None else grace_s
            others = [rank for rank in self.ranks if rank is not spare]
            savers = [rank for rank in others if rank.is_saving()]
            self._terminate([rank for rank in others if rank not in savers], grace_s)
            self.send(signal.SIGCONT)
            end_savers = partial(self._terminate, savers, grace_s)
            self._after_saves(savers, end_savers, is_over=lambda: not any(r.is_saving() for r in savers))
            if spare:
                kill = partial(self._after_saves, [spare], partial(self.send, signal.SIGKILL, [spare]))
                self._after(max(grace_s, self.grace.after_signal_s), kill)

    def _terminate(self, ranks: Sequence[Rank], grace_s: float) -> None:
        self.send(signal.SIGTERM, ranks)
        self._after(grace_s, partial(self.send, signal.SIGKILL, ranks))

    def _give_up_on_unreaped(self) -> None:
        self._reaper = self._loop.call_later(_REAP_POLL_S, self._give_up_on_unreaped)
        for rank in self.ranks:
            if rank.exited or not (signal.SIGKILL in rank.signals_sent or is_exiting(rank.who.pid)):
                continue
            rank.reap_deadline = rank.reap_deadline or ReapDeadline()
            if rank.reap_deadline.has_passed():
                rank.exited = True
                self._read_events(rank)
                if rank.rank_exit is None:
                    self._record(rank, RankExit("lost", rank.who, "died, and cannot be reaped", time.time()))
                assert rank.rank_exit
                rank.rank_exit = replace(rank.rank_exit, is_unreaped=True)

    def kill(self) -> None:
        self._enter("stopping")
        self.send(signal.SIGKILL)

    def expect_abort(self) -> None:
        """A watchdog has logged a timeout. Its abort will destroy the evidence, but a script may have turned that off."""

        def look() -> None:
            samples = self._take_samples(wake=False, for_dump=True)
            self._before_abort = {sample.who: sample for sample in samples if sample.stack.frames}

        if self.running and not self._hang and time.monotonic() > self._abort_due_at:
            self._abort_due_at = time.monotonic() + _ABORT_WAIT_S
            self._after(0.0, look)

    def stop_hung(self, reason: str) -> None:
        """Take every rank's stack, then end the attempt."""
        if self._state != "running" or self._hang:
            return
        self._hang, self.ending_at = reason, time.monotonic()
        if reason not in (TIMED_OUT, LOST_CONTACT) or time.monotonic() > self._abort_due_at:
            self._before_abort = {}
        self._samples = self._take_samples(wake=True, for_dump=True)
        own = [s.activity for s in self._samples if not s.activity.victim]
        if self.running and any(activity.error or activity.left for activity in own):
            self._after(_ECHO_WAIT_S, self.stop)  # it may be about to say why
        else:
            self.stop()

    def samples(self) -> list[StackSample]:
        """What each rank is doing. The job goes on as it was, and a stopped process stays stopped."""
        return self._take_samples(wake=False, for_dump=False)

    def finish(self) -> NodeResult:
        self._enter("stopping")
        self._loop.cancel(self._reaper)
        for rank in self.ranks:
            self._loop.unwatch(rank.channel.bell.fileno())
            rank.channel.close()
        exits = [rank.rank_exit for rank in self.ranks if rank.rank_exit]
        if not self._hang:
            return NodeResult(exits)
        self._save_dumps()
        samples = {sample.who: sample for sample in self._samples}
        for rank in self.ranks:
            told, seen = rank.rank_exit, samples.get(rank.who)
            # One that was seen in its own code and failed later, on finding the others gone, is no victim.
            if (
                told
                and told.echo
                and (seen is None or (told.time < self._seen_at and not seen.stack.stopped))
            ):
                activity = replace(rank.activity or Activity(), victim=complaint(told.message) or "gone")
                samples[rank.who] = StackSample(rank.who, Stack(), activity)
        return NodeResult(exits, list((samples | self._before_abort).values()), self._hang)

    def _take_samples(self, wake: bool, for_dump: bool) -> list[StackSample]:
        live = [rank for rank in self.ranks if not rank.exited]
        self._ask(live, for_dump)  # before the stacks, whose signal can wake a rank
        activities = {rank: rank.activity or Activity() for rank in live}
        stacks = read_stacks([rank.who.pid for rank in live], _STACK_WAIT_S, wake=wake)
        if wake:
            self._seen_at = time.time()
        return [
            StackSample(rank.who, stacks[rank.who.pid], activities[rank])
            for rank in live
            if not is_dying(rank.who.pid) or (stacks[rank.who.pid].frames and not rank.rank_exit)
        ]

    def _ask(self, ranks: list[Rank], for_dump: bool) -> None:
        waiting = Loop()
        asked = []
        for rank in ranks:
            self._read_events(rank)  # a late answer to an earlier question
            if not (rank.activity and rank.activity.victim and rank.rank_exit):
                rank.activity = None
                if find(rank.who.pid) and not is_stopped(rank.who.pid):
                    asked.append(rank)
                    rank.channel.ask(for_dump)
                    waiting.watch(rank.channel.bell.fileno(), partial(self._on_bell, rank, waiting))
        deadline = time.monotonic() + _ANSWER_WAIT_S
        while time.monotonic() < deadline:
            if waiting.run_until(lambda: all(r.activity or is_dying(r.who.pid) for r in asked), 0.05):
                return

    def _save_dumps(self) -> None:
        if self._dump_folder is None:
            return
        folder = self._dump_folder / DUMPS_FOLDER
        try:
            for rank in (rank for rank in self.ranks if rank.dump):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"rank_{rank.who.rank}").write_bytes(zlib.decompress(base64.b64decode(rank.dump)))
        except OSError as error:
            self._warn(f"the flight recorder's dumps could not be saved: {error}")

    def _enter(self, state: Literal["interrupted", "suspending", "stopping"]) -> None:
        self._state, self.ending_at = state, min(self.ending_at, time.monotonic())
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
        # An ending can set off the stack samples, which need the answer that came with it.
        for event in sorted(rank.channel.new_events(), key=lambda event: not isinstance(event, Answered)):
            describe = partial(RankExit, who=rank.who, time=event.time)
            match event:
                case Answered(activity, dump):
                    rank.activity, rank.dump = Activity.from_json(activity), dump or rank.dump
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
        if status in (-signal.SIGABRT, 128 + signal.SIGABRT) and (  # the second is a shell's
            words := abort_for_a_peer((rank.recent_stderr or rank.stderr_tail)())
        ):
            message = f"was aborted while it waited for other ranks: {words}"
            return describe("signal" if status < 0 else "exit", message=message, echo=True)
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
        rank.rank_exit = replace(rank_exit, after_stop=asked and not rank.died_unasked)
        if asked or self._state == "suspending":
            return
        if rank_exit.status == SUSPENDED:
            self._announce("suspended")
            self.suspend()
        elif rank_exit.status != 0 and not rank_exit.echo:
            self._announce("failed")
            self.stop(spare=rank)
        elif rank_exit.status != 0 and complaint(rank_exit.message) == "timeout":
            self._on_unexplained(TIMED_OUT)  # at once: the other watchdogs are about to fire
        elif any(each.rank_exit and each.rank_exit.echo and each.rank_exit.status for each in self.ranks):
            unexplained = partial(self._on_unexplained, LOST_CONTACT)
            if all(each.rank_exit for each in self.ranks):  # no cause can show itself on this node
                unexplained()
            else:
                self._after(_ECHO_WAIT_S, unexplained)

    def _on_unexplained(self, reason: str) -> None:
        if not self._hang:
            self._announce("hung")
            self.stop_hung(reason)
