"""What this machine lets the tests do."""

import os
from pathlib import Path

import pytest

import hf_numa
from hf_numa import _core

(HOME,) = hf_numa.place(1)


def _policies_work():
    try:
        _core.get_policy()
    except OSError:
        return False
    return Path("/proc/self/numa_maps").exists()


needs_policies = pytest.mark.skipif(not _policies_work(), reason="this kernel refuses memory policies")
needs_two_cpus = pytest.mark.skipif(len(HOME.cpus) < 2, reason="needs two CPUs on one node")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as another user")
