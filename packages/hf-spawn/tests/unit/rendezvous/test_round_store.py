"""Many nodes' rounds on one of torch's stores, a tick at a time."""

import pytest

from hf_spawn._protocol.results import Identity, NodeResult, RankExit
from hf_spawn._rendezvous.round_store import RoundStore, pack

dist = pytest.importorskip("torch.distributed")
LOST_AFTER_TICKS = 10


class Round:
    """Also the store that the nodes see, which counts the keys and bytes of every call."""

    def __init__(self, nodes):
        self.store, self.now, self.keys, self.bytes = dist.HashStore(), 0, 0, 0
        self.round_stores = {
            n: RoundStore(self, n, nodes, LOST_AFTER_TICKS, lambda: self.now) for n in range(nodes)
        }
        self.judged = {}
        for node in range(nodes):
            self.store.set(f"member/{node}", pack({"host": f"host{node}"}))

    def __getattr__(self, name):
        def call(keys, *args):
            answer = getattr(self.store, name)(keys, *args)
            self.keys += len(keys) if isinstance(keys, list) else 1
            self.bytes += len(repr((keys, args, answer)))
            return answer

        return call

    def tick(self):
        self.now += 1
        for round_store in self.round_stores.values():
            round_store.beat()

    def hand_in(self):
        for node, round_store in self.round_stores.items():
            who = Identity(node, 0, f"host{node}", "cpu", 1)
            round_store.hand_in(NodeResult([RankExit("exit", who, f"rank {node}", 0.0, 1)]).to_json())

    def decide(self, ticks):
        for _ in range(ticks):
            self.tick()
            for node, round_store in self.round_stores.items():
                if round_store.verdict() is None and (results := round_store.results_to_judge()):
                    self.judged[node] = [NodeResult.from_json(each).exits[0].message for each in results]
                    round_store.give_verdict({"by": node})
        return [round_store.verdict() for round_store in self.round_stores.values()]


def traffic(nodes, lost):
    job = Round(nodes)
    for node in range(lost):
        del job.round_stores[node]
    for node, round_store in job.round_stores.items():
        round_store.share({"step": node})
        round_store.announce("failed")
    first, *others = job.round_stores.values()
    assert first.summaries() == {round_store.node: {"step": round_store.node} for round_store in others}
    first.publish({"step": 7})
    assert all(
        round_store.new_view() == {"step": 7} and round_store.events() == ["failed"] for round_store in others
    )
    job.hand_in()
    assert job.decide(LOST_AFTER_TICKS + 12) == [{"by": lost}] * (nodes - lost)
    assert list(job.judged) == [lost]
    return job.keys, job.bytes


@pytest.mark.parametrize("lost_share", [0, 0.5])
def test_eight_times_the_nodes_make_eight_times_the_traffic(lost_share):
    few, many = (traffic(nodes, int(nodes * lost_share)) for nodes in (16, 128))
    assert many[0] < 9 * few[0]
    assert many[1] < 9 * few[1]


def test_the_next_node_judges_when_the_first_is_lost_and_a_result_outlives_its_node():
    job = Round(4)
    del job.round_stores[2]
    job.hand_in()
    late = job.round_stores.pop(0)
    assert job.decide(LOST_AFTER_TICKS) == [None, None]
    assert job.decide(3) == [{"by": 1}] * 2
    lost = "node 2 (host host2) was lost: no heartbeat for 10 s"
    assert job.judged == {1: ["rank 0", "rank 1", lost, "rank 3"]}
    late.give_verdict({"by": 0})
    assert late.verdict() == {"by": 1}


def test_events_come_once_and_in_order_and_living_nodes_make_none():
    job = Round(3)
    for _ in range(3 * LOST_AFTER_TICKS):
        job.tick()
    assert job.round_stores[0].events() == []
    for node, event in enumerate(["suspended", "failed", "suspended"]):
        job.round_stores[node].announce(event)
    assert job.round_stores[0].events() == ["suspended", "failed"]
    job.round_stores[1].announce("failed")
    assert job.round_stores[0].events() == []
