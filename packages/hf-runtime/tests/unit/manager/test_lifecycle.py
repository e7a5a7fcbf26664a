import functools
import random
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR2

import pytest

from hf_runtime._manager.lifecycle import Event, Policy, Stage, State, next_state

TICK, WRITING = Event.TICK, Event.TICK_WHILE_WRITING


def after(*timed_events, **policy):
    start = State(Policy(300, **policy))
    return functools.reduce(lambda state, each: next_state(state, each[1], each[0]), timed_events, start)


@pytest.mark.parametrize(
    ("events", "policy", "stage"),
    [
        ([(9e9, TICK)], {}, Stage.RUNNING),
        ([(0, "asked"), (9e9, TICK)], {}, Stage.SUSPENDING),
        ([(0, SIGUSR2), (9e9, TICK)], {}, Stage.SUSPENDING),
        ([(0, SIGUSR2)], {"is_under_slurm": True}, Stage.STOPPING),
        ([(10, SIGTERM), (309, TICK)], {}, Stage.STOPPING),
        ([(10, SIGTERM), (200, SIGTERM), (310, TICK)], {}, Stage.KILLING),
        ([(0, SIGTERM), (3899, WRITING)], {}, Stage.STOPPING),
        ([(0, SIGTERM), (3900, WRITING)], {}, Stage.KILLING),
        ([(0, SIGTERM), (300, WRITING)], {"waits_for_saves": False}, Stage.KILLING),
        ([(0, SIGTERM), (9e9, TICK)], {"is_killed_by_scheduler": True}, Stage.STOPPING),
        ([(0, SIGHUP), (300, TICK)], {"is_killed_by_scheduler": True}, Stage.KILLING),
        ([(0, Event.NOTICED), (1000, Event.SAVED), (1299, TICK)], {}, Stage.SUSPENDING),
        ([(0, Event.NOTICED), (1000, Event.SAVED), (1300, TICK)], {}, Stage.KILLING),
        ([(0, SIGTERM), (1, SIGINT)], {}, Stage.STOPPING),
        ([(0, SIGINT), (1, SIGINT)], {}, Stage.KILLING),
    ],
)
def test_an_attempt_is_killed_only_once_its_time_is_spent(events, policy, stage):
    assert after(*events, **policy).stage is stage


def test_slurms_time_limit_stops_the_job_unless_a_signal_has():
    assert after((0, Event.TIME_IS_UP), is_under_slurm=True)[1:4] == (
        Stage.STOPPING,
        "Slurm's time limit",
        SIGUSR2,
    )
    assert after((0, SIGTERM), (1, Event.TIME_IS_UP), is_under_slurm=True)[2:4] == ("SIGTERM", SIGTERM)


@pytest.mark.parametrize("seed", range(20))
def test_no_event_takes_back_a_stop_or_gives_more_time(seed):
    dice = random.Random(seed)
    state = State(Policy(300, *(dice.random() < 0.5 for _ in range(3))))
    for now in range(0, 3000, 100):
        before, state = (
            state,
            next_state(state, dice.choice([*Event, "asked", SIGINT, SIGTERM, SIGUSR2]), now),
        )
        assert state.stage >= before.stage and state.kill_at <= before.kill_at
        assert state.stop_signal or not before.stop_signal
