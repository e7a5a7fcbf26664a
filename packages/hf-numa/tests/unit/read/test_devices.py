import dataclasses
import json
import sys
import types

import pytest

import hf_numa
import numa_roots as roots
from hf_numa._read import nvml


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return roots.eight_gpu_server(tmp_path_factory.mktemp("server"))


def nodes_of(root, kind):
    return [device.node for device in hf_numa.read_topology(root).devices if device.kind == kind]


def test_gpu_order_does_not_follow_node_order(server):
    topology = hf_numa.read_topology(server)
    assert [gpu.node for gpu in topology.gpus] == [7, 7, 5, 5, 3, 3, 1, 1]
    assert topology.node(1).cores == ((4, 36), (5, 37), (6, 38), (7, 39))
    assert topology.node(1).memory_bytes == 64 << 30
    assert hash(topology) == hash(hf_numa.read_topology(server))
    with pytest.raises(dataclasses.FrozenInstanceError):
        topology.nodes[0].id = 3


@pytest.mark.parametrize(
    ("value", "nodes"),
    [
        ("6,0", [1, 7]),
        ("", []),
        ("2,-1,4", [5]),
        ("2,8,4", [5]),
        ("2,4,2", []),
        (f"{roots.uuid(6)},GPU-2a", [1, 5]),
        ("GPU-2a,4", [5]),
        ("4,GPU-2a", [3]),
        ("GPU-", []),
        ("GPU-2a,GPU-2a2", []),
        (f"MIG-{roots.uuid(4)}/1/0", [3]),
        ("MIG-5c89852c-d268-c3f3-1b07-005d5ae1dc3f", [None]),
    ],
)
def test_cuda_visible_devices_decides_the_index(server, monkeypatch, value, nodes):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert nodes_of(server, "gpu") == nodes


@pytest.mark.parametrize(("local_cpus", "node"), [("4-7", 1), ("0-7", None), ("", None)])
def test_local_cpus_count_only_when_they_name_one_node(tmp_path, local_cpus, node):
    folder = roots.gpu(roots.host(tmp_path, 2, 4), "0000:07:00.0", -1, 0)
    roots.write(folder / "local_cpulist", local_cpus)
    assert nodes_of(tmp_path, "gpu") == [node]


def test_an_excluded_gpu_takes_no_index(tmp_path):
    roots.gpu(roots.host(tmp_path, 2, 4), "0000:07:00.0", 0, 0, extra="GPU Excluded:\t Yes")
    roots.gpu(tmp_path, "0000:87:00.0", 1, 1, extra="GPU Excluded:\t No")
    assert nodes_of(tmp_path, "gpu") == [1]


def test_mixed_models_warn_unless_cuda_uses_pci_order(tmp_path):
    roots.gpu(roots.host(tmp_path, 2, 4), "0000:07:00.0", 0, 0, model="Tesla T4")
    roots.gpu(tmp_path, "0000:87:00.0", 1, 1)
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in roots.cli("show", "--root", tmp_path).stderr
    assert roots.cli("show", "--root", tmp_path, CUDA_DEVICE_ORDER="PCI_BUS_ID").stderr == ""


@pytest.mark.parametrize(
    ("order", "nodes"),
    [
        ("C1 01 C2 02 81 41 82 42", [6, 0, 6, 0, 4, 2, 4, 2]),
        ("C1 C2 81 82 01 02 41 42", [6, 6, 4, 4, 0, 0, 2, 2]),
    ],
)
def test_both_a2_wirings_resolve(tmp_path, order, nodes):
    topology = hf_numa.read_topology(roots.a2_server(tmp_path, order))
    plan = hf_numa.place(8, topology=topology)
    assert [(each.node, each.cpus[0], len(each.cpus)) for each in plan] == [(n, 24 * n, 24) for n in nodes]


def test_an_a3_device_is_a_chip_numbered_by_its_phy_id(tmp_path):
    roots.host(tmp_path, nodes=8, cores_per_node=2)
    rows = [(chip // 2, f"{chip % 2}     {chip}", f"0000:{0xBF - 2 * chip:X}:00.0") for chip in range(16)]
    for chip, (_, _, address) in enumerate(rows):
        roots.pci(tmp_path, address.lower(), 7 - chip // 2)
    roots.write(tmp_path / "npu-smi-info.txt", roots.npu_listing(rows[::-1], "Ascend910"))
    assert nodes_of(tmp_path, "npu") == [7 - chip // 2 for chip in range(16)]


def test_a_container_counts_its_npus_from_zero(tmp_path, monkeypatch):
    roots.a2_server(tmp_path, "81 41", ids=[4, 5])
    assert [(npu.index, npu.node) for npu in hf_numa.read_topology(tmp_path).npus] == [(0, 4), (1, 2)]
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1")
    assert nodes_of(tmp_path, "npu") == [2]


def test_an_edge_board_has_no_address(tmp_path):
    roots.write(
        roots.host(tmp_path, 1, 4) / "npu-smi-info.txt", roots.npu_listing([(0, "0   0", "NA")], "310B4")
    )
    assert [(npu.name, npu.pci) for npu in hf_numa.read_topology(tmp_path).npus] == [("310B4", None)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_listing_pasted_or_saved_on_windows_reads_the_same(tmp_path, encoding):
    listing = roots.a2_server(tmp_path, "C1 01", ids=[0, 1]) / "npu-smi-info.txt"
    listing.write_bytes(
        ("$ npu-smi info\n" + listing.read_text())
        .replace("\n", "\r\n\r\n")
        .replace(" ", "\xa0")
        .encode(encoding)
    )
    assert nodes_of(tmp_path, "npu") == [6, 0]


def fake_npu_smi(folder, script):
    roots.write(folder / "bin/npu-smi", f"#!/bin/sh\n{script}")
    (folder / "bin/npu-smi").chmod(0o755)
    return f"{folder}/bin:/usr/bin:/bin"


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("sleep 600 & wait", "no answer in 0.5 s"),
        ("echo dcmi failed; exit 3", "dcmi failed"),
        ("echo hi", "no NPU"),
    ],
)
def test_a_hung_or_broken_npu_smi_costs_a_warning(tmp_path, script, complaint):
    code = "import hf_numa; hf_numa._read.tools.TIMEOUT_S = 0.5; print(hf_numa.num_npus())"
    if "sleep" not in script:
        code = code.replace("0.5", "60")
    done = roots.run_python(code, PATH=fake_npu_smi(tmp_path, script))
    assert done.stdout == "0\n"
    assert complaint in done.stderr


def test_the_one_line_questions_read_the_live_machine(tmp_path):
    root = roots.eight_gpu_server(tmp_path)
    roots.pci(root, "0000:c1:00.0", 6)
    roots.write(root / "listing", roots.npu_listing([(0, "0", "0000:C1:00.0"), (1, "0", "NA")]))
    code = """
        import json, sys
        from hf_numa import *
        print(json.dumps([num_gpus(), which_numa(0), which_numa(i_gpu=1), which_numa(i_ib=0),
                          which_numa(i_ib="mlx5_7"), num_npus(), which_numa(i_npu=0), which_numa(i_npu=1),
                          "torch" in sys.modules]))
    """
    path = fake_npu_smi(tmp_path, f"cat {root}/listing")
    done = roots.run_python(code, roots.as_this_machine(root), CUDA_VISIBLE_DEVICES="5,2", PATH=path)
    assert json.loads(done.stdout) == [2, 3, 5, 1, 7, 2, 6, -1, False]


def test_gpus_that_a_container_cannot_open_take_no_index(server):
    code = "import hf_numa; print(hf_numa.num_gpus(), hf_numa.which_numa(0))"
    assert roots.run_python(code, roots.as_this_machine(server, gpus_granted=[4, 6])).stdout == "2 3\n"


def test_a_device_with_no_stated_node_is_on_the_only_one(tmp_path):
    roots.gpu(roots.host(tmp_path, 1, 2), "0000:07:00.0", -1, 0)
    roots.nic(tmp_path, "hns_10", "0000:09:00.0", -1)
    code = "import hf_numa; print(hf_numa.which_numa(0), hf_numa.which_numa(i_ib=0))"
    assert roots.run_python(code, roots.as_this_machine(tmp_path)).stdout == "0 0\n"


def test_i_ib_is_the_mlx5_number_before_it_is_a_position(tmp_path):
    roots.host(tmp_path, 4, 1)
    for node, name in enumerate(["hns_2", "hns_10", "mlx5_0", "mlx5_12"]):
        roots.nic(tmp_path, name, f"0000:0{node}:00.0", node)
    code = """
        import hf_numa
        print([hf_numa.which_numa(i_ib=n) for n in (0, 1, 12)])
        try:
            hf_numa.which_numa(i_ib=-1)
        except hf_numa.NumaError as error:
            print(error)
    """
    answers, error = roots.run_python(code, roots.as_this_machine(tmp_path)).stdout.splitlines()
    assert answers == "[2, 1, 3]"
    assert error.endswith("Valid devices: hns_2, hns_10, mlx5_0, mlx5_12.")


@pytest.mark.parametrize(
    "arguments", [{}, {"i_gpu": 0, "i_ib": 0}, {"i_gpu": 99}, {"i_gpu": "0"}, {"i_npu": -1}]
)
def test_a_bad_question_is_an_error(arguments):
    with pytest.raises(hf_numa.NumaError, match=r"exactly one|Valid indices|must be an integer"):
        hf_numa.which_numa(**arguments)


def test_nvml_finds_the_parent_of_a_mig_instance_and_is_shut_down(monkeypatch):
    calls = []
    stand_in = types.SimpleNamespace(
        NVMLError=KeyError,
        nvmlInit=lambda: calls.append("init"),
        nvmlShutdown=lambda: calls.append("shutdown"),
        nvmlDeviceGetHandleByUUID={"MIG-1": "instance"}.__getitem__,
        nvmlDeviceGetDeviceHandleFromMigDeviceHandle={"instance": "parent"}.__getitem__,
        nvmlDeviceGetPciInfo={"parent": types.SimpleNamespace(busId="00000000:B7:00.0")}.__getitem__,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)
    assert nvml.parent_address_of("MIG-1") == "0000:b7:00.0"
    assert nvml.parent_address_of("MIG-2") is None
    assert calls == ["init", "shutdown"] * 2
