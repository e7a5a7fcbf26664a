"""Signals as bytes on a pipe, so that a loop can sleep on them."""

import _thread
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from hf_spawn._os.loop import Loop

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class SignalPipe:
    def __init__(self, numbers: Iterable[int]) -> None:
        self.fd, self._write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._write_fd, warn_on_full_buffer=False)
        # Under nohup, SIGHUP stays ignored for the whole job.
        self.numbers = {n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN}
        self._previous = {number: signal.signal(number, lambda *_: None) for number in self.numbers}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.numbers)

    def read(self) -> list[int]:
        try:
            return [number for number in os.read(self.fd, 4096) if number in self.numbers]
        except BlockingIOError:
            return []

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self.fd)
        os.close(self._write_fd)


@contextlib.contextmanager
def forward_signals(
    loop: Loop, numbers: Iterable[int], on_signal: Callable[[int, bool], None]
) -> Iterator[None]:
    """Borrows signals from a host program, whose own handlers and wake-up descriptor go on working.

    The loop calls `on_signal` with the number, and whether the signal would otherwise have been fatal.
    """
    is_main = threading.current_thread() is threading.main_thread()
    found = {number: signal.getsignal(number) for number in numbers if is_main}
    earlier = {number: handler for number, handler in found.items() if handler not in (None, signal.SIG_IGN)}
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def handle(number: int, frame: FrameType | None) -> None:
        os.write(write_fd, bytes([number]))
        if callable(handler := earlier[number]):
            handler(number, frame)

    def deliver() -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(read_fd, 4096):
                on_signal(number, earlier[number] == signal.SIG_DFL)

    loop.watch(read_fd, deliver)
    try:
        for number in earlier:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        deliver()
        loop.unwatch(read_fd)
        os.close(read_fd)
        os.close(write_fd)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def start_deaf_thread(function: Callable[..., object], *args: object) -> None:
    """A thread that `threading` does not list, and that takes no signal: the main thread would sleep through it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
    try:
        _thread.start_new_thread(function, args)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
