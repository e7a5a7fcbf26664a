"""A rank's mappings of the keeper's file."""

import os
from pathlib import Path

import pytest

from hf_runtime._checkpoint.memory.server.pool import WINDOW_BYTES, Pool

pytest.importorskip("torch")


def test_shapes_that_keep_changing_leave_no_mappings_behind():
    from hf_runtime._checkpoint.memory.arena import Arena

    pool = Pool()
    arena, inode = Arena(pool.descriptor), os.fstat(pool.descriptor).st_ino
    released = pool.released[arena] = []
    lasting, _ = pool.take(4096, 0)
    arena.view(lasting, 4)[:] = b"kept"
    for step in range(20):
        offset, _ = pool.take(size := WINDOW_BYTES // 3 + 4096 * step, 0)
        arena.view(offset, 4)[:] = b"gone"
        pool.give_back(offset, size, 0)
        pool.trim(0, set())
        arena.forget([released.pop()])
    assert offset > 8 * WINDOW_BYTES
    assert Path("/proc/self/maps").read_text().count(f"/dev/shm/#{inode} ") == 1
    assert arena.view(lasting, 4) == b"kept"
    os.close(pool.descriptor)
