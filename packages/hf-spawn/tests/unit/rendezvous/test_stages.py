from functools import reduce

import pytest

from hf_spawn._rendezvous.stages import Stage, next_state


def after(messages):
    return reduce(next_state, messages.split(), Stage.JOINING)


@pytest.mark.parametrize(
    ("messages", "stage"),
    [
        ("join", Stage.JOINING),
        ("join check", Stage.CHECKING),
        ("join check healthy", Stage.JOINING),
        ("join check healthy joined", Stage.RUNNING),
        ("join check unhealthy stays", Stage.HOSTING),
        ("join joined result", Stage.DECIDING),
        ("join joined result verdict", Stage.DECIDED),
        ("join joined result results judged", Stage.JUDGING),
        ("join joined result results judged verdict", Stage.DECIDED),
        ("join joined result verdict join", Stage.JOINING),
        ("join joined result verdict unhealthy stays", Stage.HOSTING),
    ],
)
def test_the_messages_lead_a_node_through_a_round(messages, stage):
    assert after(messages) is stage


def test_a_judge_takes_the_verdict_of_another_that_came_first():
    assert after("join joined result results verdict judged") is Stage.DECIDED


def test_a_check_that_ends_after_the_node_has_its_place_changes_nothing():
    assert after("join check joined healthy") is Stage.RUNNING


@pytest.mark.parametrize("stage", Stage)
def test_reports_change_no_stage(stage):
    reports = ("announce", "share", "publish", "say", "event", "summaries", "view")
    assert {next_state(stage, message) for message in reports} == {stage}
