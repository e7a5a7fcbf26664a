import os

import pytest

from hf_numa._warn import warn_once
from numa_roots import DEVICE_VARIABLES


@pytest.fixture(autouse=True)
def _no_inherited_device_choice(monkeypatch):
    for name in [name for name in os.environ if name.startswith(DEVICE_VARIABLES)]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def _no_remembered_warning():
    warn_once.cache_clear()
