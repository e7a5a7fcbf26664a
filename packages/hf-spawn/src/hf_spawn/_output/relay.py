"""Carrying one output stream of one rank to the console and its log files."""

import contextlib
import os
import termios
from collections.abc import Callable, Sequence
from fcntl import ioctl

from hf_spawn._os.loop import Loop, Timer
from hf_spawn._output.console import Console

_DRAW_DELAY_S = 0.1  # print() writes a line and its end separately
_LONGEST_LINE_BYTES = 16 << 20
_RECENT_BYTES = 64 << 10  # NCCL's watchdog ends a rank with several C++ stacks
_TAIL_BYTES = 4096
_TAIL_LINES = 20
_OVERLAP_BYTES = 100  # `on_output` gets these again, since a read may end within a sentence
_MOST_READS_TO_DRAIN = 64  # a stray descendant may write for ever


class LineWriter:
    """Gives the console whole lines. An unfinished one is drawn on request, and again if it was cut off."""

    def __init__(self, console: Console, prefix: bytes = b"") -> None:
        self._console = console
        self._prefix = prefix
        self._line = bytearray()
        self._drawn = 0  # how much of it has been shown

    @property
    def wants_drawing(self) -> bool:
        """A progress bar is drawn anywhere; a prompt, only where someone can answer it."""
        return len(self._line) > self._drawn and (self._console.is_terminal or b"\r" in self._line)

    def feed(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            self._line += whole.replace(b"\n", b"\n" + self._prefix) + newline
            self._show()
            self._line.clear()
            self._drawn = 0
        self._line += rest
        if len(self._line) > _LONGEST_LINE_BYTES:
            self._show()
            del self._line[:-1]
            self._drawn = 1

    def draw(self) -> None:
        if len(self._line) > self._drawn:
            self._show()
            del self._line[: max(self._line.rstrip(b"\r").rfind(b"\r"), 0)]  # overwritten by now
            self._drawn = len(self._line)

    def _show(self) -> None:
        continues = self._drawn and self._console.drawing is self
        text = bytes(self._line[self._drawn :] if continues else self._prefix + self._line)
        self._console.write(self, text)


class Relay:
    """The rank gets `rank_fd`: a terminal where its output goes only to one, else a pipe."""

    def __init__(
        self,
        loop: Loop,
        console: Console | None,
        prefix: bytes,
        copies: Sequence[Callable[[bytes], None]],
        on_output: Callable[[bytes], None],
    ) -> None:
        self._loop = loop
        self._writer = console and LineWriter(console, prefix)
        self._copies = copies
        self._on_output = on_output
        self._timer: Timer | None = None
        self._tail = b""
        self.ended = False
        self.relayed_bytes = 0
        on_terminal = console and console.is_terminal and not copies
        self._fd, self.rank_fd = _open_terminal(console.fd) if console and on_terminal else os.pipe()
        os.set_blocking(self._fd, False)
        loop.watch(self._fd, self._read)

    def stderr_tail(self) -> str:
        self._drain()
        lines = self.last_lines()
        return "The end of its standard error:\n" + "".join(f"  {line}\n" for line in lines) if lines else ""

    def last_lines(self) -> list[str]:
        return self._tail[-_TAIL_BYTES:].decode(errors="replace").splitlines()[-_TAIL_LINES:]

    def recent_text(self) -> str:
        self._drain()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        self._drain()
        self._draw()
        self._loop.unwatch(self._fd)
        os.close(self._fd)

    def _drain(self) -> None:
        for _ in range(_MOST_READS_TO_DRAIN):
            if not self._read():
                return

    def _read(self) -> bool:
        try:
            data = os.read(self._fd, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:  # a terminal's way to say that its other end is closed
            data = b""
        if not data:
            self.ended = True
            self._loop.unwatch(self._fd)
            return False
        self._tail = (self._tail + data)[-_RECENT_BYTES:]
        self.relayed_bytes += len(data)
        self._on_output(self._tail[-len(data) - _OVERLAP_BYTES :])
        for copy in self._copies:
            copy(data)
        if self._writer:
            self._writer.feed(data)
            if b"\n" in data:
                self._cancel_drawing()
            if self._timer is None and self._writer.wants_drawing:
                self._timer = self._loop.call_later(_DRAW_DELAY_S, self._draw)
        return True

    def _cancel_drawing(self) -> None:
        self._loop.cancel(self._timer)
        self._timer = None

    def _draw(self) -> None:
        self._cancel_drawing()
        if self._writer:
            self._writer.draw()


def _open_terminal(like: int) -> tuple[int, int]:
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    with contextlib.suppress(OSError):
        ioctl(theirs, termios.TIOCSWINSZ, ioctl(like, termios.TIOCGWINSZ, bytes(8)))
    return ours, theirs
