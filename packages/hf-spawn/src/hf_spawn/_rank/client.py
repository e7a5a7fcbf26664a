"""The rank's side of failure reporting."""

import _thread
import contextlib
import faulthandler
import logging
import os
import traceback

from hf_spawn._diagnosis.flight_recorder import recent_collectives
from hf_spawn._diagnosis.peer_errors import is_peer_error, summary
from hf_spawn._protocol.channel import STACK_SIGNAL, open_worker_file, sign, write_event
from hf_spawn._protocol.events import Collectives, Exiting, Raised, RankEvent, Warned

_log = logging.getLogger("hf_spawn")


def exit_status(request: SystemExit) -> int:
    if request.code is None:
        return 0
    return request.code & 0xFF if isinstance(request.code, int) else 1


class RankClient:
    """Sends events to the supervisor, and makes the process give its stack on a crash or on request."""

    def __init__(self, file_fd: int, bell_fd: int, rank: int) -> None:
        self._fds: tuple[int, int] | None = (file_fd, bell_fd)
        self._rank = rank
        self._serving = False
        for fd in self._fds:
            os.set_inheritable(fd, False)
        faulthandler.enable(file_fd)
        faulthandler.register(STACK_SIGNAL, file_fd)
        sign(file_fd, rank)
        os.register_at_fork(after_in_child=self._disown)

    @property
    def is_rank(self) -> bool:
        """False in a process that the rank has forked."""
        return self._fds is not None

    def _disown(self) -> None:
        # A data-loader worker's crash is not the rank's own.
        if self._fds:
            faulthandler.enable(2)
            self._fds = None
        faulthandler.unregister(STACK_SIGNAL)
        with contextlib.suppress(OSError):  # out of descriptors
            faulthandler.register(STACK_SIGNAL, open_worker_file(self._rank))

    def send(self, event: RankEvent) -> None:
        if self._fds:
            write_event(*self._fds, event)

    def warn(self, message: str | None) -> None:
        if message:
            self.send(Warned(message))

    def exiting(self, request: SystemExit) -> None:
        text = "" if isinstance(request.code, int | None) else str(request.code)
        cause = request.__context__
        self.send(Exiting(exit_status(request), text, bool(cause and is_peer_error(cause))))

    def raised(self, error: BaseException) -> None:
        self.send(Raised(summary(error), "".join(traceback.format_exception(error)), is_peer_error(error)))
        if self.is_rank and isinstance(error, Exception) and not is_peer_error(error):
            _call_exception_hooks(error)

    def serve_collectives(self) -> None:
        """Answer questions about torch's flight recorder, from a thread that `threading` does not list."""
        if self._fds and not self._serving:
            self._serving = True
            _thread.start_new_thread(self._answer_questions, (self._fds[1],))

    def _answer_questions(self, bell_fd: int) -> None:
        with contextlib.suppress(OSError):
            while os.read(bell_fd, 1):
                self.send(Collectives(recent_collectives()))


def _call_exception_hooks(error: Exception) -> None:
    from importlib.metadata import entry_points  # slow, and only a failing rank needs it

    for entry in entry_points(group="hf_spawn.exception_hooks"):
        try:
            entry.load()(error)
        except Exception:  # noqa: BLE001  # a broken hook must not replace the rank's own error
            _log.exception("the exception hook %s failed", entry.value)
