"""One job's private folder and segments."""

import contextlib
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import sysv_ipc

from hf_runtime._backends import activity
from hf_runtime._errors import ClusterError
from hf_runtime._hai.segments import LOWERED, RAISED
from hf_runtime._manager import on_kill
from hf_runtime._manager.state_file import Resources

_PREFIX = "hf-runtime-"
_RELEASE = "from hf_runtime._manager.ipc_resources import *; release(Resources({!r}, {}, {}, {}))"
_MAX_SOCKET_FOLDER = 70  # a socket's whole path must fit in 108 bytes


class IpcResources:
    def __init__(self) -> None:
        parent = tempfile.gettempdir()
        with contextlib.ExitStack() as undo:
            try:
                folder = tempfile.mkdtemp(
                    prefix=_PREFIX,
                    dir=parent if len(os.fsencode(parent)) < _MAX_SOCKET_FOLDER else "/tmp",
                )
                undo.callback(shutil.rmtree, folder)
                socket = os.path.join(folder, "socket")
                Path(activity.path_beside(socket)).touch(0o600)
                # With no key given, sysv_ipc draws one that is free.
                self._flag = sysv_ipc.SharedMemory(None, sysv_ipc.IPC_CREX, mode=0o600, size=1)
                undo.callback(self._flag.remove)
                self._watchdog = sysv_ipc.SharedMemory(
                    None, sysv_ipc.IPC_CREX, mode=0o600, size=mmap.PAGESIZE
                )
            except (OSError, sysv_ipc.Error) as error:
                raise ClusterError(f"Cannot make the job's socket and shared memory: {error}") from error
            undo.pop_all()
        self.folder = Path(folder)
        self.activity = activity.Activity(socket)
        self.resources = Resources(socket, self._flag.key, self._watchdog.key, os.getpid())

    def reset(self, watchdog_s: float) -> None:
        self._flag.write(LOWERED)
        self._watchdog.write(b" " * self._watchdog.size)
        self._default_watchdog_s = watchdog_s

    def raise_flag(self) -> None:
        self._flag.write(RAISED)

    @property
    def has_listener(self) -> bool:
        return bool(self._flag.number_attached > 1)

    @property
    def watchdog_s(self) -> float:
        written = self._watchdog.read(100).strip()
        return int(written) if written.isdigit() and int(written) > 0 else self._default_watchdog_s


@contextlib.contextmanager
def held() -> Iterator[IpcResources]:
    """Released at the end, even if that is a SIGKILL."""
    ipc = IpcResources()
    values = {"PYTHON": sys.executable, "CODE": _RELEASE.format(*astuple(ipc.resources))}
    with on_kill.if_killed('"$PYTHON" -c "$CODE"', values):
        try:
            yield ipc
        finally:
            release(ipc.resources)


def release(resources: Resources) -> None:
    for key in (resources.suspend_key, resources.watchdog_key):
        with contextlib.suppress(sysv_ipc.Error):
            segment = sysv_ipc.SharedMemory(key)
            if segment.creator_pid == resources.pid:  # after a reboot the key may be someone else's
                segment.remove()
            segment.detach()
    folder = Path(resources.socket).parent
    if folder.name.startswith(_PREFIX):  # the path may come from a state file
        with contextlib.suppress(OSError):
            for path in folder.iterdir():
                path.unlink()
            folder.rmdir()
