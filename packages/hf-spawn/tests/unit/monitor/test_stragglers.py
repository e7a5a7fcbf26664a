import random

import pytest

from hf_spawn._monitor.stragglers import Stragglers
from hf_spawn._protocol.status import RankStatus


def run(seed, ranks, noise, steps, factor):
    """Steps differ for all ranks together, each rank has noise, and rank 0 now and then logs or saves."""
    rng, detector, named = random.Random(seed), Stragglers(), []
    for step in range(1, steps + 1):
        shared_s = rng.uniform(0.5, 2.0)
        own_s = [shared_s * rng.lognormvariate(0, noise) * factor(rank, step) for rank in range(ranks)]
        own_s[0] += 5.0 * (step % 20 == 0)
        statuses = [RankStatus(rank, "n0", 1, step, step, [each_s]) for rank, each_s in enumerate(own_s)]
        named += detector.observe(statuses, 1.5)
    return named, detector


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize("onset", [0, 200])
def test_a_slow_rank_is_named_within_thirty_steps_with_its_cost(ranks, onset):
    for seed in range(5):
        named, detector = run(
            seed, ranks, 0.05, onset + 60, lambda r, step: 1.3 if r == 1 and step > onset else 1
        )
        assert [each.rank for each in named] == [1]
        assert onset < named[0].step <= onset + 30
        assert detector.named[1].slowdown == pytest.approx(1.3, abs=0.08)
        assert detector.named[1].lost_share == pytest.approx(0.3 / 1.3, abs=0.08)


@pytest.mark.parametrize("noise", [0.0, 0.05, 0.2, 0.6])
@pytest.mark.parametrize("ranks", [2, 4, 32])
def test_noise_alone_names_nobody(ranks, noise):
    assert run(1, ranks, noise, 600, lambda rank, step: 1)[0] == []


def test_a_whole_slow_node_of_two_is_named():
    named, _ = run(0, 8, 0.02, 40, lambda rank, step: 1.5 if rank >= 4 else 1)
    assert sorted(each.rank for each in named) == [4, 5, 6, 7]


def test_a_rank_that_recovers_is_no_longer_current():
    _, detector = run(0, 4, 0.02, 100, lambda rank, step: 2 if rank == 3 and step < 50 else 1)
    assert [(each.rank, each.is_current, round(each.slowdown)) for each in detector.named.values()] == [
        (3, False, 2)
    ]


def test_a_straggler_has_its_steps_and_their_cost():
    detector = Stragglers()
    for step in range(1, 200):
        own_s = [1.0, 1.0, 1.5 if 40 <= step <= 89 else 1.0]
        detector.observe([RankStatus(r, "n0", 1, step, 1000 + step, [s]) for r, s in enumerate(own_s)], 1.5)
    found = detector.named[2]
    assert (found.first_step, found.last_step, found.lost_s) == (1040, 1089, 25.0)
