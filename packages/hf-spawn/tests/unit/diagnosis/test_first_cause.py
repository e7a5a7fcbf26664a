import random

from hf_spawn._diagnosis.first_cause import LOST_CONTACT, TIMED_OUT, judge
from hf_spawn._diagnosis.hang import odd_rank
from hf_spawn._protocol.results import Activity, Identity, NodeResult, RankExit, Stack, StackSample


def who(rank):
    return Identity(rank, rank, "host", "cpu", 100 + rank)


def test_the_verdict_survives_json_and_ignores_order_and_clock_skew():
    seeded = random.Random(0)
    for _ in range(300):
        culprit = seeded.randrange(8)
        endings = [
            RankExit(
                "exception", who(r), "", seeded.random(), 1, **{seeded.choice(["echo", "after_stop"]): True}
            )
            for r in range(8)
        ]
        endings[culprit] = RankExit("exit", who(culprit), "", seeded.random(), 3)
        seeded.shuffle(endings)
        results = [NodeResult.from_json(NodeResult(part).to_json()) for part in (endings[:3], endings[3:])]
        assert judge(results).first_cause.who == who(culprit)


def test_no_rank_is_blamed_when_all_hang_alike():
    assert odd_rank([StackSample(who(rank), Stack(("same",))) for rank in range(3)])[0] is None


def test_a_node_that_loses_its_peers_is_named_unless_we_had_stopped_them_for_a_hang():
    echo = RankExit("exception", who(0), "RuntimeError: Connection closed by peer", 5.0, 1, echo=True)
    cut_off = NodeResult([echo], [StackSample(who(0), Stack(), Activity(victim="gone"))], LOST_CONTACT)

    def other_node(reason):
        stopped = RankExit("signal", who(1), "", 5.0, -15, after_stop=True)
        return NodeResult([stopped], [StackSample(who(1), Stack(("train.py",)))], reason)

    assert judge([cut_off, other_node(TIMED_OUT)]).first_cause.who == who(0)
    assert judge([cut_off, other_node("no output for 9 s")]).first_cause.who == who(1)
