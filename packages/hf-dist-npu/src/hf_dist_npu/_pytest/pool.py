"""Ranks of one world size that stay alive between tests.

They run under the hf-spawn command. It ends them if pytest dies and explains a crash, and its restart,
a fork, is how they are replaced.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, BinaryIO

import pytest

import hf_spawn
from hf_dist_npu._backend import world
from hf_dist_npu._backend.accelerator import Accelerator
from hf_dist_npu._pytest import junit
from hf_dist_npu._pytest.protocol import Orders, Task, Unwind, address_of, socket_address
from hf_dist_npu._pytest.run import Rank, Run, ask_watchers

_START_TIMEOUT_S = 600.0
_END_TIMEOUT_S = 30.0
_CRASH_REPORT_S = 2.0
_SAVE_COVERAGE_S = 30.0


class PoolError(Exception):
    """The ranks could not be started."""


class Pool:
    def __init__(
        self, config: pytest.Config, accelerator: Accelerator, devices: Sequence[int], files: list[str]
    ) -> None:
        self._size = len(devices)
        self._config = config
        self._ranks: list[Rank] = []
        self._scopes: list[Any] = []  # the session, module and so on whose fixtures the ranks still hold
        self._timeout_s = _END_TIMEOUT_S  # of the last test
        self._tests = 0
        self._replacements = 0
        self._broken = ""
        self._folder = Path(tempfile.mkdtemp(prefix="hf-dist-npu-"))  # private, and the socket with it
        arguments = [str(argument) for argument in config.invocation_params.args]
        if config.pluginmanager.hasplugin("pytest_cov"):
            arguments.insert(0, "--cov-append")  # or each rank would erase the others' data
        if config.pluginmanager.hasplugin("cacheprovider"):  # or ranks would overwrite the list for --lf
            arguments[:0] = ["-o", f"cache_dir={self._folder / 'cache'}"]
        self._orders = Orders(arguments, files, list(sys.path), list(sys.warnoptions), junit.family(config))
        self._listener = socket.socket(socket.AF_UNIX)
        with socket_address(self._folder) as address:
            self._listener.bind(address)
        self._listener.listen(socket.SOMAXCONN)
        flags = ["--max-restarts=1000000", "--log-dir", str(self._folder), "-m", "hf_dist_npu._pytest.rank"]
        with (self._folder / "launcher.log").open("wb") as log:
            self._launcher = subprocess.Popen(
                world.launch_command(accelerator, self._size, *flags, str(self._folder)),
                cwd=config.invocation_params.dir,
                env=world.launch_environment(accelerator, devices),
                stdin=subprocess.DEVNULL,
                stdout=None if config.getoption("capture", None) == "no" else log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        """hf-spawn does not restart ranks that all exit with status 0."""
        return not self._broken and self._launcher.poll() is not None

    def run(self, item: pytest.Item, next_scopes: Sequence[Any], timeout_s: float) -> Run:
        # Ranks may have died since their last test, or have been told of another next test.
        before = self.unwind(item.listchain())
        try:
            if not self._ranks:
                self._await_ranks()
            self._tests += 1
            self._timeout_s = timeout_s
            self._scopes = [node for node in item.listchain()[:-1] if node in next_scopes]
            run = self._order(Task(item.nodeid, address_of(item), len(self._scopes), self._tests), timeout_s)
        except BaseException:
            self._replace_ranks()
            raise
        run.absorb(before)
        return run

    def unwind(self, next_scopes: Sequence[Any]) -> Run | None:
        """Ends the fixtures of the scopes that are over."""
        kept = [node for node in self._scopes if node in next_scopes]
        if not self._ranks or (kept == self._scopes and not any(map(_is_closed, self._ranks))):
            return None
        self._scopes = kept
        try:
            return self._order(Unwind(len(kept)), max(self._timeout_s, _END_TIMEOUT_S))
        except BaseException:
            self._replace_ranks()
            raise

    def close(self) -> Run | None:
        try:
            return self._dismiss() if self._ranks else None
        finally:
            self._save_coverage()
            self._listener.close()
            if not self._ranks:
                self._launcher.kill()
            self._forget_ranks()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._launcher.wait(_END_TIMEOUT_S)
            self._launcher.kill()
            self._launcher.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _await_ranks(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        joining: dict[Connection, Connection] = {}  # with the line to each one's watcher
        while not self._broken and len(self._ranks) < self._size:
            for ready in wait([self._listener, *joining], 0.2):
                if isinstance(ready, Connection):
                    with contextlib.suppress(EOFError, OSError):
                        self._admit(ready, joining.pop(ready))
                elif connection := self._accept():
                    joining[connection], theirs = Pipe()
                    with theirs, contextlib.suppress(OSError):
                        connection.send(self._orders)
                        send_handle(connection, theirs.fileno(), 0)
            if self._failure() or self._launcher.poll() is not None or time.monotonic() > deadline:
                self._launcher.kill()
                log = (self._folder / "launcher.log").read_text(errors="replace")
                self._broken = self._explain(self._failure()) or log[-4000:] or "they did not answer"
        if self._broken:
            raise PoolError(f"The {self._size} ranks could not start: {self._broken}")
        self._ranks.sort(key=lambda rank: rank.number)

    def _accept(self) -> Connection | None:
        """Only our own ranks are listened to: what they send is unpickled, and awaited in full."""
        with self._listener.accept()[0] as peer:
            pid, _, _ = struct.unpack("3i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            with contextlib.suppress(OSError):
                while pid not in (0, self._launcher.pid):
                    pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
            return Connection(peer.detach()) if pid == self._launcher.pid else None

    def _admit(self, connection: Connection, watcher: Connection) -> None:
        number, pid, capture_fds = connection.recv()
        captures: dict[str, BinaryIO] = {}
        for name, fd in capture_fds.items():  # our own handles, which outlive a crash
            with contextlib.suppress(OSError):
                captures[name] = Path(f"/proc/{pid}/fd/{fd}").open("rb")  # noqa: SIM115
        self._ranks.append(Rank(number, pid, connection, watcher, captures))

    def _order(self, order: Task | Unwind, timeout_s: float) -> Run:
        run = self._follow(order, timeout_s)
        if not run.left_ranks_in_step:
            if not (run.unfinished or run.disaster or run.left_unfinished):
                run.absorb(self._dismiss())
            self._replace_ranks()
        return run

    def _follow(self, order: Task | Unwind, timeout_s: float) -> Run:
        run = Run(self._config, self._ranks)
        try:
            if not run.follow(order, timeout_s):
                run.disaster = f"Hung: not finished after {timeout_s:g} s.\n{self._stacks()}"
        except (EOFError, OSError):
            run.disaster = f"Crashed: {self._await_crash_report()}"
        except pytest.fail.Exception as timeout:  # pytest-timeout's alarm
            run.disaster = f"Hung: {timeout}\n{self._stacks()}"
        run.read_lost_output()
        return run

    def _stacks(self) -> str:
        return _without_pytest(hf_spawn.collect_stacks(self._launcher.pid))

    def _failure(self) -> dict[str, Any] | None:
        """hf-spawn's account of how the present ranks ended, once it has one."""
        with contextlib.suppress(FileNotFoundError):
            report = json.loads((self._folder / "failure.json").read_text())
            if report["attempt"] >= self._replacements:
                return dict(report["first_cause"])
        return None

    def _await_crash_report(self) -> str:
        gone = [rank for rank in self._ranks if _is_closed(rank)]
        if self._await_failure(_CRASH_REPORT_S):
            return self._explain(self._failure())
        # To hf-spawn, an exit with status 0 or 75 is no failure, and it lets the others go on.
        self._save_coverage()
        self._kill_ranks()
        self._await_failure(_END_TIMEOUT_S)
        cause = self._failure()
        if cause and cause["rank"] in [rank.number for rank in gone]:
            return self._explain(cause)
        return f"rank {', '.join(str(rank.number) for rank in gone)} exited before its work was done."

    def _await_failure(self, timeout_s: float) -> bool:
        deadline = time.monotonic() + timeout_s
        while not self._failure() and self._launcher.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return bool(self._failure())

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(rank.pid, signal.SIGKILL)

    def _explain(self, cause: dict[str, Any] | None) -> str:
        if cause is None:
            return ""
        dump = self._folder / f"crash-{cause['pid']}"
        threads = dump.read_text().split("\n\n") if dump.exists() else []
        stack = next((thread for thread in threads if thread.startswith("Current thread")), "")
        return f"rank {cause['rank']} {cause['message']}\n{_without_pytest(stack or cause['traceback'])}"

    def _dismiss(self) -> Run:
        """Let idle ranks tear down their wider fixtures."""
        return self._follow(Unwind(0, for_good=True), max(self._timeout_s, _END_TIMEOUT_S))

    def _save_coverage(self) -> None:
        if self._config.pluginmanager.hasplugin("_cov"):
            ask_watchers(self._ranks, "save coverage", _SAVE_COVERAGE_S)

    def _replace_ranks(self) -> None:
        if len(self._ranks) < self._size:
            # Interrupted as they started, as by pytest-timeout. The next test gets a new pool.
            self._launcher.kill()
            self._launcher.wait()
            return
        if not self._failure() and self._launcher.poll() is None:
            self._save_coverage()
            self._kill_ranks()
        self._replacements += 1
        self._forget_ranks()

    def _forget_ranks(self) -> None:
        for rank in self._ranks:
            rank.connection.close()
            rank.watcher.close()
            for file in rank.captures.values():
                file.close()
        self._ranks = []
        self._scopes = []


def _is_closed(rank: Rank) -> bool:
    watch = select.poll()
    watch.register(rank.connection, select.POLLRDHUP)
    return bool(watch.poll(0))


def _without_pytest(stacks: str) -> str:
    ours = ("/_pytest/", "/pluggy/", "/hf_spawn/", "runpy", '"<string>"')
    return "\n".join(line for line in stacks.splitlines() if not any(part in line for part in ours))
