import math

from hf_spawn._monitor.divergence import Divergence
from hf_spawn._protocol.status import RankStatus


def ranks(*pairs):
    """Each rank's last step with a loss, and the step from which that has not been finite."""
    return [
        RankStatus(rank, "h", 1, 9, loss=1.0 if since < 0 else math.nan, loss_step=step, diverged_step=since)
        for rank, (step, since) in enumerate(pairs)
    ]


def test_the_rank_that_had_it_first_is_named_once_although_its_word_comes_last():
    watch = Divergence()
    assert watch.observe(ranks((8, 8), (6, -1), (7, -1)), 0.2) is None
    step, first = watch.observe(ranks((8, 8), (8, 7), (7, -1)), 0.2)
    assert (step, [each.rank for each in first]) == (7, [1])
    assert watch.observe(ranks((9, 8), (9, 7), (9, 9)), 0.2) is None
    assert watch.observe(ranks((50, 50), (50, 50), (50, 50)), 0.2)[0] == 50
