"""Signals as bytes on a pipe, so that a loop can sleep on them."""

import os
import signal
from collections.abc import Iterable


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
