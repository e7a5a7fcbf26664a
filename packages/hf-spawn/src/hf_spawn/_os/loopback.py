"""Keeping the sockets of a job on one node to that node. torch's store asks nobody who they are."""

import contextlib
import ipaddress
import socket
from collections.abc import Callable
from typing import Any

LOOPBACK_VARIABLES = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo")


def loopback_address(name: str) -> str | None:
    """The address to listen on, if the name stands for loopback alone."""
    with contextlib.suppress(OSError, UnicodeError, ValueError):
        addresses = [str(found[4][0]) for found in sorted(socket.getaddrinfo(name, None))]
        if all(ipaddress.ip_address(address).is_loopback for address in addresses):
            return addresses[0]
    return None


def listen(interface: str, port: int) -> socket.socket:
    """An empty interface stands for all."""
    both = not interface and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in interface else socket.AF_INET
    return socket.create_server(
        (interface, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def store_on(listener: socket.socket, open_store: Callable[..., Any]) -> Any:
    """Calls torch's `TCPStore` with the socket. Left to itself, it listens on every address."""
    import torch

    # An older libuv server cannot take over a socket, and logs an error if it is asked to.
    server = {"use_libuv": False} if torch.__version__ < "2.8" else {}
    return open_store(master_listen_fd=listener.detach(), **server)
