from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from hf_spawn._launcher.signals import Signal, Stage, State, next_state

ENDING = [SIGTERM, SIGINT, SIGHUP, SIGQUIT]


def after(*events):
    """The last state, and the action for each signal. A number is that signal to the launcher, at time 0."""
    state, actions = State(), []
    for each in events:
        event = Signal(each, 0.0, to_launcher=True) if isinstance(each, int) else each
        state, action = next_state(state, event)
        if isinstance(event, Signal):
            actions.append(action)
    return state, actions


@pytest.mark.parametrize("number", [*ENDING, SIGUSR2])
@pytest.mark.parametrize("before", [[], ["ranks started", "ranks failed", "next attempt"]])
def test_a_signal_before_the_ranks_start_ends_the_job(before, number):
    state, actions = after(*before, number)
    assert (state.stage, state.interrupt, actions) == (Stage.LEAVING, number, [None])


def test_another_signal_before_the_ranks_start_is_dropped():
    state, actions = after(SIGUSR1)
    assert (state.stage, state.interrupt, actions) == (Stage.STARTING, None, [None])


@pytest.mark.parametrize("number", [SIGUSR1, SIGUSR2])
def test_a_notice_to_running_ranks_starts_no_grace_period(number):
    state, actions = after("ranks started", number)
    assert (state.stage, state.interrupt, actions) == (Stage.RUNNING, None, ["pass on"])


@pytest.mark.parametrize("number", ENDING)
def test_an_ending_signal_stops_the_ranks_and_the_first_gives_the_status(number):
    state, actions = after("ranks started", number, SIGTERM, SIGUSR2)
    assert (state.stage, state.interrupt, actions) == (Stage.STOPPING, number, ["stop", "stop", "pass on"])


@pytest.mark.parametrize(("first", "ctrl_cs"), [(SIGINT, 2), (SIGTERM, 1)])
def test_ctrl_c_kills_ranks_that_are_stopping(first, ctrl_cs):
    state, actions = after("ranks started", first, SIGINT)
    assert (state.interrupt, state.ctrl_cs, actions) == (first, ctrl_cs, ["stop", "kill"])


@pytest.mark.parametrize("to_launcher", [True, False])
@pytest.mark.parametrize(("later_s", "action", "ctrl_cs"), [(0.9, None, 1), (1.0, "kill", 2)])
def test_a_signal_to_both_our_processes_within_a_second_counts_once(to_launcher, later_s, action, ctrl_cs):
    pair = Signal(SIGINT, 50.0, to_launcher), Signal(SIGINT, 50.0 + later_s, not to_launcher)
    state, actions = after("ranks started", *pair)
    assert (state.ctrl_cs, actions) == (ctrl_cs, ["stop", action])


def test_different_signals_to_our_two_processes_both_count():
    pair = Signal(SIGUSR2, 50.0, to_launcher=True), Signal(SIGTERM, 50.0, to_launcher=False)
    assert after("ranks started", *pair)[1] == ["pass on", "stop"]


@pytest.mark.parametrize(
    ("events", "stage"),
    [
        (["ranks done"], Stage.DECIDING),
        (["ranks failed"], Stage.DECIDING),
        (["ranks done", SIGUSR2], Stage.DECIDING),
        ([SIGTERM, "ranks done"], Stage.DECIDING),
        ([SIGTERM, "ranks failed"], Stage.LEAVING),
        ([SIGTERM, "ranks done", SIGTERM], Stage.LEAVING),
        (["ranks failed", SIGINT], Stage.LEAVING),
    ],
)
def test_a_node_waits_for_the_verdict_unless_a_signal_has_cut_it_short(events, stage):
    assert after("ranks started", *events)[0].stage is stage
