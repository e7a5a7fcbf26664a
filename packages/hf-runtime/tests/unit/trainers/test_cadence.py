import random

import pytest

from hf_runtime._trainers.cadence import Cadence


def snapshots(step_s, cost_s, steps):
    """The steps that get one, and the share of the time that those take."""
    now, taken, spent_s = [100.0], [], 0.0
    cadence = Cadence(None, lambda: now[0])
    for step in range(1, steps + 1):
        now[0] += step_s()
        if cadence.is_due(step, cadence.outcome()):
            cadence.taken(step)
            cadence.charge(cost := cost_s(len(taken)))
            now[0], spent_s = now[0] + cost, spent_s + cost
            taken.append(step)
        cadence.vote(gives_up=False)
    return taken, spent_s / (now[0] - 100)


@pytest.mark.parametrize("seed", range(20))
def test_snapshots_take_most_of_one_percent_and_no_more(seed):
    draw = random.Random(seed)
    step_s = 10 ** draw.uniform(-2, 2)
    cost_s = step_s * 10 ** draw.uniform(-1.9, 0)
    _, share = snapshots(lambda: step_s * draw.uniform(0.99, 1.01), lambda _: cost_s, 20_000)
    assert 0.005 <= share <= 0.0102  # with the two that allocate


def test_a_cheap_snapshot_is_taken_at_every_step_once_its_cost_is_known():
    assert snapshots(lambda: 65, lambda _: 0.5, 11)[0] == [1, 3, 5, 7, 9, 10, 11]


@pytest.mark.parametrize("slow", [{0, 1}, {6}])
def test_neither_the_first_allocations_nor_one_stall_leave_the_job_without_snapshots_for_long(slow):
    taken, _ = snapshots(lambda: 1, lambda number: 60 if number in slow else 0.05, 100)
    assert len(taken) > 17
