"""Decides whether an attempt hangs, by the rules that hf-spawn has too."""

import logging
import time
from pathlib import Path

from hf_runtime._backends.activity import Task
from hf_runtime._manager import launcher_history
from hf_runtime._manager.child import Child
from hf_runtime._manager.ipc_resources import IpcResources

_log = logging.getLogger("hf_runtime")
_LONGEST_TICK_S = 0.5
_LONGEST_CHECKPOINT_S = 3600.0  # without a write: a dead file system must not hold the job for ever
_LONGEST_SNAPSHOT_S = 300.0  # it waits for the device, so a collective that hangs there shows in it
_LAUNCHER_LAG_S = 5.0  # it hears from other nodes and writes about once a second, and later on a busy node
_LAUNCHER_JITTER_S = 0.5  # it works that time out afresh for each write


class AwakeClock:
    """Seconds that leave out a pause of the whole job, as by `scontrol suspend`. Read it often."""

    def __init__(self) -> None:
        self._read_at, self._awake_s = time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._awake_s += min(now - self._read_at, _LONGEST_TICK_S)
        self._read_at = now
        return self._awake_s


class Watchdog:
    def __init__(
        self, child: Child, ipc: IpcResources, history_dir: Path, clock: AwakeClock, grace_s: float
    ) -> None:
        self._child, self._ipc, self._clock, self._grace_s = child, ipc, clock, grace_s
        self._history_dir = history_dir
        self._touched_before = ipc.activity.touched_ns()
        self._has_warned = False
        self._signs: object = None
        self._alive_at = clock()
        self._launcher_alive_at = 0.0

    def verdict(self, is_suspending: bool) -> str | None:
        """Why the attempt counts as hung, if it does."""
        activity, now = self._ipc.activity, self._clock()
        live = launcher_history.live(self._history_dir)
        told = live and live.alive_at
        if told and told > self._launcher_alive_at + _LAUNCHER_JITTER_S:
            self._launcher_alive_at = told
        limit_s = self._ipc.watchdog_s  # a new one counts from now, not from the start of a long silence
        signs = (self._child.bytes_heard, activity.touched_ns(), self._launcher_alive_at, limit_s)
        if signs != self._signs or self._child.waits_for_reader:
            self._signs, self._alive_at = signs, now
        if is_suspending or activity.is_running(Task.SUSPEND):
            limit_s = max(limit_s, self._grace_s)
        # A running hf-spawn sees whether a save advances, on any node. We see only this one.
        if not live or time.time() - live.updated_at > _LAUNCHER_LAG_S:
            if activity.is_running(Task.CHECKPOINT):
                limit_s = max(limit_s, _LONGEST_CHECKPOINT_S)
                if self._child.is_writing():
                    self._alive_at = now
            if activity.is_running(Task.SNAPSHOT):
                limit_s = max(limit_s, _LONGEST_SNAPSHOT_S)
        # Not only when the limit is up: by then the user may just have typed a command.
        if now - self._alive_at > min(limit_s / 2, _LONGEST_TICK_S) and self._child.is_at_debugger_prompt():
            self._alive_at = now
        if now - self._alive_at <= limit_s + (_LAUNCHER_LAG_S if told else 0):
            return None
        if self._is_blind():
            self._alive_at = now
            return None
        return f"no output for {limit_s:g} s"

    def _is_blind(self) -> bool:
        """Whether the job's steps could reach us only through a full disk."""
        is_blind = self._ipc.activity.touched_ns() == self._touched_before and launcher_history.is_cut_off(
            self._history_dir
        )
        if is_blind and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The watchdog waits until %s can be written: hf-spawn tells of steps there.",
                self._history_dir,
            )
        return is_blind
