"""Ordered messages between two ranks: over TCP, or through the job's store where TCP finds no way.

Each is signed with the link's key, so one that was forged, changed or repeated on its way is never handed on.
"""

import contextlib
import hashlib
import hmac
import itertools
import math
import os
import select
import socket
import struct
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hf_runtime._errors import ClusterError

TIMEOUT_S = 1800.0  # as torch's collectives
_HEADER = struct.Struct("!?Q")  # whether it is a last word, and its length
_SIGNATURE_BYTES = 16
_KEEPALIVE_S = 30
_STORE_CHUNK = 4 << 20  # a TCPStore takes 8 MiB a value
_LONGEST_NAP_S = 0.02
_MOST_BUFFERS = 1024  # IOV_MAX


class PeerError(RuntimeError):
    """A link has failed. The subclasses, which pyproject.toml declares to hf-spawn, blame another rank."""

    def echo(self) -> "PeerError":
        """For another call or rank to raise. It has no frames, which would keep their objects alive."""
        return (PeerTimeoutError if isinstance(self, PeerTimeoutError) else PeerGoneError)(str(self))


class PeerGoneError(PeerError):
    pass


class PeerTimeoutError(PeerError):
    pass


class StoreGoneError(PeerError):
    pass


def gone(rank: int) -> PeerError:
    return PeerGoneError(f"Rank {rank} has gone.")


def late(rank: int, timeout_s: float) -> PeerError:
    return PeerTimeoutError(f"hf_runtime timed out waiting for rank {rank} after {timeout_s:g} s.")


def slices(rank: int, timeout_s: float) -> Iterator[float]:
    """The timeout, a second at a time, so that a pause of the whole job uses up only one."""
    left_s = timeout_s
    while left_s > 0:
        yield min(left_s, 1.0)
        left_s -= 1.0
    raise late(rank, timeout_s)


def naps(rank: int, timeout_s: float) -> Iterator[None]:
    """For polling a store. Waiting in it would lock the job out of the client that we share."""
    slept_s = 0.0
    while slept_s < timeout_s:
        yield
        time.sleep(nap_s := min(0.0005 + slept_s / 8, _LONGEST_NAP_S))
        slept_s += nap_s
    raise late(rank, timeout_s)


class Link(ABC):
    def __init__(self, rank: int, key: bytes, has_dialled: bool) -> None:
        self.rank, self._key, self._has_dialled = rank, key, has_dialled
        self._sent = self._read_so_far = 0
        self.is_patient = False
        """Whether it waits without a limit, as for a snapshot that may be hours away."""

    def send(self, data: bytes) -> None:
        """That the peer has gone shows in the next `receive`, which may still have its last message."""
        with contextlib.suppress(PeerGoneError):
            self._sent += 1
            self._write(self._frame(data, self._sent), TIMEOUT_S)

    def receive(self, timeout_s: float | None = None) -> bytes:
        timeout_s = timeout_s or (math.inf if self.is_patient else TIMEOUT_S)
        # The header is checked first, or a changed length would be waited for.
        is_last_word, size = _HEADER.unpack(self._read_signed(_HEADER.size, -1, timeout_s))
        self._read_so_far += 1
        data = self._read_signed(size, 0 if is_last_word else self._read_so_far, timeout_s)
        if is_last_word:
            raise (PeerTimeoutError if data[0] else PeerGoneError)(data[1:].decode())
        return data

    def _frame(self, data: bytes, number: int) -> bytes:
        """A last word has the number 0, since another thread may be sending."""
        header, side = _HEADER.pack(number == 0, len(data)), self._has_dialled
        return b"".join((header, self._sign(header, -1, side), data, self._sign(data, number, side)))

    def _read_signed(self, size: int, number: int, timeout_s: float) -> bytes:
        data, signature = self._read(size, timeout_s), self._read(_SIGNATURE_BYTES, timeout_s)
        if not hmac.compare_digest(signature, self._sign(data, number, not self._has_dialled)):
            raise PeerError(f"A message from rank {self.rank} was changed on its way.")
        return data

    def _sign(self, data: bytes, number: int, has_dialled: bool) -> bytes:
        salt = struct.pack("!q?", number, has_dialled)
        return hashlib.blake2b(data, key=self._key, salt=salt, digest_size=_SIGNATURE_BYTES).digest()

    def send_from(self, buffers: Sequence[memoryview]) -> None:
        """Unsigned, for large data whose size and digest the peer knows. End such a link with `hang_up`."""
        for buffer in buffers:
            self._write(buffer, TIMEOUT_S)

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = self._read(len(buffer), TIMEOUT_S)

    def close(self, error: PeerError) -> None:
        """The peer's `receive` will raise `error`. Ours, in any thread, ends too."""
        with contextlib.suppress(PeerError):
            self._write(self._frame(bytes([isinstance(error, PeerTimeoutError)]) + str(error).encode(), 0), 0)
        self.hang_up()

    @abstractmethod
    def _write(self, data: bytes | memoryview, timeout_s: float) -> None: ...

    @abstractmethod
    def _read(self, size: int, timeout_s: float) -> bytes: ...

    @abstractmethod
    def hang_up(self) -> None: ...


_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class SocketLink(Link):
    def __init__(self, rank: int, key: bytes, connection: socket.socket, *, has_dialled: bool) -> None:
        super().__init__(rank, key, has_dialled)
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Firewalls forget a connection that is idle from one save to the next.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, _KEEPALIVE_S)
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # a second, for the calls that block
            connection.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 1, 0))
        self._socket = connection
        self._received = bytearray()
        _sockets.add(connection)
        weakref.finalize(self, connection.close).atexit = False

    def send_from(self, buffers: Sequence[memoryview]) -> None:
        self._move(buffers, select.POLLOUT, lambda some: self._socket.sendmsg(some, (), socket.MSG_NOSIGNAL))

    def receive_into(self, buffers: Sequence[memoryview]) -> None:
        rest = []
        for buffer in buffers:
            early = _take(self._received, len(buffer))
            buffer[: len(early)] = early
            rest.append(buffer[len(early) :])
        self._move(
            rest, select.POLLIN, lambda some: self._socket.recvmsg_into(some, 0, socket.MSG_WAITALL)[0]
        )

    def _move(
        self, buffers: Sequence[memoryview], event: int, call: Callable[[list[memoryview]], int]
    ) -> None:
        """In few calls that block. After each, a busy training thread keeps the GIL for 5 ms."""
        rest = deque(filter(None, buffers))
        try:
            self._socket.setblocking(True)
            while rest:
                try:
                    if not (count := call(list(itertools.islice(rest, _MOST_BUFFERS)))):
                        raise gone(self.rank)
                except BlockingIOError:
                    self._wait(event, TIMEOUT_S)
                    continue
                while rest and count >= len(rest[0]):
                    count -= len(rest.popleft())
                if count:
                    rest[0] = rest[0][count:]
            self._socket.setblocking(False)
        except OSError:
            raise gone(self.rank) from None

    def _write(self, data: bytes | memoryview, timeout_s: float) -> None:
        rest = memoryview(data)
        try:
            while rest:
                try:
                    rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
                except BlockingIOError:
                    self._wait(select.POLLOUT, timeout_s)
        except OSError:
            raise gone(self.rank) from None

    def _read(self, size: int, timeout_s: float) -> bytes:
        try:
            while len(self._received) < size:
                try:
                    if not (chunk := self._socket.recv(1 << 16)):
                        raise gone(self.rank)
                    self._received += chunk
                except BlockingIOError:
                    self._wait(select.POLLIN, timeout_s)
        except OSError:
            raise gone(self.rank) from None
        return _take(self._received, size)

    def _wait(self, event: int, timeout_s: float) -> None:
        poller = select.poll()
        poller.register(self._socket, event)
        any(poller.poll(math.ceil(each * 1000)) for each in slices(self.rank, timeout_s))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class StoreLink(Link):
    """A key for each chunk, which its reader deletes. A peer that is killed looks like a late one."""

    def __init__(self, rank: int, key: bytes, store: Any, corner: str, *, has_dialled: bool) -> None:
        super().__init__(rank, key, has_dialled)
        self._store = store
        self._outbox = (f"{corner}/{has_dialled:d}/{number}" for number in itertools.count())
        self._inbox, self._chunks_read = f"{corner}/{not has_dialled:d}", 0
        self._received = bytearray()
        self._is_open = True

    def _write(self, data: bytes | memoryview, timeout_s: float) -> None:
        with store_errors():
            for start in range(0, len(data), _STORE_CHUNK):
                name = next(self._outbox)
                self._store.set(name, self._mask(name, bytes(data[start : start + _STORE_CHUNK])))

    def _mask(self, name: str, data: bytes) -> bytes:
        """Enciphers or deciphers, since anyone can read the store."""
        stream = hashlib.shake_256(self._key + name.encode()).digest(len(data))
        return (int.from_bytes(data, "little") ^ int.from_bytes(stream, "little")).to_bytes(
            len(data), "little"
        )

    def _read(self, size: int, timeout_s: float) -> bytes:
        while len(self._received) < size:
            key = f"{self._inbox}/{self._chunks_read}"
            with store_errors():
                for _ in naps(self.rank, timeout_s):
                    if not self._is_open:
                        raise gone(self.rank)
                    if self._store.check([key]):
                        break
                self._received += self._mask(key, self._store.get(key))
                self._store.delete_key(key)
            self._chunks_read += 1
        return _take(self._received, size)

    def hang_up(self) -> None:
        self._is_open = False


@contextlib.contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except (PeerError, ClusterError):
        raise
    except RuntimeError as error:
        raise StoreGoneError(f"The job's store has gone ({error}).") from None


def _take(received: bytearray, size: int) -> bytes:
    data = bytes(received[:size])
    del received[:size]
    return data


def _leave_forked_child() -> None:
    """A data-loader worker that held a rank's sockets open would hide the rank's death."""
    for connection in list(_sockets):
        connection.close()


os.register_at_fork(after_in_child=_leave_forked_child)
