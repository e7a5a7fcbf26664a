"""How a rank tells its supervisor what happened.

A rank appends to a file in memory, which never blocks however long the traceback, and then rings a
doorbell socket. Events are JSON lines with a marker. The rest of the file is faulthandler's text.
"""

import contextlib
import fcntl
import json
import os
import re
import signal
import socket

from hf_spawn._os.memfd import memfd_create
from hf_spawn._protocol.events import RankEvent

_FILE_NAME = "hf-spawn-notes"  # `collect_stacks` finds the ranks by it
_WORKER_FILE_NAME = "hf-spawn-worker"
STACK_SIGNAL = signal.SIGRTMIN + 11  # real-time, so that no scheduler or script means something else by it
ASK_FOR_DUMP = b"d"

_EVENT = re.compile(rb"\x1e(\{.*\})\n")


def sign(file_fd: int, rank: int) -> None:
    """Begin the file with its owner. A forked process can hold other ranks' files beside its own."""
    os.write(file_fd, f"pid {os.getpid()} rank {rank}\n".encode())


def open_worker_file(rank: int) -> int:
    """Where a process that a rank has forked writes its stack."""
    file_fd = memfd_create(_WORKER_FILE_NAME)
    sign(file_fd, rank)
    return file_fd


def find(pid: int, worker: bool = False) -> tuple[str, int] | None:
    """The path of a process's own file and its rank, for any process that may look into /proc/PID."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(f"/proc/{pid}/fd")):
            with contextlib.suppress(OSError):
                if os.readlink(entry.path).startswith(
                    f"/memfd:{_WORKER_FILE_NAME if worker else _FILE_NAME}"
                ):
                    with open(entry.path, "rb") as file:
                        if signature := re.match(rb"pid %d rank (\d+)\n" % pid, file.readline()):
                            return entry.path, int(signature[1])
    return None


def write_event(file_fd: int, bell_fd: int, event: RankEvent) -> None:
    with contextlib.suppress(OSError):  # the script may have closed our descriptors
        os.write(file_fd, b"\x1e" + json.dumps(event.to_json()).encode() + b"\n")
        os.write(bell_fd, b"!")


def read_from(file_fd: int, offset: int) -> bytes:
    return os.pread(file_fd, max(os.fstat(file_fd).st_size - offset, 0), offset)


def plain_text(data: bytes) -> str:
    return _EVENT.sub(b"", data).decode(errors="replace")


class Channel:
    """The supervisor's end. The rank gets `file_fd` and `rank_bell`."""

    def __init__(self) -> None:
        self.file_fd = memfd_create(_FILE_NAME)
        fcntl.fcntl(self.file_fd, fcntl.F_SETFL, os.O_APPEND)
        self.bell, self.rank_bell = socket.socketpair()
        self.bell.setblocking(False)
        self.rank_bell.setblocking(True)  # whatever socket.setdefaulttimeout says
        self._offset = 0

    def answer_bell(self) -> bool:
        """False once the rank's end is closed."""
        try:
            return bool(self.bell.recv(4096))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def new_events(self) -> list[RankEvent]:
        matches = list(_EVENT.finditer(read_from(self.file_fd, self._offset)))
        if matches:
            self._offset += matches[-1].end()
        return [RankEvent.from_json(json.loads(match[1])) for match in matches]

    def ask(self, for_dump: bool) -> None:
        with contextlib.suppress(OSError):
            self.bell.send(ASK_FOR_DUMP if for_dump else b"?")

    def crash_text(self) -> str:
        """What faulthandler wrote as the rank died."""
        _, title, rest = plain_text(read_from(self.file_fd, 0)).partition("Fatal Python error")
        return (title + rest).partition("\nExtension modules:")[0]

    def close(self) -> None:
        os.close(self.file_fd)
        self.bell.close()
        self.rank_bell.close()
