"""Many launchers in one wait list, a look at a time."""

import json

import pytest

from hf_spawn._rendezvous.backends import wait_list
from hf_spawn._rendezvous.base import RendezvousConfig
from hf_spawn._rendezvous.spares import Candidate

dist = pytest.importorskip("torch.distributed")


def meet(monkeypatch, nodes, dead=()):
    """The places by ticket, and the bytes that went to and from the store. Two launchers are spares."""
    store, traffic, now = dist.HashStore(), [], [0]

    class Counted:
        def __init__(self, prefix):
            self.keys = dist.PrefixStore(prefix, store) if prefix else store

        def __getattr__(self, name):
            def call(*args):
                answer = getattr(self.keys, name)(*args)
                traffic.append(len(repr((args, answer))))
                return answer

            return call

    monkeypatch.setattr(wait_list, "within", lambda _, prefix: Counted(prefix))
    config = RendezvousConfig(nodes, nodes, "c10d", "host", 1, "job", 0, {}, None)
    me = Candidate(0, "host", ranks=8, restarts=0)
    waiting = {wait_list.WaitList(Counted(""), 0, me, config, lambda: now[0]): "" for _ in range(nodes + 2)}
    while not (outcome := wait_list.outcome_of(store, 0)):
        assert now[0] < 60
        for each, answered in waiting.items():
            if not (now[0] and each.me.ticket in dead):
                waiting[each] = each.look(answered).roll_call
        now[0] += 1
    keys = {ticket: f"{outcome.round_id}/place/{ticket}" for ticket in range(1, nodes + 3)}
    return {t: json.loads(store.get(key)) for t, key in keys.items() if store.check([key])}, sum(traffic)


def test_eight_times_the_nodes_meet_with_eight_times_the_traffic(monkeypatch):
    assert meet(monkeypatch, 128)[1] < 9 * meet(monkeypatch, 16)[1]


def test_launchers_that_died_while_waiting_get_no_place_even_the_leader(monkeypatch):
    assert meet(monkeypatch, 3, dead={1, 3})[0] == {2: [0, 0], 4: [1, 8], 5: [2, 16]}
