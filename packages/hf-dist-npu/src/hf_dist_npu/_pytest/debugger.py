"""pdb in a rank, with its prompt on the terminal of the main process."""

import io
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from hf_dist_npu._backend.peer_errors import blames_a_peer
from hf_dist_npu._pytest.protocol import Outbox


class _Terminal(io.StringIO):
    """What pdb writes goes out with its next request for a line."""

    def __init__(self, pool: Connection, outbox: Outbox) -> None:
        super().__init__()
        self._pool = pool
        self._outbox = outbox

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        self._outbox.send("prompt", self.take())
        return str(self._pool.recv())


class RankDebugger:
    """A pytest plugin in each rank."""

    def __init__(self, pool: Connection, outbox: Outbox) -> None:
        self._outbox = outbox
        self._terminal = _Terminal(pool, outbox)
        self._stdout: Any = None
        self._post_mortem: Any = None
        self._claims: Path | None = None
        self._failures = 0
        self._used = False

    def start_test(self, claims: Path) -> None:
        self._claims, self._failures = claims, 0

    def leave(self) -> None:
        """pytest does not say when a debugger is left by other means than `continue`."""
        if self._used:
            self.pytest_leave_pdb()
            self._used = False

    def pytest_configure(self, config: pytest.Config) -> None:
        if config.pluginmanager.hasplugin("pdbinvoke"):
            self._post_mortem = config.pluginmanager.unregister(name="pdbinvoke")

    def pytest_enter_pdb(self, pdb: Any) -> None:
        if self._claims is None:  # while collecting: the main process has stopped at the same line
            pdb.stdin, pdb.use_rawinput = io.StringIO("continue\n"), False
            return
        self._used = True
        self._outbox.send("debugging")
        pdb.stdin = pdb.stdout = self._terminal
        pdb.use_rawinput = False
        if sys.stdout is not self._terminal:  # for what the lines that are stepped over print
            self._stdout, sys.stdout = sys.stdout, self._terminal

    def pytest_leave_pdb(self) -> None:
        if sys.stdout is self._terminal:
            sys.stdout = self._stdout
        if self._used:
            self._outbox.send("resumed", self._terminal.take())

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        """With --pdb, a failure that all ranks share is shown once, on the first to get there."""
        if not (self._post_mortem and self._claims) or blames_a_peer(call.excinfo.exconly()):
            return
        self._failures += 1
        try:
            Path(f"{self._claims}-{self._failures}").touch(exist_ok=False)
        except FileExistsError:
            return
        self._used = True
        self._outbox.send("debugging")
        writer = node.config.get_terminal_writer()
        before, writer._file = writer._file, self._terminal
        try:
            self._post_mortem.pytest_exception_interact(node, call, report)
        finally:
            writer._file = before
            self.leave()


def show(config: pytest.Config, text: str) -> None:
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.suspend_global_capture(in_=True)
    print(text, end="", flush=True)


def ask(config: pytest.Config, rank: int, text: str) -> str:
    """In the main process: the user's next line for this rank. Empty at the end of the input."""
    import pdb

    output, newline, prompt = text.rpartition("\n")
    show(config, f"{output}{newline}")
    config.hook.pytest_enter_pdb(config=config, pdb=pdb.Pdb())  # which stops pytest-timeout's clock
    try:
        return input(f"[rank {rank}] {prompt}") + "\n"
    except (EOFError, OSError):
        return ""
