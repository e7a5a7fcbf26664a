import random

from hf_spawn._rendezvous.spares import Candidate, choose, shortfall


def candidate(ticket, **facts):
    return Candidate(ticket, f"host{ticket}", 1, 0, **facts)


def test_nodes_that_ran_keep_their_places_and_spares_fill_the_holes():
    seeded = random.Random(1)
    for _ in range(300):
        most = seeded.randint(1, 8)
        least = seeded.randint(1, most)
        last = seeded.sample(range(most), seeded.randint(0, most)) + [None] * seeded.randint(0, 4)
        seeded.shuffle(last)
        waiting = [candidate(ticket, last_node_rank=node) for ticket, node in enumerate(last)]
        chosen = choose(waiting, (), least, most)
        assert len(set(chosen)) == len(chosen) == (min(len(waiting), most) if len(waiting) >= least else 0)
        for each in waiting:
            if chosen and each.last_node_rank is not None:
                assert each in chosen
                assert each.last_node_rank >= len(chosen) or chosen[each.last_node_rank] is each


def test_of_two_launchers_with_one_node_rank_the_one_that_answers_runs():
    waiting = [candidate(1, node_rank=1), candidate(2, node_rank=0), candidate(3, node_rank=1)]
    assert [each.ticket for each in choose(waiting, {2, 3}, 2, 2)] == [2, 3]
    assert [each.ticket for each in choose(waiting, {1, 2, 3}, 2, 2)] == [2, 1]
    assert choose(waiting, {1, 2, 3}, 3, 3) == []
    assert shortfall(waiting, 4) == "no launcher came with --node-rank 2, 3"
