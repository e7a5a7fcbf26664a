import os

import pytest

import hf_numa
from hf_spawn._rank import binding


def test_thread_counts_fit_the_cores_and_the_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(binding, "cpu_quota", lambda: float("inf"))
    nodes = [hf_numa.Placement(0, node, tuple(range(32 * node, 32 * node + 32))) for node in (0, 1)]
    assert binding.thread_count([nodes[0]] * 4 + [nodes[1]] * 2) == 8
    assert binding.thread_count(nodes[:1]) == 32
    assert binding.thread_count([None] * 100) == 1
    assert binding.thread_count([None]) is None
    monkeypatch.setattr(binding, "cpu_quota", lambda: 6.0)
    assert binding.thread_count(nodes) == 3


@pytest.mark.parametrize(
    ("ranks", "visible", "devices", "nodes"),
    [
        (2, range(8), None, None),
        (1, range(8), None, None),
        (16, range(8), None, None),
        (8, range(8), None, [0, 0, 0, 0, 1, 1, 1, 1]),
        (2, range(4, 8), None, [1, 1]),
        (2, range(8), range(2), [0, 0]),
        (2, range(8), [0, 4], [0, 1]),
    ],
)
def test_ranks_are_bound_only_where_the_node_of_their_devices_is_known(
    monkeypatch, tmp_path, ranks, visible, devices, nodes
):
    def put(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{text}\n")

    put("sys/devices/system/node/online", "0-1")
    for node in (0, 1):
        put(f"sys/devices/system/node/node{node}/cpulist", node)
        put(f"sys/devices/system/node/node{node}/meminfo", f"Node {node} MemTotal: 200000000 kB")
        put(f"sys/devices/system/node/node{node}/distance", "21 10" if node else "10 21")
    for index in range(8):
        address = f"0000:{index + 1:02x}:00.0"
        put(f"sys/bus/pci/devices/{address}/numa_node", index // 4)
        put(f"proc/driver/nvidia/gpus/{address}/information", f"Model: \tH100\nDevice Minor: \t{index}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, visible)))
    topology, said = hf_numa.read_topology(tmp_path), []
    monkeypatch.setattr(hf_numa, "read_topology", lambda: topology)
    placements = binding.plan(ranks, devices, said.append, "A hint.")
    assert [each and each.node for each in placements] == (nodes or [None] * ranks)
    assert ["which of the 8 devices each drives. A hint." in each for each in said] == [True] * (not nodes)
