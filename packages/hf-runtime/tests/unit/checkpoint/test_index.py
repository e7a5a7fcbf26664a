"""The keeper's books, under ranks that take turns at random and may die at any call."""

import os
import random

import pytest

from hf_runtime._checkpoint.memory.protocol import (
    Action,
    Generation,
    Inventory,
    Sharing,
    SnapshotId,
)
from hf_runtime._checkpoint.memory.recovery import whole_ids
from hf_runtime._checkpoint.memory.server.index import SnapshotIndex
from hf_runtime._checkpoint.memory.server.session import Session
from hf_runtime._checkpoint.storage import open_storage
from hf_runtime._checkpoint.storage.retention import Retention

RANKS, CHUNKS, SIZE = 3, 4, 4096


def content(rank, step, number):
    """Odd chunks are the same on all ranks."""
    return step, number, None if number % 2 else rank


def snapshot(session, memory, rank, snapshot_id):
    """Yields wherever the rank may be killed."""
    session.begin((rank, snapshot_id), {SIZE})
    written = []
    for number in range(CHUNKS):
        yield
        wanted = [(number, value := content(rank, snapshot_id.step, number), SIZE)]
        ((action, offset),) = session.claim((rank, snapshot_id), written, wanted, Sharing.NOW_OR_NEVER)
        written = []
        if action is Action.WRITE:
            memory[offset] = "torn"
            yield
            memory[offset], written = value, [number]
    session.commit((rank, snapshot_id), written, RANKS, b"", [])


@pytest.mark.parametrize("seed", range(20))
def test_a_kill_at_any_moment_leaves_the_last_step_that_all_ranks_took(tmp_path, seed):
    dice, index, memory, base = random.Random(seed), SnapshotIndex(open_storage(tmp_path), "node"), {}, None
    for number in range(1, 9):
        sessions = [Session(index, lambda: True) for _ in range(RANKS)]
        for rank, session in enumerate(sessions):
            session.join(rank, Generation(number, RANKS, base), None)
        done, under_way = [base.step if base else 0] * RANKS, {}
        for _ in range(dice.randrange(120)):
            rank = dice.choice([rank for rank in range(RANKS) if done[rank] == min(done)])
            snapshot_id = SnapshotId(number, 0, done[rank] + 1)
            if next(under_way.setdefault(rank, snapshot(sessions[rank], memory, rank, snapshot_id)), "done"):
                done[rank] += 1
                del under_way[rank]
        for session in sessions:
            session.close()
        base = next((snapshot_id for snapshot_id, _ in whole_ids([index.inventory()])), None)
        assert (base.step if base else 0) == min(done)
        for rank in range(RANKS) if base else ():
            found = [memory[offset] for offset, _ in index.snapshots[rank, base].record((rank, base)).extents]
            assert found == [content(rank, base.step, chunk) for chunk in range(CHUNKS)]
        assert len(memory) <= 2 * RANKS * CHUNKS
    os.close(index.pool.descriptor)


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("seed", range(10))
def test_ranks_that_run_steps_apart_keep_the_last_step_that_all_took(tmp_path, seed, nodes):
    dice, indexes = (
        random.Random(seed),
        [SnapshotIndex(open_storage(tmp_path), str(node)) for node in range(nodes)],
    )
    sessions, done = [Session(indexes[rank % nodes], lambda: True) for rank in range(RANKS)], [0] * RANKS
    for rank, session in enumerate(sessions):
        session.join(rank, Generation(1, RANKS), None)
    for _ in range(200):
        rank = dice.choice([rank for rank in range(RANKS) if done[rank] < min(done) + 1 + seed % 5])
        done[rank] += 1
        for each, session in enumerate(sessions) if nodes > 1 else ():
            session.lags(each, SnapshotId(1, 0, min(done) - dice.randrange(1, 3)))  # the news is late
        list(snapshot(sessions[rank], {}, rank, SnapshotId(1, 0, done[rank])))
        whole = whole_ids([index.inventory() for index in indexes])
        assert (whole[0][0].step if whole else 0) == min(done)
        assert len(indexes[rank % nodes].ids_of(rank)) <= done[rank] - min(done) + 3
    for index in indexes:
        os.close(index.pool.descriptor)


def test_a_rank_far_ahead_holds_a_bounded_number_and_a_common_step_still_advances(tmp_path):
    index = SnapshotIndex(open_storage(tmp_path), "node")
    sessions = [Session(index, lambda: True) for _ in range(RANKS)]
    for rank, session in enumerate(sessions):
        session.join(rank, Generation(1, RANKS), None)
    for step in range(1, 200):
        for rank, session in enumerate(sessions):
            if (own := step - 30 * (rank > 0)) > 0:
                list(snapshot(session, {}, rank, SnapshotId(1, 0, own)))
        assert len(index.ids_of(0)) <= 11
    assert whole_ids([index.inventory()])[0][0].step > 169 - 30
    os.close(index.pool.descriptor)


def test_a_lone_process_cannot_take_over_from_a_writer_until_that_has_gone(tmp_path):
    index, is_running = SnapshotIndex(open_storage(tmp_path), "node"), True
    first, second = Session(index, lambda: is_running), Session(index, lambda: True)
    assert first.join(0, Generation(1, 1), Retention())
    assert not second.join(0, Generation(2, 1), Retention())
    assert index.generation == Generation(1, 1)
    is_running = False
    assert second.join(0, Generation(2, 1), Retention())
    os.close(index.pool.descriptor)


def test_a_node_that_missed_a_rollback_cannot_bring_its_snapshots_back():
    stale = Inventory("away", Generation(1, 2), {SnapshotId(1, 0, 9): {0: 2, 1: 2}}, set())
    assert whole_ids([stale]) == [(SnapshotId(1, 0, 9), 2)]
    assert whole_ids([stale, Inventory("here", Generation(2, 2), {}, set())]) == []


def test_once_the_steps_have_gone_back_the_higher_ones_are_not_offered():
    ids = [SnapshotId(1, 1, 4), SnapshotId(1, 0, 9), SnapshotId(1, 0, 3)]
    found = whole_ids(
        [Inventory("here", Generation(1, 1), {snapshot_id: {0: 1} for snapshot_id in ids}, set())]
    )
    assert [snapshot_id.step for snapshot_id, _ in found] == [4, 3]
