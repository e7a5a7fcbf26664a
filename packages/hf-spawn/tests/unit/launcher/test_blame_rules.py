"""Which nodes are taken for bad. Launcher NAME runs on host NAME, and the first of those named has rank 0."""

import pytest

from hf_spawn._launcher import blame
from hf_spawn._launcher.policy import backoff_s
from hf_spawn._protocol.results import DeviceHealth, Identity, NodeResult, RankExit
from hf_spawn._rendezvous.spares import Candidate, choose


def rule(*failures, faults=()):
    """Each failure is (the nodes, the rank that is blamed, its error or the step at which it diverged)."""
    ruling = blame.Ruling(blame.Blame())
    for nodes, rank, what in failures:
        who = None if rank is None else Identity(rank, 0, nodes[rank], "cpu", 1)
        cause = RankExit("exception", who, str(what), 0.0)
        if isinstance(what, int):
            cause = RankExit("divergence", who, "", 0.0, step=what)
        devices = {"a": [DeviceHealth("a", "gpu", "GPU 0", list(faults))]}
        results = [
            NodeResult([], devices=devices.get(name, []), launcher=name, host=name, first_rank=place, ranks=1)
            for place, name in enumerate(nodes)
        ]
        ruling = blame.rule(ruling.blame, cause, results, is_alone=False)
    return ruling


def bad(ruling):
    return "".join(each.host for each in ruling.blame.bad)


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([("ab", 1, "ECC")], ""),
        ([("ab", 1, "ECC"), ("ab", 1, "Xid")], "b"),
        ([("ab", 1, "ECC"), ("ab", 0, "ECC"), ("ab", 1, "ECC")], ""),
        ([("ab", 1, "ECC"), ("ab", None, "lost contact"), ("ab", 1, "ECC")], ""),
        ([("ab", 1, "ECC")] * 2 + [("ac", 1, "Stale file handle")], "b"),
        ([("ab", 1, "index 7")] * 2 + [("ac", 1, "index 8")] * 5, ""),
        ([("ab", 1, "no /tmp/xq: 'a'")] * 2 + [("ac", 1, "no /tmp/k_z: 'b c'")] * 5, ""),
        ([("ab", 1, "bug")] * 2 + [("ac", 0, "bug")] * 5, ""),
        ([("ab", 1, "bug")] * 2 + [("ac", 1, "bug")] + [("ac", 0, "ECC")] * 2, "a"),
    ],
)
def test_a_node_is_bad_if_it_fails_twice_running_and_the_fault_stays_with_it(failures, expected):
    assert bad(rule(*failures)) == expected


@pytest.mark.parametrize(("fault", "expected"), [("Xid 79", "a"), ("Xid 31", "")])
def test_a_fault_of_a_device_counts_at_once_unless_a_script_can_cause_it(fault, expected):
    assert bad(rule(("ab", 1, "timeout"), faults=[fault])) == expected


def test_a_step_that_diverges_is_tried_again_and_then_on_a_spare_before_the_data_is_blamed():
    failures = [("ab", 1, 7), ("ab", 1, 7), ("ac", 1, 7)]
    first, second, third = (rule(*failures[:count]) for count in (1, 2, 3))
    assert (bad(first), first.objection, blame.on_passing(first.blame.retry).host) == ("", "", "b")
    assert (bad(second), second.objection, second.blame.retry.needs_spare) == ("b", "", True)
    assert (bad(third), third.verdicts[0].state) == ("", "cleared")
    assert "step 7 on host b and then on host c, so the cause is the data or the model" in third.objection


def test_a_step_that_diverges_twice_on_all_ranks_ends_the_job():
    assert "either the hardware of a host, or the data" in rule(("ab", None, 7), ("ab", None, 7)).objection


def test_a_step_is_no_longer_held_back_once_the_job_has_passed_it():
    state = rule(("ab", 1, 7)).blame
    assert [bool(blame.having_reached(state, step).retry) for step in (None, 6, 8)] == [True, True, False]


@pytest.mark.parametrize("fixed", [None, 1])
def test_a_shunned_node_runs_only_if_there_is_no_spare(fixed):
    ran = [
        Candidate(place, name, 1, 2, False, fixed and place, place, name, ["b"])
        for place, name in enumerate("ab")
    ]
    spare = Candidate(2, "c", 1, 0, node_rank=fixed, name="c")
    assert [each.name for each in choose([spare, *ran], (), 2, 2)] == ["a", "c"]
    assert [each.name for each in choose(ran, (), 2, 2)] == ["a", "b"]


def test_only_quick_attempts_without_progress_are_spaced_out():
    assert [backoff_s(idle, 0.0) for idle in (None, 0, 1, 2, 3, 5000)] == [0, 0, 1, 2, 4, 60]
    assert [backoff_s(3, ran_s) for ran_s in (1.0, 3600.0)] == [3, 0]
