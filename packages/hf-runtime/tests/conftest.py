import contextlib
import functools
import os

import pytest

from runtime_hai_platform import Platform
from runtime_harness import CLUSTER_VARIABLES
from runtime_snapshot_jobs import write_job
from runtime_trainer_harness import attempt, keeping  # noqa: F401 - fixtures


@pytest.fixture(autouse=True)
def _off_any_real_cluster(monkeypatch):
    for name in [name for name in os.environ if name.startswith(CLUSTER_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture
def hai():
    with contextlib.closing(Platform()) as platform:
        yield platform


@pytest.fixture
def job(tmp_path):
    return functools.partial(write_job, tmp_path)


@pytest.fixture
def hf_spawn():
    return pytest.importorskip("hf_spawn")
