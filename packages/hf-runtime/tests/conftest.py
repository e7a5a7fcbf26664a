import contextlib
import functools
import os
import shutil

import pytest

import runtime_s3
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


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    pytest.importorskip("s3fs")
    if not shutil.which("weed"):
        pytest.skip("this test needs SeaweedFS, which `nox` takes from conda-forge")
    with runtime_s3.server(folder := tmp_path_factory.mktemp("s3")) as variables:
        yield variables
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def bucket(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return runtime_s3.InBucket(s3_server["AWS_ENDPOINT_URL"], os.urandom(6).hex())


@pytest.fixture
def proxy(bucket, monkeypatch):
    with contextlib.closing(runtime_s3.Proxy(bucket.endpoint)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture(params=["folder", "s3"])
def place(request):
    """Where a test keeps its checkpoints: it runs on each kind of store."""
    return request.getfixturevalue("tmp_path" if request.param == "folder" else "bucket")
