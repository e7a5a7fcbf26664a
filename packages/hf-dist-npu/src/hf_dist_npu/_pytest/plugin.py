"""The pytest plugin's hooks and fixtures. Loading it imports neither torch nor the pool."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from hf_dist_npu._backend.accelerator import ACCELERATORS
from hf_dist_npu._pytest.protocol import RANK_SESSION

if TYPE_CHECKING:
    from hf_dist_npu._pytest.dispatcher import Dispatcher
    from hf_dist_npu._pytest.rank import RankSession

_DISPATCHER: "pytest.StashKey[Dispatcher]" = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("hf-dist-npu", "tests on several ranks")
    group.addoption("--distributed-backend", choices=["auto", *ACCELERATORS], help="force a backend")
    group.addoption("--distributed-timeout", metavar="SECONDS", help="when a test counts as hung")
    parser.addini(
        "distributed_timeout", "seconds after which a distributed test counts as hung", default="120"
    )


def pytest_configure(config: pytest.Config) -> None:
    usage = (
        "distributed(world_size=2, timeout=None): run the test on every rank, with the default group ready"
    )
    config.addinivalue_line("markers", usage)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if not _goes_to_ranks(item):
        return None
    _dispatcher(item.session).run(item, nextitem)
    return True


def _goes_to_ranks(item: pytest.Item) -> bool:
    return RANK_SESSION not in item.config.stash and bool(item.get_closest_marker("distributed"))


def _dispatcher(session: pytest.Session) -> "Dispatcher":
    from hf_dist_npu._pytest.dispatcher import Dispatcher

    if _DISPATCHER not in session.config.stash:
        session.config.stash[_DISPATCHER] = Dispatcher(session)
    return session.config.stash[_DISPATCHER]


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
    """An unmarked test may be the last of a module whose fixtures ranks hold."""
    try:
        return (yield)
    finally:
        if dispatcher := item.config.stash.get(_DISPATCHER, None):
            dispatcher.unwind(item, nextitem)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtestloop(session: pytest.Session) -> Generator[None, object, object]:
    """Ranks end inside pytest-cov's wrapper of this hook, which gathers what they saved."""
    if any(map(_goes_to_ranks, session.items)):
        _dispatcher(session)  # now, so that pytest-timeout's alarm cannot interrupt the import
    try:
        return (yield)
    finally:
        dispatcher = session.config.stash.get(_DISPATCHER, None)
        if dispatcher and (problems := dispatcher.finish()):
            # Unlike a test's report, this one may come after the last test under pytest-xdist too.
            report = pytest.CollectReport("the end of the distributed ranks", "failed", problems, None)
            session.config.hook.pytest_collectreport(report=report)


def _rank_session(request: pytest.FixtureRequest) -> "RankSession":
    if RANK_SESSION not in request.config.stash:
        pytest.fail(f"{request.fixturename} is only for tests with @pytest.mark.distributed.", pytrace=False)
    session: RankSession = request.config.stash[RANK_SESSION]
    return session


@pytest.fixture(scope="session")
def dist_rank(request: pytest.FixtureRequest) -> int:
    """This process's rank."""
    return _rank_session(request).world.rank


@pytest.fixture(scope="session")
def dist_device(request: pytest.FixtureRequest) -> Any:
    """This rank's torch.device."""
    return _rank_session(request).world.device


@pytest.fixture
def dist_tmp_path(request: pytest.FixtureRequest) -> Path:
    """A folder of this test that all its ranks share. Each has its own tmp_path."""
    folder = _rank_session(request).shared_folder
    folder.mkdir(exist_ok=True)
    return folder
