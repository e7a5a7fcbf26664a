import random

import pytest

from hf_spawn._history.ledger import Ledger, StepTime, merged


def play(seed, steps):
    """A random job, and the seconds that it really spent on each cause."""
    rng = random.Random(seed)
    ledger, at, phases_s = Ledger(0.0), 7.0, [0.0] * 4
    step_s = rng.choice([0.01, 0.5, 5.0])
    truth = {"starting": at, "training": 0.0, "saving": 0.0, "stalled": 0.0, "waiting": 0.0}
    for step in range(1, steps + 1):
        luck, long_s = rng.random(), 5 + 5 * step_s
        if luck < 0.05:
            phases_s[0] += long_s
        elif luck < 0.07:
            phases_s[3] += long_s
        elif luck < 0.09 and step > 1:
            ledger.saw("paused", at + 0.2, at + long_s)
        cause = next(
            (
                c
                for most, c in ((0.05, "saving"), (0.07, "training"), (0.09, "waiting"), (0.1, "stalled"))
                if luck < most
            ),
            None,
        )
        if cause and (step > 1 or luck < 0.07):
            truth[cause] += long_s
            at += long_s
        took_s = step_s * rng.uniform(0.9, 1.1)
        truth["training"] += took_s
        at += took_s
        ledger.stepped([StepTime(at, step, tuple(phases_s))])
    return ledger.slices(StepTime(at, steps, phases_s), "succeeded"), truth


@pytest.mark.parametrize("seed", range(30))
def test_time_by_cause_is_what_was_injected(seed):
    slices, truth = play(seed, 300)
    total, wall_s = merged(slices), sum(truth.values())
    assert total.steps == 300
    assert sum(total.time_s.values()) == pytest.approx(wall_s, abs=0.05)
    assert {cause: total.time_s.get(cause, 0) for cause in truth} == pytest.approx(truth, abs=0.01 * wall_s)


def test_the_size_does_not_grow_with_the_steps():
    assert len(play(0, 20_000)[0]) <= 101


@pytest.mark.parametrize(("outcome", "cause"), [("failed", "stalled"), ("suspended", "waiting")])
def test_the_time_after_the_last_step_depends_on_the_end(outcome, cause):
    ledger = Ledger(0.0)
    ledger.stepped([StepTime(10.0, 1), StepTime(11.0, 2), StepTime(12.0, 3)])
    total = merged(ledger.slices(StepTime(20.0, 3, (3.0, 0, 0, 0)), outcome))
    assert total.time_s == {"starting": 9.0, "training": 3.0, "saving": 3.0, cause: 5.0}


def test_a_hang_still_counts_if_stopping_the_ranks_lets_one_more_step_end():
    ledger = Ledger(0.0)
    ledger.stepped([StepTime(float(step), step) for step in range(1, 11)])
    ledger.stepped([StepTime(21.0, 11), StepTime(22.0, 12)], ending_at=20.0)
    assert ledger.late_s == 10.0
