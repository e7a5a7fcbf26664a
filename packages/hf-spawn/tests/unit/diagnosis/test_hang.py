"""A model of ranks that run a program of collectives until they block, with one of them at fault."""

import json
import random

from hf_spawn._diagnosis.flight_recorder import pack_ranks, unpack_ranks
from hf_spawn._diagnosis.hang import examine
from hf_spawn._protocol.results import Activity, Identity, Stack, StackSample, Transfer


def sample(rank, calls=(), **activity):
    """Like NCCL's ranks, all have the same stack, in their own code."""
    who = Identity(rank, rank, "host", "cpu", 100 + rank)
    made = StackSample(who, Stack(("train.py",)), Activity(list(calls), **activity))
    return StackSample.from_json(json.loads(json.dumps(made.to_json())))


def call(members, number, finished=False, name="all_reduce"):
    group = {"group": "split", "backend": "gloo", "members": pack_ranks(members), "elements": 1}
    return {**group, "number": number, "name": name, "inputs": "[Float] [[1]]", "finished": finished}


def run_until_blocked(world, program, culprit, moment, fault):
    calls, blocked = {rank: [] for rank in range(world)}, set()
    for position, members in enumerate(program):
        number = program[: position + 1].count(members)
        at_fault = position == moment
        if at_fault and fault == "hang":
            blocked.add(culprit)
        finished = not at_fault and not blocked & set(members)
        for rank in set(members) - blocked:
            name = "barrier" if at_fault and rank == culprit else "all_reduce"
            calls[rank].append(call(members, number, finished, name))
        if not finished:
            blocked.update(members)
    return [sample(rank, calls[rank]) for rank in range(world)]


def test_the_fault_is_traced_through_any_groups_and_no_other_rank_is_named():
    seeded = random.Random(0)
    for _ in range(300):
        world = seeded.randrange(3, 12)
        groups = [sorted(seeded.sample(range(world), seeded.randrange(2, world + 1))) for _ in range(4)]
        program = [*seeded.choices(groups, k=12), list(range(world))]
        moment, fault = seeded.randrange(12), seeded.choice(["hang", "mismatch"])
        culprit = seeded.choice(program[moment])
        finding = examine(run_until_blocked(world, program, culprit, moment, fault))
        if finding.culprit:
            assert finding.culprit.who.rank == culprit
        else:
            assert fault == "mismatch"
            assert culprit in [suspect.who.rank for suspect in finding.suspects]
            assert len(finding.suspects) == 2  # one against one


def test_two_absent_ranks_are_only_suspects():
    finding = examine([sample(0, [call([0, 1, 2], 1)]), sample(1), sample(2)])
    assert (finding.culprit, [s.who.rank for s in finding.suspects]) == (None, [1, 2])


def test_a_host_that_has_only_run_less_far_ahead_of_its_device_is_not_named():
    everyone, ahead = call([0, 1, 2], 1), {**call([0, 1, 2], 1), "group": "later"}
    assert examine([sample(0, [everyone]), *(sample(r, [everyone, ahead]) for r in (1, 2))]).culprit is None


def test_a_rank_alone_in_another_group_is_named():
    others = [sample(rank, [call([0, 1, 2, 3], 1)]) for rank in (0, 1, 3)]
    assert examine([*others, sample(2, [call([0, 1, 2], 1)])]).culprit.who.rank == 2


def test_a_send_to_the_wrong_peer_is_told_from_a_wrong_receive_only_by_habit():
    def ranks(step):
        habit = 0 if step else 2
        return [
            sample(0, transfers=(Transfer("send", 2, 2),), posted={"send 1": step, "send 2": 1}),
            sample(1, transfers=(Transfer("recv", 0, habit),), posted={"recv 0": step + 1, "send 2": step}),
            sample(2, transfers=(Transfer("recv", 1, habit),), posted={"recv 1": step + 1}),
        ]

    assert examine(ranks(step=5)).culprit.who.rank == 0
    assert [s.who.rank for s in examine(ranks(step=0)).suspects] == [0, 2]


def test_a_groups_members_survive_packing():
    for ranks in ([5], [0, 8, 16], [1, 2, 7], list(range(16_384))):
        assert list(unpack_ranks(pack_ranks(ranks))) == ranks
        assert len(pack_ranks(ranks)) < 12
