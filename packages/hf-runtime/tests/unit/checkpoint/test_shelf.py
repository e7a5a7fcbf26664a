"""The keeper's books, under ranks that take turns at random and may die at any call."""

import os
import random

import pytest

from hf_runtime._checkpoint.memory.records import Action, Inventory, Mark, Run, Sharing, whole_marks
from hf_runtime._checkpoint.memory.shelf import Session, Shelf

RANKS, CHUNKS, SIZE = 3, 4, 4096


def content(rank, step, number):
    """Odd chunks are the same on all ranks."""
    return step, number, None if number % 2 else rank


def snapshot(session, memory, rank, mark):
    """Yields wherever the rank may be killed."""
    session.begin(rank, mark, {SIZE})
    written = []
    for number in range(CHUNKS):
        yield
        wanted = [(number, value := content(rank, mark.step, number), SIZE)]
        ((action, offset),) = session.claim(rank, mark, written, wanted, Sharing.NOW_OR_NEVER)
        written = []
        if action is Action.WRITE:
            memory[offset] = "torn"
            yield
            memory[offset], written = value, [number]
    session.commit(rank, mark, written, RANKS, b"")


@pytest.mark.parametrize("seed", range(20))
def test_a_kill_at_any_moment_leaves_the_last_step_that_all_ranks_took(tmp_path, seed):
    dice, shelf, memory, base = random.Random(seed), Shelf(tmp_path, "node"), {}, None
    for number in range(1, 9):
        sessions = [Session(shelf) for _ in range(RANKS)]
        for rank, session in enumerate(sessions):
            session.join(rank, Run(number, RANKS, base), False, (None, None))
        done, under_way = [base.step if base else 0] * RANKS, {}
        for _ in range(dice.randrange(120)):
            rank = dice.choice([rank for rank in range(RANKS) if done[rank] == min(done)])
            mark = Mark(number, 0, done[rank] + 1)
            if next(under_way.setdefault(rank, snapshot(sessions[rank], memory, rank, mark)), "done"):
                done[rank] += 1
                del under_way[rank]
        for session in sessions:
            session.close()
        base = next((mark for mark, _ in whole_marks([shelf.inventory()])), None)
        assert (base.step if base else 0) == min(done)
        for rank in range(RANKS) if base else ():
            found = [memory[offset] for offset, _ in shelf.record(rank, base).extents]
            assert found == [content(rank, base.step, chunk) for chunk in range(CHUNKS)]
        assert len(memory) <= 2 * RANKS * CHUNKS
    os.close(shelf.pool.descriptor)


def test_a_lone_process_cannot_take_over_from_a_writer_until_that_has_gone(tmp_path):
    shelf, is_running = Shelf(tmp_path, "node"), True
    first, second = Session(shelf, lambda: is_running), Session(shelf)
    assert first.join(0, Run(1, 1), False, (None, None), True)
    assert not second.join(0, Run(2, 1), False, (None, None), True)
    assert shelf.run == Run(1, 1)
    is_running = False
    assert second.join(0, Run(2, 1), False, (None, None), True)
    os.close(shelf.pool.descriptor)


def test_a_node_that_missed_a_rollback_cannot_bring_its_snapshots_back():
    stale = Inventory("away", Run(1, 2), {Mark(1, 0, 9): {0: 2, 1: 2}}, set())
    assert whole_marks([stale]) == [(Mark(1, 0, 9), 2)]
    assert whole_marks([stale, Inventory("here", Run(2, 2), {}, set())]) == []


def test_once_the_steps_have_gone_back_the_higher_ones_are_not_offered():
    marks = [Mark(1, 1, 4), Mark(1, 0, 9), Mark(1, 0, 3)]
    found = whole_marks([Inventory("here", Run(1, 1), {mark: {0: 1} for mark in marks}, set())])
    assert [mark.step for mark, _ in found] == [4, 3]
