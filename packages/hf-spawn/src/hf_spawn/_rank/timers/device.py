"""Timing on a device that runs behind its host, with events on the stream that takes the steps.

A wait or a phase lies between two events. The first is reached only once the work before it is done, so the time
between them is what the device lost, whether it was the device that waited or the host. Events are read at a
later step, once they have been reached, and only by the thread that steps: a query from another would spoil the
capture of a CUDA graph.
"""

import atexit
import math
import os
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from hf_spawn._protocol.progress_page import RING, Page

_WAIT_COST_S = 30e-6  # an estimate, for recording and reading two events
_MOST_COST = 0.005  # of the job's time. Beyond it, waits are timed in only some of the steps
_MOST_SPANS = 32768  # in one step
_MOST_UNREAD = RING // 2
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass
class _Step:
    times_waits: bool
    start: Any = None
    end: Any = None
    waits: list[tuple[Any, Any]] = field(default_factory=list)
    phases: list[tuple[Any, Any, int, float]] = field(
        default_factory=list
    )  # with the index and the host's time
    wait_count: int = 0  # timed or not


def initialised_module(torch: Any) -> Any:
    """Such as `torch.cuda`, if the script has initialised it."""
    modules = map(vars(torch).get, ("cuda", "xpu", torch._C._get_privateuse1_backend_name()))
    return next((each for each in modules if getattr(each, "is_initialized", bool)()), None)


def used_device(module: Any) -> int | None:
    """The one that has the script's tensors. An event on any other would make a context there."""
    indices = (module.current_device(), *range(module.device_count()))
    reserved_bytes = getattr(module, "memory_reserved", None)
    return next((index for index in indices if not reserved_bytes or reserved_bytes(index)), None)


class DeviceTimer:
    def __init__(self, page: Page, torch: Any, module: Any, index: int | None) -> None:
        """Without an `index` nothing is timed, since the host's times would mislead."""
        self._page, self._torch, self._index = page, torch, index
        self._is_traced = torch.compiler.is_dynamo_compiling
        self._is_capturing = getattr(module, "is_current_stream_capturing", bool)
        self._stream: Any = None
        self._step = _Step(times_waits=False)
        self._unread: deque[_Step] = deque()
        self._phase_event: Any = None
        self._is_waiting = False
        self._share = 1.0  # of the steps, whose waits are timed
        self._reached_at = 0.0  # when the device ended the last step that was read, by the host's clock
        self._pid = os.getpid()
        # This also keeps the events alive in a forked child, which must not touch the device to destroy them.
        atexit.register(self._read_last)

    def begin_wait(self) -> Any:
        step = self._step
        if self._is_traced() or self._is_waiting:
            return None
        step.wait_count += 1
        step.times_waits &= step.wait_count <= _MOST_SPANS
        began = self._record(only_if_current=True) if step.times_waits else None
        self._is_waiting = began is not None
        return began

    def end_wait(self, began: Any) -> None:
        self._is_waiting = False
        if (ended := self._record()) is not None:
            self._step.waits.append((began, ended))

    def change_phase(self, index: int | None, spent_s: float) -> None:
        step = self._step
        began, self._phase_event = (
            self._phase_event,
            self._record() if len(step.phases) < _MOST_SPANS else None,
        )
        if index is None:
            return
        if began is None or self._phase_event is None:
            step.times_waits = False
        else:
            step.phases.append((began, self._phase_event, index, spent_s))

    def end_step(self, now: float) -> None:
        step = self._step
        step.end = self._record(only_if_current=True)
        self._unread.append(step)
        # All ranks choose the same steps, and no period of the script's can fall in with them.
        is_chosen = self._page.calls * _GOLDEN_RATIO % 1 < self._share
        self._step, self._is_waiting = _Step(is_chosen, step.end), False
        self._read()

    def _record(self, only_if_current: bool = False) -> Any:
        """An event at the end of the stream's queue, or None where there can be none."""
        if self._is_traced() or self._index is None:
            return None
        try:
            if self._stream is None or self._is_capturing():
                return None
            if only_if_current:  # a wait on another stream holds up no step, until this one waits for that
                current = self._torch.accelerator.current_stream(self._index)
                if current.stream_id != self._stream.stream_id:
                    return None
            event = self._torch.Event(self._stream.device, enable_timing=True)
            event.record(self._stream)
        except RuntimeError:  # a device's fault is for the script's own next call to report
            self._index = None
            return None
        return event

    def _read(self) -> None:
        if self._is_traced():
            return
        try:
            if self._index is not None:
                if self._is_capturing():
                    return
                if self._step.start is None:  # the first step, or one on another stream than the last
                    self._stream = self._torch.accelerator.current_stream(self._index)
                    self._step.start = self._record()
            while self._unread:
                step = self._unread[0]
                has_events = self._index is not None and step.start is not None and step.end is not None
                is_reached = has_events and step.end.query()
                if has_events and not is_reached and len(self._unread) <= _MOST_UNREAD:
                    return
                self._complete(step if is_reached else None)
                self._unread.popleft()
        except (AttributeError, RuntimeError):  # the first where torch is older than `torch.accelerator`
            self._index = None

    def _complete(self, step: _Step | None) -> None:
        page, now = self._page, time.monotonic()
        entry = page.ring[page.timed % RING]
        own_s, took_s = math.nan, 0.0
        if step:
            took_s = left_s = _between(step.start, step.end)
            for began, ended, index, host_s in step.phases:
                left_s -= (device_s := _between(began, ended))
                page.overlaps_s[index] += host_s - device_s
            # Where no wait was seen, they are out of our sight, as in a graph, and would count as its own time.
            if step.times_waits and step.waits:
                own_s = left_s - sum(_between(*each) for each in step.waits)
                page.has_timed_device = True
            self._share = _MOST_COST * took_s / (_WAIT_COST_S * max(step.wait_count, 1))
        # The device's clock has no origin, but it cannot end a step before its host, nor after now.
        self._reached_at = min(max(self._reached_at + took_s, entry.at), now)
        entry.own_s, entry.lag_s, entry.timed_at = own_s, self._reached_at - entry.at, now
        entry.overlaps_s = page.overlaps_s
        page.timed += 1

    def _read_last(self) -> None:
        if os.getpid() == self._pid:
            self._read()


def _between(began: Any, ended: Any) -> float:
    return float(began.elapsed_time(ended)) / 1000
