"""The next attempt's rank. It repeats the imports of this attempt's, runs none of the script, and waits.

Where an import would touch the device or the running job, it waits right there, and so keeps the order of all.
"""

import contextlib
import importlib
import json
import os
import select
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NoReturn

from hf_spawn._protocol.channel import read_from
from hf_spawn._protocol.script import Script, python_command
from hf_spawn._rank import main as rank
from hf_spawn._rank.client import RankClient
from hf_spawn._rank.imports import record
from hf_spawn._rank.imports.guard import Guard
from hf_spawn._rank.imports.hook import around_imports
from hf_spawn._rank.imports.record import Import

_RECORD_POLL_S = 2.0
_YIELD_FACTOR = 10  # it rests this many times as long as it had to queue for a CPU
_LONGEST_REST_S = 1.0
_MOST_NAMED = 8


class Standby:
    """Its stdout and stderr are files in memory, which the rank's streams get later."""

    def __init__(self, script: Script, launcher_fd: int, record_fd: int, page_fd: int) -> None:
        for fd in (launcher_fd, record_fd, page_fd):
            os.set_inheritable(fd, False)
        self._script, self._record_fd, self._page_fd = script, record_fd, page_fd
        self._launcher = socket.socket(fileno=launcher_fd)
        self._launcher.setblocking(True)
        rank.prepare(page_fd, "standby")
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        self._client: RankClient | None = None
        self._fds: list[int] = []  # as `rank.exec_script` takes them
        self._entries: list[Import] = []
        self._done = 0
        self._held: tuple[int, str] | None = None  # at which entry, and why
        self._begun = threading.RLock()
        self._queued_s = _queued_s()
        self._guard = Guard(self._hold)
        self._unhook = around_imports(self._around_import)

    def run(self) -> None:
        try:
            self._import_all()
        except BaseException:  # noqa: BLE001  # the script will meet it in its own place
            if not self._client:
                traceback.print_exc()
                os._exit(1)
            self._start_afresh("")
        assert self._client
        self._client.warn(self._left_out())
        for entry in self._entries:
            if entry.is_repeated:
                record.append(self._fds[2], entry)
        os.close(self._record_fd)
        rank.run_script(self._script, self._client, *self._fds[2:])

    def _import_all(self) -> None:
        while True:
            self._entries = record.read(self._record_fd)
            while self._done < len(self._entries):
                if (entry := self._entries[self._done]).is_repeated:
                    self._import(entry)
                self._done += 1
            if self._client:
                return
            rank.set_name("ready")
            self._wait(_RECORD_POLL_S)

    def _import(self, entry: Import) -> None:
        """With the path, the arguments and the variables that the script had, and will set again."""
        rank.set_name("rank" if self._client else "standby")
        path, before = list(sys.path), {name: dict(os.environ).get(name) for name in entry.variables}
        sys.path[:], sys.argv = entry.path, list(entry.argv)
        os.environ.update(entry.variables)
        importlib.import_module(entry.module)
        added = [each for each in sys.path if each not in entry.path]
        front = [each for each in added if sys.path.index(each) < len(added)]
        sys.path[:] = [*front, *path, *(each for each in added if each not in front)]
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    @contextlib.contextmanager
    def _around_import(self, module: str, frame: FrameType) -> Iterator[None]:
        if self._done < len(self._entries):
            if module == self._entries[self._done].stop_at:
                self._hold("")
            # A lower priority would do, but a process may not raise its own again.
            self._wait(min(_YIELD_FACTOR * (_queued_s() - self._queued_s), _LONGEST_REST_S))
            self._queued_s = _queued_s()
        yield

    def _hold(self, what: str) -> None:
        if not self._client:
            if what and self._done < len(self._entries):
                self._held = (self._done, f"importing {self._entries[self._done].module} {what}")
            rank.set_name("ready")
            self._wait(None)

    def _wait(self, timeout_s: float | None) -> None:
        with self._begun:
            if not self._client and select.select([self._launcher], [], [], timeout_s)[0]:
                self._begin()

    def _begin(self) -> None:
        self._guard.close()
        self._unhook()
        with self._launcher:
            text, fds, _, _ = socket.recv_fds(self._launcher, 1 << 16, 5)
        if not fds:
            os._exit(0)
        self._entries = record.read(self._record_fd)
        variables = json.loads(text)
        self._environment.update(variables)
        os.environ.update({name: value for name, value in variables.items() if name not in os.environ})
        self._fds = [*fds[2:], self._page_fd]
        said = [read_from(stream, 0) for stream in (1, 2)]
        rank.take_streams(*fds[:2])
        self._client = RankClient(fds[2], fds[3], int(variables["RANK"]))
        for entry in self._entries:
            self._guard.stamps.update(entry.stamps)
        if changed := self._guard.changed_file():
            self._start_afresh(f"this restart imports everything again: {changed} has changed")
        for stream, data in enumerate(said, 1):
            with open(stream, "wb", closefd=False) as file:
                file.write(data)
        rank.set_name("rank")

    def _start_afresh(self, reason: str) -> NoReturn:
        assert self._client
        self._client.warn(reason)
        os.chdir(self._folder)
        rank.exec_script(self._script, self._fds, self._environment)

    def _left_out(self) -> str | None:
        held_at, held_for = self._held or (len(self._entries), "")
        entries = [
            (entry.module, reason)
            for index, entry in enumerate(self._entries)
            if (reason := entry.left_out or (held_for if index >= held_at else ""))
            and entry.module.partition(".")[0] not in sys.stdlib_module_names
        ]
        if not entries:
            return None
        names = ", ".join(module for module, _ in entries[:_MOST_NAMED])
        more = f" and {len(entries) - _MOST_NAMED} more" if len(entries) > _MOST_NAMED else ""
        return f"a restart has to import {names}{more}: {entries[0][1]}"


def _queued_s() -> float:
    """How long this thread has been ready to run, and has had no CPU."""
    with contextlib.suppress(OSError, IndexError), open("/proc/thread-self/schedstat", "rb") as file:
        return int(file.read().split()[1]) / 1e9
    return time.thread_time() / _YIELD_FACTOR


def command(script: Script, fds: Sequence[int]) -> list[str]:
    return python_command(__name__, *rank.arguments(script, fds))


def main() -> None:
    """The start of a standby that was exec'd and not forked."""
    script, fds = rank.from_arguments()
    Standby(script, *fds).run()
