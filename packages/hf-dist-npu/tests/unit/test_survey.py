"""doctor's pairing, findings and heat map, on simulated clusters."""

import itertools
import random
from dataclasses import asdict

import pytest

from hf_dist_npu._checks import doctor, heat_map
from hf_dist_npu._checks.findings import Product, corruption, slowness
from hf_dist_npu._checks.links import Expected, Judge, Link, Member, noise_of
from hf_dist_npu._checks.pairing import Survey

NOTHING = Expected()
SHEET = Expected("a sheet", None, 100, 200, 20)


class Cluster:
    """Links of 200 GB/s within a node and 20 between nodes. What is slow is five times slower."""

    def __init__(self, sizes, is_slow=lambda a, b: False, *, late=(), expected=NOTHING, quick=False, seed=0):
        nodes = [node for node, size in enumerate(sizes) for _ in range(size)]
        self.members = [Member(rank, node, f"host{node}", "cpu") for rank, node in enumerate(nodes)]
        self.judge, self.steps = Judge(2.5, expected), 0
        noise = random.Random(seed)

        def link(a, b):
            far = a.node != b.node
            speed = (20 if far else 200) * noise.uniform(0.8, 1.2) / (5 if is_slow(a, b) else 1)
            return Link((a.rank, b.rank), (a.node, b.node), 0.01 if (a.rank, b.rank) in late else 1e-5, speed)

        def measure(pairs):
            self.steps += 1
            busy = [node for a, b in pairs for node in {nodes[a], nodes[b]}]
            assert len(busy) == len(set(busy))
            return [link(self.members[a], self.members[b]) for a, b in pairs]

        self.survey = Survey(self.members, self.judge, measure)
        self.survey.within_nodes(quick=quick)
        self.survey.between_nodes()
        self.links = list(self.survey.links.values())

    def findings(self, gflops=None):
        return slowness(self.members, self.links, gflops or [100] * len(self.members), self.judge)

    def named(self, gflops=None):
        return [(found["kind"], found["ranks"]) for found in self.findings(gflops)]

    def picture(self, colour=False):
        report = {"devices": list(map(asdict, self.members)), "links": list(map(Link.to_json, self.links))}
        return heat_map.draw({**report, "expected": asdict(self.judge.expected)}, colour=colour)


def pairs(*slow):
    return lambda a, b: (a.rank, b.rank) in slow


def nodes(*bad):
    return lambda a, b: a.node != b.node and (a.node in bad or b.node in bad)


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_link_a_slow_device_and_even_links_are_told_apart(seed):
    assert Cluster([4, 4], seed=seed).named() == []
    assert Cluster([4, 4], pairs((1, 6)), seed=seed).named() == [("link", [1, 6])]
    assert Cluster([4], late={(0, 3)}, seed=seed).named() == [("link", [0, 3])]
    assert Cluster([4], pairs((0, 2), (1, 2), (2, 3)), seed=seed).named() == [("device", [2])]
    assert Cluster([4], seed=seed).named([90, 110, 100, 20]) == [("device", [3])]
    adapter = Cluster([8] * 8, lambda a, b: a.node != b.node and 9 in (a.rank, b.rank), seed=seed)
    assert adapter.named() == [("device", [9])]


def test_the_quick_ring_has_a_link_for_each_rank_and_still_names_a_device():
    cluster = Cluster([8], lambda a, b: 7 in (a.rank, b.rank), quick=True)
    assert (len(cluster.links), cluster.named()) == (8, [("device", [7])])


@pytest.mark.parametrize("seed", range(100))
def test_a_fifth_of_the_nodes_may_be_bad_and_all_are_named_in_three_rounds(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([1, 2] if seed % 2 else [2]) for _ in range(draw.randint(3, 12 if seed % 3 else 80))]
    bad = sorted(draw.sample(range(len(sizes)), draw.randint(0, max(len(sizes) // 5, 1))))
    cluster = Cluster(sizes, nodes(*bad), expected=SHEET if seed % 5 == 0 else NOTHING, seed=seed)
    assert [found["node"] for found in cluster.findings()] == bad
    assert cluster.survey.rounds <= 3
    tested = {rank for link in cluster.links if link.between_nodes for rank in link.ranks}
    assert len(tested) == sum(sizes)


@pytest.mark.parametrize("seed", range(100))
def test_however_many_are_bad_the_cluster_fails_and_no_good_node_is_named(seed):
    draw = random.Random(seed)
    count = draw.randint(2, 30)
    bad = draw.sample(range(count), draw.randint(1, count))
    findings = Cluster([1] * count, nodes(*bad), expected=SHEET, seed=seed).findings()
    assert {found["ranks"][0] for found in findings if found["kind"] == "device"} <= set(bad)
    assert {rank for found in findings for rank in found["ranks"]} >= set(bad)


@pytest.mark.parametrize("count", range(4, 9))
def test_with_nothing_expected_one_fast_link_between_nodes_shows_up_the_slow_ones(count):
    for bad in itertools.chain(*(itertools.combinations(range(count), n) for n in range(count))):
        cluster = Cluster([1] * count, nodes(*bad))
        speeds, findings = [link.bandwidth_gb_s for link in cluster.links], cluster.findings()
        assert bool(findings) == (max(speeds) > 2.5 * min(speeds))
        assert {found["node"] for found in findings} <= {*bad, None}
    assert Cluster([1] * 4, nodes(0, 1)).named() == [("device", [0]), ("device", [1])]


def test_the_verdict_vouches_only_for_what_was_measured_and_expected():
    def verdict(cluster):
        devices = [{**asdict(member), "gflops": 100, "product_digest": ""} for member in cluster.members]
        report = {"healthy": True, "checks": [], "rounds": 1, "findings": cluster.findings()}
        report |= {"devices": devices, "links": list(map(Link.to_json, cluster.links))}
        return doctor.to_text({**report, "expected": asdict(cluster.judge.expected)}).splitlines()

    one_node = Expected("one.json", None, 100, 200, None)
    vouched, network = verdict(Cluster([2] * 4, nodes(*range(4)), expected=one_node))[-2:]
    assert vouched == "ok    devices, links within nodes: not slow, going by one.json"
    assert "links between nodes: only compared" in network
    lines = verdict(Cluster([2], expected=Expected("a network", between_nodes_gb_s=35)))
    assert not any("going by" in line for line in lines)
    assert "links between nodes: not checked" in lines[-1]


def test_a_large_cluster_takes_as_many_steps_as_a_small_one():
    small, large = (Cluster([4] * count, nodes(5)) for count in (16, 512))
    assert small.named() == large.named() == [("device", [20, 21, 22, 23])]
    assert small.steps == large.steps


def test_slow_paths_between_two_switches_are_found_and_no_node_is_blamed():
    named = Cluster([1] * 16, lambda a, b: a.node // 8 != b.node // 8).named()
    assert named == [("link", [node, node + 8]) for node in range(8)]


def test_a_link_that_was_slow_only_once_is_not_named():
    first_time = iter([True])
    assert Cluster([1] * 16, lambda a, b: next(first_time, False)).named() == []


def test_only_an_expectation_shows_that_all_are_slow():
    everyone = list(range(32))
    assert Cluster([2] * 16, nodes(*range(16))).named() == []
    assert Cluster([2] * 16, nodes(*range(16)), expected=SHEET).named() == [("cluster", everyone)]
    assert Cluster([2] * 16, expected=SHEET).named([20] * 32) == [("cluster", everyone)]
    assert Cluster([2] * 16, expected=SHEET).named() == []


def by_default(sizes, share, *, jitter=0.02, seed=0):
    """What is named where a link has `share(a, b)` of the full speed, less up to `jitter` in each timing."""
    places = [node for node, size in enumerate(sizes) for _ in range(size)]
    members = [Member(rank, node, f"host{node}", "cpu") for rank, node in enumerate(places)]
    judge, draw = Judge(2.5, NOTHING, by_noise=True), random.Random(seed)

    def link(a, b):
        speeds = [20 * share(a, b) * (1 - jitter * draw.random()) for _ in range(5)]
        return Link((a.rank, b.rank), (a.node, b.node), 1e-5, max(speeds), noise_of(speeds))

    survey = Survey(members, judge, lambda pairs: [link(members[a], members[b]) for a, b in pairs])
    survey.within_nodes(quick=False)
    survey.between_nodes()
    findings = slowness(members, list(survey.links.values()), [100] * len(members), judge)
    return [(found["kind"], found["ranks"]) for found in findings]


@pytest.mark.parametrize("share", [0.56, 1 / 1.2])
@pytest.mark.parametrize(("count", "bad"), [(3, [1]), (4, [2]), (4, [0, 3]), (64, [7, 40])])
def test_by_default_nodes_that_are_steadily_a_fifth_slower_are_named(count, bad, share):
    named = by_default([1] * count, lambda a, b: share if nodes(*bad)(a, b) else 1)
    assert named == [("device", [node]) for node in bad]


@pytest.mark.parametrize("jitter", [0.02, 0.3, 0.6])
def test_by_default_noise_alone_names_no_link(jitter):
    for seed, sizes in itertools.product(range(20), ([4], [1] * 4, [2] * 16)):
        assert by_default(sizes, lambda a, b: 1, jitter=jitter, seed=seed) == []


def test_within_a_node_a_small_gap_names_a_rank_but_not_the_paths_between_sockets():
    assert by_default([8], lambda a, b: 0.8 if 5 in (a.rank, b.rank) else 1) == [("device", [5])]
    assert by_default([8], lambda a, b: 1 if a.rank // 4 == b.rank // 4 else 0.6) == []


def test_erratic_timings_excuse_a_large_gap_within_a_node_but_not_between_nodes():
    def slow(places):
        speeds = {(0, 1): (1, 1.0), (0, 2): (3, 0.0), (1, 2): (3, 0.0)}
        links = [Link((a, b), (places[a], places[b]), 1e-5, *each) for (a, b), each in speeds.items()]
        return [link.ranks for link in Judge(2.5, NOTHING, by_noise=True).slow_links(links)]

    assert (slow([0, 0, 0]), slow([0, 1, 2])) == ([], [(0, 1)])


def test_a_devices_gap_counts_only_beyond_the_noise_unless_it_is_beyond_the_tolerance():
    judge = Judge(2.5, NOTHING, by_noise=True)
    assert list(judge.slow_ranks([100, 83, 99, 92], [0.01] * 4)) == [1]
    assert list(judge.slow_ranks([100, 83, 99, 92], [0.01, 0.1, 0.01, 0.01])) == []
    assert list(judge.slow_ranks([100, 83, 99, 92], [0.1, 0.01, 0.1, 0.1])) == []
    assert list(judge.slow_ranks([100, 35, 99, 92], [5.0] * 4)) == [1]
    assert list(Judge(2.5, NOTHING).slow_ranks([100, 50, 99, 92], [0.0] * 4)) == []


def test_a_data_sheet_is_an_estimate_and_does_not_narrow_the_margin():
    assert list(Judge(2.5, SHEET, by_noise=True).slow_ranks([70, 69, 55, 70])) == [2]


def test_the_heat_map_marks_the_slow_pair_or_node():
    def low(lines):
        cells = [(row, *cell) for row, line in enumerate(lines[2:]) for cell in enumerate(line.split()[1:])]
        return [(row, column) for row, column, text in cells if text != "." and int(text) < 40]

    small = Cluster([4], pairs((1, 3)))
    assert low(small.picture()) == [(1, 3), (3, 1)]
    assert "".join(small.picture(colour=True)).count("48;5;196m") == 2
    assert low(Cluster([2] * 40, nodes(21)).picture()) == [(1, 5)]
    assert len(low(Cluster([2] * 40, nodes(*range(40)), expected=SHEET).picture())) == 40


@pytest.mark.parametrize(
    ("products", "named"),
    [
        ("aa aa aa", []),
        ("aa bb aa", [[1]]),
        ("aa ab", [[1]]),  # not repeatable
        ("aa bb", [[0, 1]]),  # no majority
        ("aa! bb", [[0]]),  # the whole numbers are wrong
        ("aa aa bb*", []),  # another chip
    ],
)
def test_corruption_is_blamed_on_the_ranks_that_can_be_shown_wrong(products, named):
    results = [Product(str("*" in each), tuple(each[:2]), "!" not in each) for each in products.split()]
    members = [Member(rank, 0, "host", "cpu") for rank in range(len(results))]
    assert [found["ranks"] for found in corruption(members, results)] == named
