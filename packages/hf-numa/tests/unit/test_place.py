import pickle
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numa_roots as roots
from hf_numa import Device, Node, NumaError, Topology, place, read_topology
from hf_numa._cli.launch import own_placement


@pytest.fixture
def server(tmp_path):
    return read_topology(roots.eight_gpu_server(tmp_path))


def test_each_rank_gets_its_gpus_node_and_the_nic_on_its_switch(server):
    plan = place(8, topology=server)
    assert [(each.device, each.node) for each in plan] == list(enumerate([7, 7, 5, 5, 3, 3, 1, 1]))
    assert [each.nic for each in plan] == [f"mlx5_{7 - rank}" for rank in range(8)]
    assert plan[6].cpus == plan[7].cpus == (4, 5, 6, 7, 36, 37, 38, 39)
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize(
    ("rank", "size", "each_has_one", "each_has_four"),
    [
        ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "8", "2"),
        ("SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", "8(x3)", "2(x8)"),
    ],
)
def test_a_rank_that_may_drive_several_devices_is_not_placed(server, rank, size, each_has_one, each_has_four):
    assert own_placement(server, {rank: "1", size: each_has_one}).node == 7
    with pytest.raises(NumaError, match="which of the 8 devices"):
        own_placement(server, {rank: "1", size: each_has_four})


def test_exclusive_ranks_split_whole_cores(server):
    plan = place(2, topology=server, devices=[6, 7], exclusive=True)
    assert [each.cpus for each in plan] == [(4, 5, 36, 37), (6, 7, 38, 39)]


def test_ranks_beyond_the_devices_wrap_round(server):
    assert [each.device for each in place(10, topology=server)][7:] == [7, 0, 1]


def test_a_node_with_no_allowed_cpu_gives_way_to_the_nearest(server):
    (placement,) = place(1, topology=replace(server, allowed_cpus=frozenset({0, 1, 16})))
    assert (placement.node, placement.cpus, placement.nic) == (4, (16,), "mlx5_7")


def test_a_displaced_rank_does_not_take_the_cores_of_one_at_home(server):
    limited = replace(server, allowed_cpus=frozenset({0, 20}))
    assert [each.node for each in place(2, topology=limited, devices=[0, 2], exclusive=True)] == [0, 5]


def test_ranks_without_devices_spread_in_blocks_and_share_out_the_working_nics(tmp_path):
    roots.host(tmp_path, nodes=2, cores_per_node=4)
    for number, (node, state) in enumerate([(0, "4: ACTIVE"), (0, "4: ACTIVE"), (1, "1: DOWN")]):
        roots.nic(tmp_path, f"mlx5_{number}", f"0000:0{number}:00.0", node, state=state)
    plan = place(4, topology=read_topology(tmp_path))
    assert [each.node for each in plan] == [0, 0, 1, 1]
    assert Counter(each.nic for each in plan) == {"mlx5_0": 2, "mlx5_1": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ranks": 0}, "from 1 to 4096"),
        ({"ranks": 10**12}, "from 1 to 4096"),
        ({"ranks": 1.5}, "must be an integer"),
        ({"ranks": 1, "devices": [8]}, "no GPU 8. Valid indices: 0-7"),
        ({"ranks": 1, "devices": [-1]}, "Valid indices: 0-7"),
        ({"ranks": 2, "devices": [0]}, "one for each rank"),
        ({"ranks": 33, "exclusive": True}, "only 32 are allowed"),
    ],
)
def test_an_impossible_request_names_what_is_possible(server, arguments, message):
    with pytest.raises(NumaError, match=message):
        place(topology=server, **arguments)


@st.composite
def machines(draw):
    ids = sorted(draw(st.sets(st.integers(0, 255), min_size=1, max_size=5)))
    threads = draw(st.sampled_from([1, 2, 4]))
    nodes, first = [], 0
    for node in ids:
        count = draw(st.integers(0 if first else 1, 4))
        cores = tuple(tuple(core + 100 * t for t in range(threads)) for core in range(first, first + count))
        first += count
        distances = tuple(10 if other == node else draw(st.integers(11, 40)) for other in ids)
        nodes.append(Node(node, tuple(sorted(sum(cores, ()))), cores, 1 << 30, distances))
    allowed = draw(st.frozensets(st.sampled_from([cpu for node in nodes for cpu in node.cpus]), min_size=1))
    homes = draw(st.lists(st.sampled_from([*ids, None]), max_size=6))
    gpus = tuple(Device("gpu", index, "gpu", node=home) for index, home in enumerate(homes))
    return Topology(tuple(nodes), gpus, allowed, frozenset(ids))


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(machines(), st.integers(1, 9), st.booleans())
def test_ranks_stay_within_the_allowed_cpus_and_exclusive_ones_share_no_core(topology, ranks, exclusive):
    allowed = topology.allowed_cpus
    cores = [allowed & set(core) for node in topology.nodes for core in node.cores if allowed & set(core)]
    if exclusive and ranks > len(cores):
        with pytest.raises(NumaError):
            place(ranks, topology=topology, exclusive=True)
        return
    plan = place(ranks, topology=topology, exclusive=exclusive)
    assert [each.rank for each in plan] == list(range(ranks))
    for each in plan:
        assert set() < set(each.cpus) <= allowed & set(topology.node(each.node).cpus)
        home = topology.gpus[each.device].node if topology.gpus else None
        if home is not None and not exclusive:
            reachable = [
                topology.distance(home, node.id) for node in topology.nodes if allowed & set(node.cpus)
            ]
            assert topology.distance(home, each.node) == min(reachable)
    for core in cores if exclusive else ():
        assert [core <= set(each.cpus) for each in plan if core & set(each.cpus)] in ([], [True])


IB, ETHERNET = "InfiniBand", "Ethernet"


@pytest.mark.parametrize(
    ("fast", "other"),
    [
        ((IB, 200), (ETHERNET, 40)),
        ((IB, 200), (ETHERNET, 200)),
        ((IB, 100), (ETHERNET, 200)),
        ((IB, 400), (IB, 100)),
        ((IB, 400), (IB, 200)),
        ((ETHERNET, 400), (IB, 200)),
        ((ETHERNET, 200), (ETHERNET, 2.5)),
    ],
)
def test_a_cloud_vms_odd_adapter_gets_no_rank(tmp_path, fast, other):
    roots.host(tmp_path, nodes=2, cores_per_node=2)
    adapters = {f"mlx5_ib{index}": (index // 2, *fast) for index in range(4)} | {"mlx5_an0": (0, *other)}
    for index, (name, (node, layer, rate)) in enumerate(adapters.items()):
        roots.nic(
            tmp_path, name, f"010{index}:00:00.0", node, link_layer=layer, rate=f"{rate} Gb/sec (4X HDR)"
        )
    for index in range(4):
        roots.gpu(tmp_path, f"000{index}:00:00.0", index // 2, index)
    assert [each.nic for each in place(4, topology=read_topology(tmp_path))] == list(adapters)[:4]


@pytest.mark.parametrize(("state", "chosen"), [("4: ACTIVE", "far"), ("1: DOWN", "near")])
def test_a_fast_adapter_on_another_node_beats_a_slow_one_if_it_works(tmp_path, state, chosen):
    roots.gpu(roots.host(tmp_path, nodes=2, cores_per_node=1), "0000:01:00.0", 0, 0)
    roots.nic(tmp_path, "near", "0000:02:00.0", 0, link_layer=ETHERNET, rate="25 Gb/sec (1X EDR)")
    roots.nic(tmp_path, "far", "0000:82:00.0", 1, state=state, link_layer=IB, rate="200 Gb/sec (4X HDR)")
    assert place(1, topology=read_topology(tmp_path))[0].nic == chosen


@pytest.mark.parametrize("with_physical", [True, False], ids=["a host", "a pod"])
@pytest.mark.parametrize(("ib_rate", "expected"), [(200, "ib"), (20, "eth0")])
def test_a_port_counts_once_however_many_functions_share_it(tmp_path, with_physical, ib_rate, expected):
    roots.host(tmp_path, nodes=1, cores_per_node=2)
    roots.nic(tmp_path, "ib", "0000:01:00.0", 0, link_layer=IB, rate=ib_rate)
    for index in range(8):
        roots.nic(tmp_path, f"eth{index}", f"0000:02:00.{index}", 0, link_layer=ETHERNET, rate=40)
        if index or not with_physical:
            owner = "../0000:02:00.0" if with_physical else "../0000:03:00.0"
            (tmp_path / f"sys/class/infiniband/eth{index}/device/physfn").symlink_to(owner)
    roots.nic(
        tmp_path, "sub", "mlx5_core.sf.2", 0, ("pci0000:00", "0000:01:00.0"), link_layer=IB, rate=ib_rate
    )
    assert {each.nic for each in place(4, topology=read_topology(tmp_path))} == {expected}


@pytest.mark.parametrize(
    ("layer", "states", "said"),
    [
        (IB, ("2: INIT", "4: ACTIVE"), "No port of fast is active, so ranks get slow (Ethernet, 25 Gb/s)"),
        (
            ETHERNET,
            ("1: DOWN", "4: ACTIVE"),
            "No port of fast is active, so ranks get slow (Ethernet, 25 Gb/s)",
        ),
        (IB, ("1: DOWN", "1: DOWN"), "No port of fast, slow is active, so RDMA cannot work"),
        (IB, ("4: ACTIVE", "1: DOWN"), ""),
    ],
)
def test_a_fabric_that_is_not_active_is_named(tmp_path, caplog, layer, states, said):
    roots.host(tmp_path, nodes=1, cores_per_node=1)
    roots.nic(tmp_path, "fast", "0000:01:00.0", 0, state=states[0], link_layer=layer, rate=400)
    roots.nic(tmp_path, "slow", "0000:02:00.0", 0, state=states[1], link_layer=ETHERNET, rate=25)
    place(1, topology=read_topology(tmp_path))
    assert "".join(caplog.messages).partition(".")[0] == said
