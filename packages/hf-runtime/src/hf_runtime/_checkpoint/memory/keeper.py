"""The keeper: a process on each node that holds the snapshots' memory for as long as the launcher lives."""

import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from hf_runtime._checkpoint.memory import owners, rescue
from hf_runtime._checkpoint.memory.shelf import Session, Shelf

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a job, and the keeper's work begins when the others have gone."""
_POLL_S = 0.05
_FIRST_RANK_S = 10.0
_LAST_RANK_S = 2.0


class _Keeper:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._node = listener, os.urandom(8).hex()
        self.lock = threading.Lock()
        self.shelves: dict[str, Shelf] = {}
        self.clients = self.clients_ever = 0
        self.has_failed = False
        """Whether a rank of the latest attempt left without saying that its script had finished."""

    def accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            if not owners.is_same_user(connection):
                connection.close()
                continue
            with self.lock:
                self.has_failed &= self.clients > 0
                self.clients, self.clients_ever = self.clients + 1, self.clients_ever + 1
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, raw: socket.socket) -> None:
        session, has_finished = None, False
        with raw, Connection(os.dup(raw.fileno())) as connection, contextlib.suppress(EOFError, OSError):
            directory = connection.recv()
            try:
                with self.lock:
                    if directory not in self.shelves:
                        self.shelves[directory] = Shelf(Path(directory), self._node)
                    session = Session(self.shelves[directory], lambda: _is_connected(raw))
            except OSError as error:
                connection.send(error)
                raise
            connection.send(self._node)
            socket.send_fds(raw, [b"f"], [self.shelves[directory].pool.descriptor])
            while True:
                serial, name, arguments = connection.recv()
                result = failure = None
                if name == "finished":
                    has_finished = True
                else:
                    try:
                        with self.lock:
                            result = getattr(session, name)(*arguments)
                    except Exception as error:  # noqa: BLE001 - the rank raises it
                        failure = error
                connection.send((serial, result, failure))
        with self.lock:
            if session:
                session.close()
            self.clients -= 1
            self.has_failed |= not has_finished

    def wait_for_ranks(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while self.clients and time.monotonic() < deadline:
            time.sleep(_POLL_S / 10)
        return not self.clients


def _is_connected(raw: socket.socket) -> bool:
    """The thread that serves it may not have seen its end yet."""
    if (descriptor := raw.fileno()) < 0:
        return False
    poll = select.poll()
    poll.register(descriptor, select.POLLRDHUP)
    return not poll.poll(0)


def main() -> None:
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if os.fork():  # so that it is no child of the rank
        os._exit(0)
    kind, detail, descriptor = sys.argv[1:]
    keeper = _Keeper(socket.socket(fileno=int(descriptor)))
    watch = {"hf-spawn": _under_hf_spawn, "torchrun": _under_torchrun, "ranks": _without_launcher}[kind]
    if say := watch(keeper, detail):
        with keeper.lock:
            for shelf in keeper.shelves.values():
                rescue.write_newest(shelf, say)
    os._exit(0)


# Each serves until the job is over. If the snapshots are to be written, it returns how to speak to the user.
_Say = Callable[[str], None] | None


def _start(keeper: _Keeper) -> None:
    threading.Thread(target=keeper.accept, daemon=True).start()


def _under_hf_spawn(keeper: _Keeper, name: str) -> _Say:
    launcher = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)

    def say(text: str) -> None:
        with contextlib.suppress(OSError):
            launcher.send(text.encode(errors="replace"))

    with contextlib.suppress(OSError):
        launcher.connect(f"\0{name}")
        _start(keeper)
        if launcher.recv(64) not in (b"", b"0"):
            keeper.wait_for_ranks(_LAST_RANK_S)
            return say
    return None


def _under_torchrun(keeper: _Keeper, pid: str) -> _Say:
    with contextlib.suppress(psutil.Error):
        agent = psutil.Process(int(pid))
        _start(keeper)
        while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    # Ranks outlive only a torchrun that was killed.
    return _to_stderr if keeper.wait_for_ranks(_LAST_RANK_S) and keeper.has_failed else None


def _without_launcher(keeper: _Keeper, _: str) -> _Say:
    _start(keeper)
    deadline = time.monotonic() + _FIRST_RANK_S
    while keeper.clients or (not keeper.clients_ever and time.monotonic() < deadline):
        time.sleep(_POLL_S / 5)
    return _to_stderr if keeper.has_failed else None


def _to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 1)[1]:
            os.write(2, f"hf-runtime: {text}\n".encode(errors="replace"))
