"""Making links. One rank posts an offer in the job's store, and the ranks that it expects answer it.

The offer holds an address and a secret. Both ends prove that they know the secret before a message is read,
and the port closes once everyone has come. A rank that cannot reach the address answers through the store.
"""

import contextlib
import hmac
import ipaddress
import json
import logging
import os
import socket
import threading
from collections.abc import Collection
from typing import Any

from hf_runtime import _environment
from hf_runtime._peers import links
from hf_runtime._peers.links import Link, SocketLink, StoreLink

_log = logging.getLogger("hf_runtime")
_CONNECT_S = 3.0
_GREETING_S = 5.0
_ACCEPT_S = 0.1
_NONCE, _PROOF, _RANK = 16, 32, 4  # bytes
_WITHDRAWN = b"-"


def join(store: Any, rank: int, dials: int | None, expects: Collection[int]) -> dict[int, Link]:
    """Links to the rank that this one `dials`, and to those that it `expects` to dial it."""
    joined: dict[int, Link] = {}
    errors: list[Exception] = []
    given_up = threading.Event()

    def admit() -> None:
        try:
            with links.store_errors():
                _admit(store, rank, set(expects), joined, given_up)
        except Exception as error:  # noqa: BLE001 - raised below
            errors.append(error)

    # At the same time, or each rank's wait for a blocked port would add to that of the ranks below it.
    door = threading.Thread(target=admit, name="hf-runtime-join", daemon=True)
    door.start()
    try:
        if dials is not None:
            with links.store_errors():
                joined[dials] = _answer(store, rank, dials)
        door.join()
    finally:
        given_up.set()
        door.join()
    if errors:
        raise errors[0]
    return joined


def _admit(
    store: Any, rank: int, missing: set[int], joined: dict[int, Link], given_up: threading.Event
) -> None:
    if not missing:
        return
    secret, name = os.urandom(_PROOF), os.urandom(8).hex()
    listener, host = _listen(store)
    with listener:
        listener.settimeout(_ACCEPT_S)
        offer = {"host": host, "port": listener.getsockname()[1], "secret": secret.hex(), "name": name}
        store.set(f"offer/{rank}", json.dumps(offer))
        waited_s = 0.0
        while missing and not given_up.is_set():
            if waited_s > links.TIMEOUT_S:
                raise links.late(min(missing), links.TIMEOUT_S)
            try:
                connection, _ = listener.accept()
            except (TimeoutError, ConnectionError):
                waited_s += _ACCEPT_S
                for peer in missing:
                    if store.check([f"{name}/{peer}/asks"]):
                        joined[peer] = StoreLink(peer, store, f"{name}/{peer}/down", f"{name}/{peer}/up")
                        store.set(f"{name}/{peer}/admitted", "1")
            else:
                try:
                    peer = _challenge(connection, secret, missing)
                    joined[peer] = SocketLink(peer, connection)
                except OSError:
                    connection.close()
            missing -= set(joined)
    store.set(f"offer/{rank}", _WITHDRAWN)


def _answer(store: Any, rank: int, peer: int) -> Link:
    """A store can outlive an attempt, so an offer may be a dead rank's. Then a new one replaces it."""
    key, tried, name = f"offer/{peer}", _WITHDRAWN, None
    for _ in links.naps(peer, links.TIMEOUT_S):
        if name and store.check([f"{name}/admitted"]):
            break
        if store.check([key]) and (posted := store.get(key)) not in (tried, _WITHDRAWN):
            tried, offer = posted, json.loads(posted)
            address = (offer["host"] or _store_host(store), offer["port"])
            try:
                return SocketLink(peer, _dial(address, bytes.fromhex(offer["secret"]), rank))
            except OSError as error:
                _log.info(
                    "Rank %d cannot reach rank %d at %s (%s), so it uses the store.",
                    rank,
                    peer,
                    address,
                    error,
                )
            name = f"{offer['name']}/{rank}"
            store.set(f"{name}/asks", "1")
    return StoreLink(peer, store, f"{name}/up", f"{name}/down")


def _challenge(connection: socket.socket, secret: bytes, expected: Collection[int]) -> int:
    connection.settimeout(_GREETING_S)
    connection.sendall(ours := os.urandom(_NONCE))
    claim, theirs, proof = (_read(connection, size) for size in (_RANK, _NONCE, _PROOF))
    peer = int.from_bytes(claim, "big")
    if not hmac.compare_digest(proof, _prove(secret, b"dials", ours + claim)) or peer not in expected:
        raise ConnectionRefusedError("it is not a rank of this job")
    connection.settimeout(links.TIMEOUT_S)  # from here the peer alone decides, so that both ends agree
    connection.sendall(_prove(secret, b"admits", theirs))
    _read(connection, 1)
    return peer


def _dial(address: tuple[str, int], secret: bytes, rank: int) -> socket.socket:
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.create_connection(address, _CONNECT_S))
        connection.settimeout(2 * _GREETING_S)
        theirs, ours, claim = _read(connection, _NONCE), os.urandom(_NONCE), rank.to_bytes(_RANK, "big")
        connection.sendall(claim + ours + _prove(secret, b"dials", theirs + claim))
        if not hmac.compare_digest(_read(connection, _PROOF), _prove(secret, b"admits", ours)):
            raise ConnectionRefusedError("another program answers there")
        connection.sendall(b"\1")
        undo.pop_all()
    return connection


def _prove(secret: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(secret, role + challenge, "sha256")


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
    if _environment.text("LOCAL_WORLD_SIZE") != _environment.text("WORLD_SIZE", default="unknown"):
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
                return socket.create_server(("", 0), family=family, dualstack_ipv6=both), ""
            return socket.create_server((address, 0), family=family), address
    return socket.create_server(("127.0.0.1", 0)), "127.0.0.1"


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
