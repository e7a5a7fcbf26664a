"""A rank of the pool: a pytest session of its own, which runs the tests that it is sent."""

import contextlib
import faulthandler
import gc
import os
import socket
import stat
import sys
import traceback
import warnings
from collections.abc import Generator
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol
from _pytest.warnings import catch_warnings_for_item

from hf_dist_npu._backend import accelerator
from hf_dist_npu._backend.world import World, join
from hf_dist_npu._pytest import junit, rank_coverage
from hf_dist_npu._pytest.calls import CallCounter
from hf_dist_npu._pytest.debugger import RankDebugger
from hf_dist_npu._pytest.protocol import (
    RANK_SESSION,
    Orders,
    Outbox,
    RankWarning,
    Task,
    Unwind,
    address_of,
    socket_address,
)
from hf_dist_npu._pytest.watcher import Watcher

# The pool keeps the time, and stops it while a rank is in the debugger.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
# pytest's plugins that look once more, at the end of a session, for errors that nothing could catch.
_LATE_ERRORS = {"unraisableexception": "collect_unraisable", "threadexception": "collect_thread_exception"}
# Choosing tests, sharing them out and writing results are the main process's work.
_OVERRIDDEN_OPTIONS: dict[str, object] = {
    **dict.fromkeys(["keyword", "markexpr"], ""),
    **dict.fromkeys(["numprocesses", "maxfail", "reruns"], 0),
    **dict.fromkeys(["pyargs", "lf", "stepwise", "distload", "loadgroup"], False),
    **dict.fromkeys(["xmlpath", "htmlpath", "report_log", "pastebin", "deselect"], None),
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}


class RankSession:
    """A pytest plugin."""

    world: World
    shared_folder: Path
    _calls: CallCounter

    def __init__(self, pool: Connection, folder: Path, orders: Orders, watcher: Watcher) -> None:
        self.served = False
        self.error: BaseException | None = None
        self._collection_errors: list[str] = []
        self._pool = pool
        self._outbox = Outbox(pool)
        self._debugger = RankDebugger(pool, self._outbox)
        self._folder = folder
        self._orders = orders
        self._watcher = watcher
        self._isolation: Any = None
        self._last_item: pytest.Item | None = None
        self._in_phase = False
        self._subtest_failed = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OVERRIDDEN_OPTIONS, basetemp=str(self._folder / f"tmp-{os.getpid()}"))
        config.args = self._orders.files
        config.stash[RANK_SESSION] = self
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = open(os.devnull, "w")  # noqa: SIM115
        session.config.pluginmanager.register(self._debugger)
        self._watcher.save_coverage = rank_coverage.take_over(session.config)
        faulthandler.enable(os.open(self._folder / f"crash-{os.getpid()}", os.O_WRONLY | os.O_CREAT))

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = excinfo.value

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._collection_errors.append(report.longreprtext)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool | None:
        """The main process keeps the time, unless the limit is for the call alone, which it does not run."""
        return None if settings.func_only else True

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        outlives_test = fixturedef.scope != "function"
        with self._isolation.keeping(fixturedef) if outlives_test else contextlib.nullcontext():
            return (yield)

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._isolation.release(fixturedef)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        self._in_phase = True
        try:
            return (yield)
        finally:
            self._in_phase = False

    pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if not self._in_phase:  # else it is a subtest's, which gets its parameters and is then logged
            if self._subtest_failed:  # pytest fails the test around a subtest in this hook
                item.config.hook.pytest_report_teststatus(report=report, config=item.config)
            self._send_report(item.config, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._last_item and self._in_phase:
            self._subtest_failed |= report.failed
            self._send_report(self._last_item.config, report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the main process has met the others itself
            category, place = warning_message.category, (warning_message.filename, warning_message.lineno)
            text = str(warning_message.message)
            self._outbox.hold("warning", RankWarning(category.__module__, category.__name__, text, *place))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from hf_dist_npu._pytest.isolation import Isolation

        items = {address_of(item): item for item in session.items}
        self.world = self._watcher.world = join(accelerator.detect(), _COLLECTIVE_TIMEOUT)
        self._isolation, self._calls = Isolation(self.world), CallCounter()
        self._pool.send((self.world.rank, os.getpid(), _capture_fds(session.config)))
        self.served = True
        with (
            contextlib.suppress(EOFError, ConnectionError),
            junit.forwarding(session.config, self._orders.junit_family, self._outbox),
        ):
            while True:
                order = self._pool.recv()
                state = None
                try:
                    if isinstance(order, Unwind):
                        state = self._unwind(session, order)
                    else:
                        # pytest-xdist's loadgroup adds "@group" to an id.
                        item = items.get(order.address) or items.get(order.address.rpartition("@")[0])
                        state = self._run(session, item, order)
                except pytest.exit.Exception as request:
                    self._outbox.hold("exit", (request.msg, request.returncode))
                except KeyboardInterrupt:
                    self._outbox.hold("exit", ("KeyboardInterrupt", None))
                self._debugger.leave()
                self._outbox.send("done", state)
        return True

    def _run(self, session: pytest.Session, item: pytest.Item | None, task: Task) -> int | None:
        if item is None:
            text = "The ranks did not collect this test. Its id must be the same in every process."
            text = "\n".join([text, *self._collection_errors])
            self._send_report(
                session.config, pytest.TestReport(task.nodeid, ("", 0, ""), {}, "failed", text, "setup")
            )
            return None
        self._last_item, self._subtest_failed = item, False
        self.shared_folder = self._folder / f"shared-{task.number}"
        self._debugger.start_test(self._folder / f"debugged-{task.number}")
        self._isolation.seed(task.nodeid)
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=_ancestor(item, task.shared_scopes))
        item._report_sections.clear()
        return self._restore()

    def _restore(self) -> int | None:
        calls = self._calls.take()
        # Destroying a test's own group waits for what is unfinished in it.
        (self._outbox.send if len(calls.groups) > 1 else self._outbox.hold)("calls", calls)
        state: int | None = self._isolation.restore()
        return state

    def _unwind(self, session: pytest.Session, order: Unwind) -> int | None:
        config = session.config
        with catch_warnings_for_item(config, config.hook, "runtest", None):
            with self._reporting_errors():
                session._setupstate.teardown_exact(_ancestor(self._last_item, order.shared_scopes))
            if order.for_good:
                gc.collect()
                for plugin, name in _LATE_ERRORS.items():
                    if collect := getattr(config.pluginmanager.get_plugin(plugin), name, None):
                        with self._reporting_errors():
                            collect(config)
        return 0 if order.for_good else self._restore()

    @contextlib.contextmanager
    def _reporting_errors(self) -> Generator[None, None, None]:
        try:
            yield
        except (pytest.exit.Exception, KeyboardInterrupt):
            raise
        except pytest.skip.Exception:
            pass
        except BaseException:  # noqa: BLE001
            self._outbox.send("error", traceback.format_exc())

    def _send_report(self, config: pytest.Config, report: pytest.TestReport) -> None:
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data["user_properties"] = [(name, junit.portable(value)) for name, value in report.user_properties]
        # What follows a failure may wait for other ranks, and the pool must know who is past the call.
        can_wait = report.passed and report.when != "call"
        (self._outbox.hold if can_wait else self._outbox.send)("report", data)


def _ancestor(item: pytest.Item | None, depth: int) -> Any:
    """Stands for the next item: pytest tears down all that it lacks, and asks it only for its ancestors."""
    return item.listchain()[depth - 1] if item and depth else None


def _capture_fds(config: pytest.Config) -> dict[str, int]:
    """The files in which pytest captures output, for the pool to read if this rank cannot report."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    if config.getoption("capture", None) == "no":
        os.dup2(1, 2)  # the launcher's own stderr goes to a log
    if config.getoption("capture", None) != "fd":
        return {}
    manager.resume_global_capture()
    fds = {"stdout": os.dup(1), "stderr": os.dup(2)}
    manager.suspend_global_capture()
    return {name: fd for name, fd in fds.items() if stat.S_ISREG(os.fstat(fd).st_mode)}


def main(folder: Path) -> None:
    try:
        with socket.socket(socket.AF_UNIX) as client, socket_address(folder) as address:
            client.connect(address)
            pool = Connection(client.detach())
        orders: Orders = pool.recv()
        watcher = Watcher(Connection(recv_handle(pool)))
    except (OSError, EOFError):
        return
    sys.path[:] = orders.sys_path
    sys.warnoptions = orders.warning_options
    vars(warnings)["_processoptions"](sys.warnoptions)
    session = RankSession(pool, folder, orders, watcher)
    status = pytest.main(orders.arguments, plugins=[session])
    if session.error:
        raise session.error
    if not session.served or status == pytest.ExitCode.INTERRUPTED:
        sys.exit(f"pytest ended with {status!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
