"""The rank's side of failure reporting."""

import base64
import contextlib
import faulthandler
import logging
import os
import threading
import traceback
import zlib
from collections.abc import Callable
from dataclasses import asdict

from hf_spawn._diagnosis import flight_recorder
from hf_spawn._diagnosis.peer_errors import cut, first_error, summary, traceback_text
from hf_spawn._os.signals import start_deaf_thread
from hf_spawn._protocol import contract
from hf_spawn._protocol.channel import ASK_FOR_DUMP, STACK_SIGNAL, open_worker_file, sign, write_event
from hf_spawn._protocol.events import Answered, Exiting, Raised, RankEvent, Warned
from hf_spawn._protocol.results import Activity
from hf_spawn._rank.activity import activity, main_thread_activity
from hf_spawn._rank.torch_hooks.transfers import record_transfers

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
        self._last_answer: Answered | None = None  # made at a peer error, which is soon out of sight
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
        text = "" if isinstance(request.code, int | None) else cut(str(request.code))
        is_echo = not first_error(request)[1]
        self._send_ending(Exiting(exit_status(request), text, is_echo), request if is_echo else None)

    def raised(self, error: BaseException, *, whole: bool = False) -> None:
        """`whole` is for a process that does not print the error itself."""
        first, is_own = first_error(error)
        text = "".join(traceback.format_exception(error)) if whole else traceback_text(error)
        event = Raised(summary(first), text, not is_own)
        self._send_ending(event, None if is_own else error)
        if self.is_rank and is_own and isinstance(first, Exception):
            _call_exception_hooks(first)

    def _send_ending(self, event: RankEvent, peer_error: BaseException | None) -> None:
        self.send(event)
        if peer_error and self.is_rank:
            self._last_answer = _answer(lambda: activity(None, peer_error), with_dump=True)
            self.send(self._last_answer)

    def serve_collectives(self) -> None:
        """Say what the rank is doing when asked, from a thread that `threading` does not list."""
        if self._fds and not self._serving:
            self._serving = True
            record_transfers()
            start_deaf_thread(self._answer_questions, self._fds[1], threading.get_ident())

    def _answer_questions(self, bell_fd: int, main_thread: int) -> None:
        with contextlib.suppress(OSError):
            while question := os.read(bell_fd, 1):
                answer = _answer(lambda: main_thread_activity(main_thread), question == ASK_FOR_DUMP)
                self.send(self._last_answer or answer)


def _answer(look: Callable[[], Activity], with_dump: bool) -> Answered:
    found, dump = Activity(), b""
    with contextlib.suppress(Exception):  # torch's private records must not add to a rank's troubles
        found = look()
        dump = flight_recorder.dump() if with_dump else b""
    return Answered(asdict(found), base64.b64encode(zlib.compress(dump, 1)).decode() if dump else "")


def _call_exception_hooks(error: Exception) -> None:
    for entry in contract.declared(contract.EXCEPTION_HOOKS):
        try:
            entry.load()(error)
        except Exception:  # noqa: BLE001  # a broken hook must not replace the rank's own error
            _log.exception("the exception hook %s failed", entry.value)
