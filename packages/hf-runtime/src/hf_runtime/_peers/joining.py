"""Making links. One rank posts its address in the job's store, and the ranks that it expects dial it.

Both ends prove that they know a secret before a message is read, and the port closes once everyone has come.
A rank that cannot reach the address greets through the store. Each proof covers the whole offer, so whoever
swaps the address for their own has nothing that they can pass on.
"""

import contextlib
import functools
import hmac
import ipaddress
import json
import logging
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from hf_runtime import _environment
from hf_runtime._peers import links
from hf_runtime._peers.door import Door
from hf_runtime._peers.links import Link, SocketLink, StoreLink
from hf_runtime._peers.secrets import Secrets

_log = logging.getLogger("hf_runtime")
_CONNECT_S = 3.0
_GREETING_S = 10.0
_LOOK_S = 0.1
_TRIES = 3
_CLAIM = struct.Struct("!8sI?B16s")  # the offer's name, the rank, whether by TCP, the secret's place and name
_PROOF_BYTES = 32
_REFUSAL = bytes(_PROOF_BYTES)
_WITHDRAWN = b"-"


class _ReplacedError(Exception):
    """A store can outlive an attempt, so an offer may be a dead rank's. Then a new one replaces it."""


def join(
    store: Any, secrets: Secrets, rank: int, dials: int | None, expects: Collection[int], *, is_patient: bool
) -> dict[int, Link]:
    """Links to the rank that this one `dials`, and to those that it `expects` to dial it."""
    joined: dict[int, Link] = {}
    errors: list[Exception] = []
    given_up = threading.Event()
    timeout_s = math.inf if is_patient else links.TIMEOUT_S

    def admit() -> None:
        try:
            with links.store_errors():
                joined.update(_Host(store, secrets, rank, expects).admit(given_up, timeout_s))
        except Exception as error:  # noqa: BLE001 - raised below
            errors.append(error)

    # At the same time, or each rank's wait for a blocked port would add to that of the ranks below it.
    door = threading.Thread(target=admit if expects else None, name="hf-runtime-join", daemon=True)
    door.start()
    try:
        if dials is not None:
            with links.store_errors():
                joined[dials] = _answer(store, secrets, rank, dials, timeout_s)
        door.join()
    finally:
        given_up.set()
        door.join()
    if errors:
        raise errors[0]
    for link in joined.values():
        link.is_patient = is_patient
    return joined


class _Host:
    def __init__(self, store: Any, secrets: Secrets, rank: int, expects: Collection[int]) -> None:
        self._store, self._secrets, self._rank = store, secrets, rank
        self._missing, self._name = set(expects), os.urandom(8)
        self._joined: dict[int, Link] = {}

    def admit(self, given_up: threading.Event, timeout_s: float) -> dict[int, Link]:
        listener, host = _listen(self._store)
        with contextlib.closing(Door(listener, _CLAIM.size + _PROOF_BYTES)) as door:
            offer = {"host": host, "port": listener.getsockname()[1], "name": self._name.hex()}
            self._offer = json.dumps(offer).encode()
            self._store.set(f"offer/{self._rank}", self._offer)
            waited_s, looked_at = 0.0, time.monotonic()
            while self._missing and not given_up.is_set():
                if waited_s > timeout_s:
                    raise links.late(min(self._missing), timeout_s)
                for connection, greeting in door.arrivals(_LOOK_S):
                    try:
                        self._admit_by_tcp(connection, greeting)
                    except OSError:
                        connection.close()
                if time.monotonic() - looked_at >= _LOOK_S:
                    waited_s, looked_at = waited_s + _LOOK_S, time.monotonic()
                    self._admit_by_store()
        self._store.set(f"offer/{self._rank}", _WITHDRAWN)
        return self._joined

    def _check(self, greeting: bytes, *, is_tcp: bool) -> tuple[int, bytes | None]:
        """The rank, and the link's key if it has proved the secret."""
        claim, proof = greeting[: _CLAIM.size], greeting[_CLAIM.size :]
        name, peer, by_tcp, place, secret_name = _CLAIM.unpack(claim)
        if (name, by_tcp) != (self._name, is_tcp) or peer not in self._missing:
            raise ConnectionRefusedError("it is not a rank of this job")
        if (secret := self._secrets.found_in(place, secret_name)) is not None:
            key = _prove(secret, self._offer + claim)
            if hmac.compare_digest(proof, _prove(key, b"dials")):
                return peer, key
        return peer, None

    def _admit_by_tcp(self, connection: socket.socket, greeting: bytes) -> None:
        peer, key = self._check(greeting, is_tcp=True)
        connection.settimeout(links.TIMEOUT_S)  # from here the peer alone decides, so that both ends agree
        connection.sendall(_prove(key, b"admits") if key else _REFUSAL)
        if key is None:
            raise ConnectionRefusedError("it has not proved the secret")
        _read(connection, 1)
        self._joined[peer] = SocketLink(peer, key, connection, has_dialled=False)
        self._missing.remove(peer)

    def _admit_by_store(self) -> None:
        for asker in list(self._missing):
            if self._store.check([asks := f"{self._name.hex()}/{asker}/asks"]):
                greeting = self._store.get(asks)
                self._store.delete_key(asks)
                with contextlib.suppress(ConnectionRefusedError, struct.error):
                    peer, key = self._check(greeting, is_tcp=False)
                    self._store.set(_corner(greeting), _prove(key, b"admits") if key else _REFUSAL)
                    if key:
                        self._joined[peer] = StoreLink(
                            peer, key, self._store, _corner(greeting), has_dialled=False
                        )
                        self._missing.remove(peer)


def _answer(store: Any, secrets: Secrets, rank: int, peer: int, timeout_s: float) -> Link:
    key, tried = f"offer/{peer}", _WITHDRAWN
    for _ in links.naps(peer, timeout_s):
        if store.check([key]) and (offer := store.get(key)) not in (tried, _WITHDRAWN):
            tried = offer
            with contextlib.suppress(_ReplacedError):
                return _Guest(store, secrets, rank, peer, offer).enter(timeout_s)
    raise AssertionError("naps end in an error")


class _Guest:
    def __init__(self, store: Any, secrets: Secrets, rank: int, peer: int, offer: bytes) -> None:
        self._store, self._secrets, self._rank, self._peer, self._offer = store, secrets, rank, peer, offer
        try:
            posted = json.loads(offer)
            self._address = (str(posted["host"]) or _store_host(store), int(posted["port"]))
            self._name = bytes.fromhex(posted["name"])
        except (ValueError, TypeError, KeyError):
            raise _ReplacedError from None

    def enter(self, timeout_s: float) -> Link:
        for _ in range(_TRIES):
            try:
                return self._greet(self._by_tcp, is_tcp=True)
            except OSError as error:
                reason = error
                if not isinstance(error, ConnectionResetError | BrokenPipeError):  # as when crowded out
                    break
        _log.info(
            "Rank %d cannot reach rank %d at %s (%s), so it uses the store.",
            self._rank,
            self._peer,
            self._address,
            reason,
        )
        return self._greet(functools.partial(self._by_store, timeout_s), is_tcp=False)

    def _greet(self, by: Callable[[bytes, bytes], Link | None], *, is_tcp: bool) -> Link:
        for attempt in range(_TRIES):
            time.sleep(attempt)  # a network file system may be slow to show a file
            for place in self._secrets.places:
                claim = _CLAIM.pack(self._name, self._rank, is_tcp, place, name := os.urandom(16))
                with self._secrets.left_in(place, name) as secret:
                    if secret is not None:
                        key = _prove(secret, self._offer + claim)
                        if link := by(claim + _prove(key, b"dials"), key):
                            return link
        raise self._secrets.none_shared(self._rank, self._peer)

    def _by_tcp(self, greeting: bytes, key: bytes) -> Link | None:
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection(self._address, _CONNECT_S))
            connection.settimeout(_GREETING_S)
            connection.sendall(greeting)
            if (answer := _read(connection, _PROOF_BYTES)) == _REFUSAL:
                return None
            if not hmac.compare_digest(answer, _prove(key, b"admits")):
                raise ConnectionRefusedError("another program answers there")
            connection.sendall(b"\1")
            undo.pop_all()
        return SocketLink(self._peer, key, connection, has_dialled=True)

    def _by_store(self, timeout_s: float, greeting: bytes, key: bytes) -> Link | None:
        store, corner = self._store, _corner(greeting)
        store.set(f"{self._name.hex()}/{self._rank}/asks", greeting)
        for _ in links.naps(self._peer, timeout_s):
            if store.check([corner]):
                break
            if store.get(f"offer/{self._peer}") not in (self._offer, _WITHDRAWN):
                raise _ReplacedError
        answer = store.get(corner)
        store.delete_key(corner)
        if not hmac.compare_digest(answer, _prove(key, b"admits")):
            return None
        return StoreLink(self._peer, key, store, corner, has_dialled=True)


def _corner(greeting: bytes) -> str:
    return greeting[-8:].hex()


def _prove(secret: bytes, text: bytes) -> bytes:
    return hmac.digest(secret, text, "sha256")


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := connection.recv(size - len(data))):
            raise ConnectionResetError("it hung up")
        data += chunk
    return data


def _listen(store: Any) -> tuple[socket.socket, str]:
    """On the address from which this node reaches the store. An empty host stands for the store's own."""
    host = _store_host(store)
    if not _environment.is_on_one_node():
        with contextlib.suppress(OSError):
            family, address = _route_to(host)
            if (
                ipaddress.ip_address(address).is_loopback
                and host not in ("localhost", "::1")
                and host[:4] != "127."
            ):
                # A name that means 127.0.1.1 here means this node's real address elsewhere.
                both = socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both else socket.AF_INET
                return _server(("", 0), family=family, dualstack_ipv6=both), ""
            return _server((address, 0), family=family), address
    return _server(("127.0.0.1", 0)), "127.0.0.1"


_server = functools.partial(socket.create_server, backlog=socket.SOMAXCONN)


def _route_to(host: str) -> tuple[socket.AddressFamily, str]:
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing
            return family, probe.getsockname()[0]
    raise OSError(f"no route to {host}")


def _store_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", "") or _environment.text("MASTER_ADDR") or socket.gethostname()
