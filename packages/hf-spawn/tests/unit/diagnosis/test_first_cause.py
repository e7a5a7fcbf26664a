import random

from hf_spawn._diagnosis.first_cause import judge
from hf_spawn._diagnosis.hang import odd_rank
from hf_spawn._protocol.results import Identity, NodeResult, RankExit, Snapshot, Stack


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
    assert odd_rank([Snapshot(who(rank), Stack(("same",))) for rank in range(3)])[0] is None
