"""Sharing a machine's devices and ports between runs.

A lease is a name in Linux's abstract socket namespace. It needs no file and no permissions, so it holds
between users, and the kernel frees it however its holder dies.
"""

import errno
import os
import random
import socket
import time
import weakref
from collections.abc import Callable, Sequence

from hf_dist_npu._backend.accelerator import Accelerator

_LONGEST_WAIT_S = 3600.0
_own_ports: "weakref.WeakValueDictionary[int, Lease]" = weakref.WeakValueDictionary()


class Lease:
    """Ends when released or no longer referenced."""

    def __init__(self, holder: socket.socket) -> None:
        self.release = weakref.finalize(self, holder.close)


def _try_lease(name: str) -> Lease | None:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0hf-dist-npu/{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return Lease(holder)


def free_port(port: int = 0) -> int | None:
    """`port` if nothing listens there; for 0, any such port."""
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
            return int(probe.getsockname()[1])
    except OSError as error:
        if port and error.errno in (errno.EADDRINUSE, errno.EACCES):
            return None
        raise


def lease_port(preferred: int) -> tuple[int, Lease]:
    """A port that is free, and that no other run has chosen and not yet opened."""
    port = free_port(preferred)
    while not (port and (lease := _own_ports.get(port) or _try_lease(f"port/{port}"))):
        port = free_port()
    _own_ports[port] = lease
    return port, lease


def try_lease_devices(accelerator: Accelerator, candidates: Sequence[int], count: int) -> dict[int, Lease]:
    """`count` of the candidates, or none: two runs that each kept some could wait for ever."""
    visible = [name.strip() for name in os.environ.get(accelerator.visible_variable, "").split(",")]
    leases: dict[int, Lease] = {}
    for device in candidates:
        on_machine = (visible[device] if device < len(visible) else "") or device
        if lease := _try_lease(f"{accelerator.device_type}/{on_machine}"):
            leases[device] = lease
        if len(leases) == count:
            return leases
    for lease in leases.values():
        lease.release()
    return {}


def lease_devices(
    accelerator: Accelerator, candidates: Sequence[int], count: int, say: Callable[[str], None]
) -> dict[int, Lease]:
    if leases := try_lease_devices(accelerator, candidates, count):
        return leases
    wanted = f"{count} of the {accelerator.device_type} devices {list(candidates)}"
    say(f"waiting for another run to release {wanted}")
    deadline = time.monotonic() + _LONGEST_WAIT_S
    jitter = random.Random()
    while not (leases := try_lease_devices(accelerator, candidates, count)):
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"Other runs have held {wanted} for an hour. `ss -xap | grep hf-dist` shows which."
            )
        time.sleep(jitter.uniform(0.05, 0.2))
    return leases
