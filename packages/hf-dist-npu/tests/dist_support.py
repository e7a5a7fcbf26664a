"""What the tests of hf-dist-npu share."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

STAND_IN = Path(__file__).parent / "stand_in"


@pytest.fixture(autouse=True)
def on_gloo(monkeypatch):
    monkeypatch.setenv("HF_DIST_BACKEND", "gloo")
    monkeypatch.delenv("TILE_FWK_DEVICE_ID_LIST", raising=False)


def own_device_ids(count):
    """CPU "devices" that no other test run on this machine leases."""
    return [os.getpid() * 100 + n for n in range(count)]


def python(*args, timeout=250, **options):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


HEAD = """
import os, random, time, warnings
from pathlib import Path
import pytest, torch, torch.distributed as dist
pytestmark = pytest.mark.distributed(world_size=2)

def record(name, value):
    Path(f"{name}.{dist.get_rank()}").write_text(str(value))
"""


@pytest.fixture
def suite(pytester):
    def run(source, *args, **counts):
        pytester.makepyfile(test_inner=HEAD + source)
        result = pytester.runpytest_subprocess(
            "--junitxml=out.xml", "-rs", "--strict-markers", *args, timeout=250
        )
        result.assert_outcomes(**counts)
        cases = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
        result.said = {c.get("name"): " ".join(f"{e.get('message')} {e.text}" for e in c) for c in cases}
        return result

    return run


def recorded(pytester, name):
    return [path.read_text() for path in sorted(pytester.path.glob(f"{name}.*"))]
