"""A rank's line to its node's keeper, which the first rank to need one starts."""

import contextlib
import errno
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any, cast

from hf_runtime import _launcher
from hf_runtime._checkpoint.memory import owners, protocol
from hf_runtime._checkpoint.memory.arena import Arena
from hf_runtime._checkpoint.memory.protocol import FOLDER, Key, Purpose, Record
from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._errors import CheckpointError

_START_S = 60.0
_SEALING_S = 0.003
_clients: "weakref.WeakSet[Client]" = weakref.WeakSet()


class KeeperGoneError(CheckpointError):
    def __init__(self) -> None:
        super().__init__("the process that keeps this node's snapshots has gone")


class _Remote:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = weakref.WeakMethod(call)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(cast(Any, self._call()), name)


class Client:
    """Any thread may call. No call waits for another rank."""

    def __init__(self, raw: socket.socket, storage: Storage) -> None:
        self._lock, self._serials = threading.Lock(), itertools.count()
        with raw:
            if not owners.is_same_user(raw):
                raise CheckpointError("another user's process has taken the name of this job's keeper")
            self._connection = Connection(os.dup(raw.fileno()))
            try:
                raw.sendall(protocol.GREETING)
                self._connection.send(storage)
                if isinstance(node := self._connection.recv(), OSError):
                    raise CheckpointError(f"no file can be made in {FOLDER} ({node}). Mount a tmpfs there")
                (self.descriptor,) = socket.recv_fds(raw, 1, 1)[1]
            except (EOFError, OSError, ValueError):
                raise KeeperGoneError from None
        os.set_inheritable(self.descriptor, False)
        self.node: str = node
        self.arena, self.calls = Arena(self.descriptor), cast(protocol.Keeper, _Remote(self._call))
        _clients.add(self)

    def _call(self, name: str, *arguments: Any) -> Any:
        with self._lock:
            try:
                self._connection.send((serial := next(self._serials), name, arguments))
                while (answer := self._connection.recv())[0] != serial:  # of a call that was interrupted
                    pass
            except (EOFError, OSError):
                raise KeeperGoneError from None
        if answer[2] is not None:
            raise CheckpointError(f"the keeper of this node's snapshots failed with {answer[2]!r}")
        return answer[1]

    def sealed(self, purpose: Purpose, key: Key) -> Record:
        """A held snapshot, once it has its digests. Waiting in the keeper would lock the other threads out."""
        while not (record := self.calls.held(purpose, key)).digests:
            time.sleep(_SEALING_S)
        return record

    def digests(self, key: Key, numbers: Collection[int]) -> dict[int, bytes]:
        """Of a draft, once those chunks have theirs. Ask for them with `seal`."""
        while not (found := self.calls.seal(key, [])).keys() >= set(numbers):
            time.sleep(_SEALING_S)
        return found

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            os.close(self.descriptor)


def connect(owner: owners.Owner, storage: Storage) -> Client | None:
    raw = socket.socket(socket.AF_UNIX)
    if raw.connect_ex(owner.address):
        raw.close()
        return None
    with contextlib.suppress(KeeperGoneError):  # it, or the rank that was starting it, has just died
        return Client(raw, storage)
    return None


def connect_or_start(owner: owners.Owner, storage: Storage) -> Client:
    deadline = time.monotonic() + _START_S
    while time.monotonic() < deadline:
        if client := connect(owner, storage):
            return client
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(owner.address)  # only one rank can
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(0.005)
                continue
            listener.listen(socket.SOMAXCONN)
            _start(owner, listener.fileno())
        if client := connect(owner, storage):
            return client
        break
    raise CheckpointError("the process that is to keep this node's snapshots did not start")


def _start(owner: owners.Owner, listener: int) -> None:
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import runpy; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    no_device = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, protocol.SIGNALS)  # until it ignores them
    try:
        process = subprocess.Popen(
            [sys.executable, "-c", code, protocol.KEEPER_MODULE, owner.kind, owner.detail, str(listener)],
            env=_launcher.without_job_marks(os.environ) | no_device,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL if owner.kind == "hf-spawn" else None,
            pass_fds=[listener],
            start_new_session=True,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    process.wait()


def _leave_forked_child() -> None:
    """A data-loader worker must neither hide its rank's death nor keep the memory."""
    for client in list(_clients):
        client.close()


os.register_at_fork(after_in_child=_leave_forked_child)
