"""Whose life a keeper shares. Ranks reach only their own launcher's keeper, and so never another job's."""

import contextlib
import os
import re
import socket
import struct
from typing import NamedTuple

import psutil

from hf_runtime import _launcher

_TORCHRUN = re.compile(r"(.*/)?torchrun|torch\.distributed\.(run|launch)")


class Owner(NamedTuple):
    kind: str
    """Either "hf-spawn", "torchrun", or "ranks" where no launcher is known."""
    detail: str
    """The launcher's socket, its process id, or the generation's number."""
    address: str


def find(generation: int | None) -> Owner | None:
    """Without a launcher there is no keeper until there is a generation."""
    if name := _launcher.keeper_socket():
        return _owner("hf-spawn", name)
    with contextlib.suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            if "TORCHELASTIC_RUN_ID" not in process.environ():
                if process.pid != os.getpid() and any(map(_TORCHRUN.fullmatch, process.cmdline()[:4])):
                    # Containers can share a network, and with it these names, but not their process ids.
                    space = os.stat("/proc/self/ns/pid").st_ino
                    return _owner("torchrun", str(process.pid), f"-{space}")
                break
    return None if generation is None else _owner("ranks", str(generation))


def _owner(kind: str, detail: str, suffix: str = "") -> Owner:
    return Owner(kind, detail, f"\0hf-runtime-keeper-{os.getuid()}-{kind}-{detail}{suffix}")


def peer(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def is_same_user(connection: socket.socket) -> bool:
    """These sockets have no file, and so no permissions."""
    return peer(connection)[1] == os.geteuid()
