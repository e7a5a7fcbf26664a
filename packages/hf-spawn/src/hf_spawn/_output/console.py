"""The launcher's stdout and stderr: whole lines from many sources, and no waiting for a reader."""

import os
import threading
import time
from collections.abc import Callable, Mapping

from hf_spawn._output.sink import Sink, unfinished

_PATIENCE_S = 15.0  # at the end, for a reader that takes nothing
_HURRIED_PATIENCE_S = 1.0
_LOCK = threading.RLock()  # one for both consoles, since either's thread may write to the other


class Console:
    """One destination. `other` is told when this one loses output."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd)
        self.drawing: object = None  # the source whose unfinished line is showing
        self.other: Console | None = None
        name = "stdout" if fd == 1 else "stderr"
        self.sink = Sink(name, lambda: fd, os.path.isfile(fd), self._tell_other)

    def write(self, source: object, data: bytes) -> None:
        with _LOCK:
            if self.drawing not in (None, source):
                data = b"\n" + data
            self.drawing = None if data.endswith(b"\n") else source
            self.sink.write(data)

    def say(self, text: str) -> None:
        self.write(self, f"hf-spawn: {text}\n".encode(errors="backslashreplace"))

    def _tell_other(self, text: str) -> None:
        if self.other:
            self.other.say(text)


def open_consoles() -> dict[int, Console]:
    """By descriptor. Where stdout and stderr are one file they share a console, or their lines would mix."""
    out = Console(1)
    if os.path.sameopenfile(1, 2):
        return {1: out, 2: out}
    err = Console(2)
    out.other, err.other = err, out
    return {1: out, 2: err}


def close_consoles(
    consoles: Mapping[int, Console], is_interrupted: Callable[[], object], pump: Callable[[], object]
) -> None:
    """Write what is left, to the log files too, and say what was lost. `pump` lets signals in."""
    out, err = consoles[1], consoles[2]

    def say(text: str, about: Sink) -> None:
        is_broken = about is err.sink or (err.sink.reason and about is not out.sink)
        (out if is_broken else err).say(text)

    def wait_for(sink: Sink) -> None:
        has_said = False
        while not sink.wait_until_written(0.1):
            pump()
            stalled_s = time.monotonic() - sink.progress_at
            if stalled_s <= (_HURRIED_PATIENCE_S if is_interrupted() and not sink.is_file else _PATIENCE_S):
                continue
            if is_interrupted() or not sink.is_file:
                return
            if not has_said:
                has_said = True
                say(f"the job is over, and waits for the file system under {sink.name}", sink)

    sinks = sorted(unfinished.copy(), key=lambda sink: sink.name)
    for sink in sinks:
        wait_for(sink)
    losses = [(sink, sink.lost_bytes + sink.pending_bytes) for sink in sinks]
    for sink, size in losses:
        if size or sink.reason:
            amount = f"{size} bytes" if size else "an unknown amount"
            say(f"lost {amount} of output to {sink.name}: {sink.reason or 'it took no more'}", sink)
    wait_for(out.sink)
    wait_for(err.sink)
    unfinished.difference_update(sinks)
