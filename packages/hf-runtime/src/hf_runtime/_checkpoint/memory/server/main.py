"""The keeper: a process on each node that holds the snapshots' memory for as long as the launcher lives."""

import contextlib
import functools
import math
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import psutil

from hf_runtime._checkpoint.memory import owners
from hf_runtime._checkpoint.memory.protocol import GREETING, SIGNALS, Generation, SnapshotId
from hf_runtime._checkpoint.memory.server import exits, final_save
from hf_runtime._checkpoint.memory.server.index import Held, SnapshotIndex
from hf_runtime._checkpoint.memory.server.sealing import Sealer
from hf_runtime._checkpoint.memory.server.session import Session
from hf_runtime._checkpoint.memory.step_note import StepNote
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._peers.door import Door

_POLL_S = 0.05
_SWITCH_S = 0.0002  # a rank's call must not wait for the threads that take digests
_FIRST_RANK_S = 10.0
_LAST_RANK_S = 2.0


class _Keeper:
    def __init__(self, listener: socket.socket, *, judges_exits: bool) -> None:
        self._listener, self._node = listener, os.urandom(8).hex()
        self._judges_exits, self._sealer = judges_exits, Sealer()
        self.lock = threading.Lock()
        self.indexes: dict[str, tuple[SnapshotIndex, StepNote]] = {}
        self.clients = self.clients_ever = 0
        self.has_failed = False
        """Whether a rank of the latest attempt was not seen to exit with status 0."""

    def accept(self) -> None:
        door = Door(self._listener, len(GREETING), owners.is_same_user)
        while True:
            for connection, greeting in door.arrivals(60):
                if greeting != GREETING:
                    connection.close()
                    continue
                with self.lock:
                    self.has_failed &= self.clients > 0
                    self.clients, self.clients_ever = self.clients + 1, self.clients_ever + 1
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _index(self, storage: Storage) -> SnapshotIndex:
        if storage.location not in self.indexes:
            index, note = SnapshotIndex(storage, self._node), StepNote(storage)

            def on_join(rank: int, generation: Generation) -> None:
                if rank == 0:
                    note.begin(generation.history.job, generation.base.step if generation.base else -1)

            def on_taken(rank: int, snapshot_id: SnapshotId, snapshot: Held) -> None:
                index.seal(snapshot)
                if rank == 0 and index.generation:
                    note.update(index.generation.history.job, snapshot_id.step)

            index.on_join, index.on_taken = on_join, on_taken
            index.seal = functools.partial(self._sealer.seal, index.pool.descriptor)
            self.indexes[storage.location] = index, note
        return self.indexes[storage.location][0]

    def _serve(self, raw: socket.socket) -> None:
        session, outcome = None, None
        with raw, Connection(os.dup(raw.fileno())) as connection, contextlib.suppress(EOFError, OSError):
            storage = connection.recv()
            try:
                with self.lock:
                    session = Session(index := self._index(storage), lambda: _is_connected(raw))
            except OSError as error:
                connection.send(error)
                raise
            connection.send(self._node)
            socket.send_fds(raw, [b"f"], [index.pool.descriptor])
            while True:
                serial, name, arguments = connection.recv()
                result = failure = None
                try:
                    with self.lock:
                        result = getattr(session, name)(*arguments)
                except Exception as error:  # noqa: BLE001 - the rank raises it
                    failure = error
                if name == Session.exiting.__name__ and self._judges_exits:
                    outcome = ThreadPoolExecutor(1).submit(exits.ends_well, owners.peer(raw)[0])
                connection.send((serial, result, failure))
        if session:
            with self.lock:
                session.close()
        has_ended_well = outcome is not None and outcome.result()
        with self.lock:
            self.clients -= 1
            self.has_failed |= not has_ended_well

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
    sys.setswitchinterval(_SWITCH_S)
    keeper = _Keeper(socket.socket(fileno=int(descriptor)), judges_exits=kind != "hf-spawn")
    if kind == "hf-spawn":
        # Open until we exit: hf-spawn kills a keeper that has hung up.
        launcher = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        say = _under_hf_spawn(keeper, launcher, detail)
    else:
        say = _under_torchrun(keeper, detail) if kind == "torchrun" else _without_launcher(keeper)
    with keeper.lock:
        for index, note in keeper.indexes.values():
            if say is None or final_save.write_newest(index, say):
                note.remove()
    os._exit(0)


# Each serves until the job is over. If the snapshots are to be written, it returns how to speak to the user.
_Say = Callable[[str], None] | None


def _start(keeper: _Keeper) -> None:
    threading.Thread(target=keeper.accept, daemon=True).start()


def _under_hf_spawn(keeper: _Keeper, launcher: socket.socket, name: str) -> _Say:
    def say(text: str) -> None:
        with contextlib.suppress(OSError):
            launcher.send(text.encode(errors="replace"))

    with contextlib.suppress(OSError):
        launcher.connect(f"\0{name}")
        _start(keeper)
        if (status := launcher.recv(64)) == b"0":
            return None
        if status:
            keeper.wait_for_ranks(_LAST_RANK_S)
            return say
    os._exit(0)  # the launcher was killed, and the note stays to tell of the loss


def _under_torchrun(keeper: _Keeper, pid: str) -> _Say:
    with contextlib.suppress(psutil.Error):
        agent = psutil.Process(int(pid))
        _start(keeper)
        while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
    keeper.wait_for_ranks(math.inf)  # they outlive a torchrun that was killed
    return _to_stderr if keeper.has_failed else None


def _without_launcher(keeper: _Keeper) -> _Say:
    _start(keeper)
    deadline = time.monotonic() + _FIRST_RANK_S
    while keeper.clients or (not keeper.clients_ever and time.monotonic() < deadline):
        time.sleep(_POLL_S / 5)
    return _to_stderr if keeper.has_failed else None


def _to_stderr(text: str) -> None:
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 1)[1]:
            os.write(2, f"hf-runtime: {text}\n".encode(errors="replace"))


if __name__ == "__main__":
    main()
