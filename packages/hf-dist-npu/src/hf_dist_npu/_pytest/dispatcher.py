"""In the pytest process: sends each marked test to the pool of its size, and reports one result."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks

from hf_dist_npu._backend import leases
from hf_dist_npu._backend.accelerator import Accelerator, BackendError, detect
from hf_dist_npu._backend.devices import usable_devices
from hf_dist_npu._pytest import junit, merge
from hf_dist_npu._pytest.pool import Pool, PoolError
from hf_dist_npu._pytest.run import Run

_MOST_RANKS = 256


def _settings(item: pytest.Item) -> tuple[int, float]:
    """The world size and the timeout. A test's own marker overrides its class's and its module's."""
    config = item.config
    given = {
        "world_size": 2,
        "timeout": config.option.distributed_timeout or config.getini("distributed_timeout"),
    }
    for marker in reversed(list(item.iter_markers("distributed"))):
        if len(marker.args) > 1 or not marker.kwargs.keys() <= given.keys():
            raise ValueError(
                f"The distributed marker takes world_size and timeout, not {marker.kwargs or marker.args}."
            )
        named = {name: value for name, value in marker.kwargs.items() if value is not None}
        given.update(zip(given, marker.args, strict=False), **named)
    size, timeout_s = given["world_size"], math.nan
    if type(size) is not int or not 1 <= size <= _MOST_RANKS:
        raise ValueError(f"world_size must be a whole number from 1 to {_MOST_RANKS}, not {size!r}.")
    with contextlib.suppress(TypeError, ValueError):
        timeout_s = float(given["timeout"])
    if not timeout_s > 0:
        raise ValueError(
            f"A distributed test's timeout must be a number of seconds, not {given['timeout']!r}."
        )
    return size, timeout_s


class Dispatcher:
    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._accelerator: Accelerator | None = None
        self._pools: dict[int, Pool] = {}
        self._leases: dict[int, leases.Lease] = {}
        self._problems: list[str] = []  # for the next teardown to report

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        runs: list[Run] = []
        here = _local_report(item, "setup", lambda: runs.append(self._run_on_ranks(item, nextitem)))
        reports = merge.reports_of(item, runs[0]) if runs else [here]
        if runs:
            self._take_in(runs[0], item.nodeid)
        # Tests before this one may have left fixtures, here or in other pools, that the next does not need.
        teardown = _local_report(item, "teardown", partial(self._tear_down, item, nextitem))
        if not reports or reports[-1].when != "teardown":
            teardown.user_properties = reports[-1].user_properties if reports else []
            reports.append(teardown)
        elif teardown.failed:
            if reports[-1].failed:
                teardown.longrepr = f"{reports[-1].longrepr}\n\n{teardown.longrepr}"
            teardown.user_properties, teardown.sections = reports[-1].user_properties, reports[-1].sections
            reports[-1] = teardown
        for report in reports:
            hook.pytest_runtest_logreport(report=report)
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        if runs and runs[0].exit_request:
            reason, status = runs[0].exit_request
            pytest.exit(reason, status or None if any(report.failed for report in reports) else status)

    def unwind(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """Ends the ranks' fixtures that `nextitem` does not share. As in pytest, an error is `item`'s."""
        __tracebackhide__ = True
        for pool in self._pools.values():
            self._take_in(pool.unwind(nextitem.listchain() if nextitem else []), item.nodeid, late=True)
        if problems := self._take_problems():
            pytest.fail(problems, pytrace=False)

    def finish(self) -> str:
        """Ends the ranks. Returns what went wrong that no test has reported."""
        self._release()
        return self._take_problems()

    def _tear_down(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        try:
            item.session._setupstate.teardown_exact(nextitem)
        finally:
            self.unwind(item, nextitem)

    def _take_in(self, run: Run | None, nodeid: str = "", *, late: bool = False) -> None:
        """All that ranks have said besides their reports."""
        if run:
            merge.record_warnings(self._session.config, run, nodeid)
            junit.record(self._session.config, run.junit, nodeid)
            self._problems += run.problems() if late else run.errors

    def _take_problems(self) -> str:
        problems, self._problems = self._problems, []
        return "\n".join(problems)

    def _release(self) -> None:
        self._close_pools()
        while self._leases:
            self._leases.popitem()[1].release()

    def _close_pools(self) -> None:
        while self._pools:
            self._take_in(self._pools.popitem()[1].close(), late=True)

    def _run_on_ranks(self, item: pytest.Item, nextitem: pytest.Item | None) -> Run:
        if skipped := evaluate_skip_marks(item):
            raise pytest.skip.Exception(skipped.reason, _use_item_location=True)
        try:
            size, timeout_s = _settings(item)
            return self._pool(size).run(item, nextitem.listchain() if nextitem else [], timeout_s)
        except (ValueError, TimeoutError, PoolError, BackendError) as error:
            problem = str(error)
        pytest.fail(problem, pytrace=False)

    def _pool(self, size: int) -> Pool:
        if size in self._pools and self._pools[size].has_ended:
            self._take_in(self._pools.pop(size).close(), late=True)
        if size in self._pools:
            return self._pools[size]
        config = self._session.config
        accelerator = self._accelerator = self._accelerator or detect(config.option.distributed_backend)
        usable = usable_devices(accelerator)
        if usable is not None and len(usable) < size:
            reason = f"needs {size} devices, and the usable {accelerator.device_type} devices are {usable}"
            raise pytest.skip.Exception(reason, _use_item_location=True)
        if accelerator.backend == "hccl":  # it is unproven that two HCCL worlds can share an NPU
            self._close_pools()
        if usable is not None and (missing := size - len(self._leases)) > 0:
            if more := leases.try_lease_devices(accelerator, usable, missing):
                self._leases |= more
            else:
                self._release()  # to wait while holding some could deadlock with another run
                self._leases = leases.lease_devices(accelerator, usable, size, self._say)
        devices = [device for device in usable if device in self._leases] if usable else range(size)
        files = {
            str(item.path): None for item in self._session.items if item.get_closest_marker("distributed")
        }
        self._pools[size] = Pool(config, accelerator, devices[:size], list(files))
        return self._pools[size]

    def _say(self, text: str) -> None:
        if terminal := self._session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal.write_line(f"hf-dist-npu: {text}")


def _local_report(item: pytest.Item, when: Any, step: Callable[[], None]) -> pytest.TestReport:
    call = pytest.CallInfo.from_call(step, when, reraise=(KeyboardInterrupt, pytest.exit.Exception))
    return pytest.TestReport.from_item_and_call(item, call)
