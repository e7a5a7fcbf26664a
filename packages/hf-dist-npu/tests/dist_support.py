"""What the tests of hf-dist-npu share."""

import os
import subprocess
import sys
from pathlib import Path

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
