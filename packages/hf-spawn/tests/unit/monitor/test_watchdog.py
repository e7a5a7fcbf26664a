import pytest

from hf_spawn._monitor.watchdog import Limits, Pace, Watchdog
from hf_spawn._protocol.status import RankStatus


def first(watchdog, ranks, pace, is_hang=True):
    """After how many seconds of this state the watchdog speaks, if within two hours."""
    for second in range(7200):
        statuses = [RankStatus(rank, "n0", 1, calls=9, **each) for rank, each in enumerate(ranks(second))]
        finding = watchdog.observe(statuses, 1.0, True, pace)
        if finding and finding.is_hang == is_hang:
            return second
    return None


WAITING = {"is_waiting": True, "waits": 5}


@pytest.mark.parametrize(
    ("ranks", "after_s"),
    [
        ([{}, WAITING], 11),
        ([{"activity": "stopped"}, WAITING], 11),
        ([{"activity": "evaluating"}, WAITING], 11),
        ([{"phase": "saving", **WAITING}, {}], 11),
        ([{"phase": "saving", **WAITING}, {"phase": "saving", "activity": "stopped"}], 11),
        ([{"phase": "saving"}, WAITING], 31),
        ([{"phase": "snapshotting"}] * 2, 31),
        ([{"activity": "saving"}, WAITING], 12),
        ([{"activity": "restoring"}] * 2, 12),
        ([{"phase": "snapshotting", "phase_limit": ("snapshotting", 0.0, 900.0)}] * 2, 901),
        ([{"activity": "compiling"}, WAITING], 31),
        ([{"phase": "eval", "phase_limit": ("eval", 0.0, 50.0)}, WAITING], 51),
        ([{"phase": "eval"}, WAITING], 31),
        ([{"activity": "debugging", "phase_limit": ("eval", 0.0, 50.0)}, WAITING], None),
        ([{"activity": "stopped"}] * 2, None),
    ],
)
def test_what_a_limit_of_ten_seconds_ends_and_when(ranks, after_s):
    assert first(Watchdog(Limits(step_s=10)), lambda _: ranks, Pace(1.0)) == after_s


@pytest.mark.parametrize(
    ("doing", "evidence", "after_s"),
    [
        ({"phase": "saving"}, "advances", None),
        ({"activity": "saving"}, "advances", None),
        ({"phase": "eval"}, "advances", None),
        ({"phase": "eval"}, "efforts", 3631),
        ({"activity": "compiling"}, "efforts", 3631),
        ({}, "advances", 11),
    ],
)
def test_what_advances_has_no_limit_and_what_only_works_has_an_hour(doing, evidence, after_s):
    ranks = lambda second: [{**doing, evidence: second}, {**doing, **WAITING}]  # noqa: E731
    assert first(Watchdog(Limits(step_s=10)), ranks, Pace(1.0)) == after_s


@pytest.mark.parametrize(("limit_s", "after_s"), [(2, 518), (100, 801), (1000, 1801)])
def test_a_phase_may_rest_for_twice_the_limit_within_bounds(limit_s, after_s):
    ranks = lambda second: [{"phase": "saving", "advances": min(second, 500)}, WAITING]  # noqa: E731
    assert first(Watchdog(Limits(step_s=limit_s)), ranks, Pace(1.0)) == after_s


def test_without_a_limit_a_phase_that_is_stuck_is_reported():
    assert first(Watchdog(Limits()), lambda _: [{"phase": "eval"}, WAITING], Pace(1.0), is_hang=False) == 76


@pytest.mark.parametrize(("pace", "after_s"), [(Pace(0.1), 31), (Pace(20.0), 201), (Pace(1.0, 100.0), 301)])
def test_auto_learns_from_the_usual_and_the_longest_step(pace, after_s):
    assert first(Watchdog(Limits(step_s="auto")), lambda _: [{}, WAITING], pace) == after_s


def test_auto_spares_an_unannounced_evaluation_whose_collectives_finish():
    ranks = lambda second: [{"is_waiting": True, "waits": 1 + min(second, 600)}] * 2  # noqa: E731
    assert first(Watchdog(Limits(step_s="auto")), ranks, Pace(1.0)) == 631


def test_without_a_limit_a_stall_is_reported_once_and_nothing_is_ended():
    watchdog = Watchdog(Limits())
    assert first(watchdog, lambda _: [{}, WAITING], Pace(1.0), is_hang=False) == 16
    assert first(watchdog, lambda _: [{}, WAITING], Pace(1.0), is_hang=False) is None
    assert first(watchdog, lambda _: [{}, WAITING], Pace(1.0)) is None
