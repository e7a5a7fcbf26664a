"""NVML, npu-smi and /sys are stand-ins here."""

import shutil
import sys
import threading
from functools import partial

import pytest

import hf_numa
import numa_nvml
import numa_roots as roots
from hf_numa._read import health
from hf_numa._read.sysfs import Root

SOUND = {"used_mib": 500, "ecc": 0, "action": 0, "links": [1, 1, 0]}


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Sets the GPUs of a machine that has no other device."""
    for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("STAND_IN_GPUS", str(tmp_path / "gpus.json"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("hf_numa._read.npu_smi._TOOL_FOLDERS", ())
    monkeypatch.setattr(health, "Root", lambda: Root(str(tmp_path)))
    monkeypatch.setitem(sys.modules, "pynvml", numa_nvml)
    monkeypatch.setattr(numa_nvml, "unstuck", threading.Event())
    numa_nvml.set_gpus(tmp_path / "gpus.json")
    yield partial(numa_nvml.set_gpus, tmp_path / "gpus.json")
    numa_nvml.unstuck.set()
    for thread in threading.enumerate():
        if thread.name == "health":
            thread.join()


def faults(watch, timeout_s=60):
    return {each.device: list(each.faults) for each in watch.read(timeout_s)}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({}, []),
        ({"xids": [13, 48, 48, 63]}, ["Xid 48", "Xid 63"]),
        ({"xids": [13, 79], "lost": True}, ["Xid 79", "does not answer (GPU is lost)"]),
        ({"ecc": 2}, ["2 uncorrected ECC errors"]),
        ({"action": 1}, ["needs a reset"]),
        ({"action": 2}, ["needs the node to be rebooted"]),
        ({"action": 9}, ["needs recovery action 9"]),
        ({"links": [1, 0, 0]}, ["NVLink 1 is down"]),
    ],
)
def test_what_befell_a_gpu_is_named_and_not_an_earlier_xid_or_an_unused_link(gpus, change, named):
    watch, before = hf_numa.HealthWatch(), {**SOUND, "xids": [13]}
    gpus(SOUND, before)
    assert faults(watch) == {"GPU 0": [], "GPU 1": []}
    gpus(SOUND, before | change)
    assert faults(watch) == {"GPU 0": [], "GPU 1": named}


def test_what_a_gpu_does_not_support_is_no_fault(gpus):
    gpus({}, {"used_mib": 3})
    assert list(map(str, hf_numa.HealthWatch().read(60))) == ["GPU 0: OK", "GPU 1: OK, 3 of 81920 MiB used"]


@pytest.mark.parametrize(("visible", "asked"), [("2,0", ["GPU 2", "GPU 0"]), ("GPU-1a", ["GPU 1"]), ("", [])])
def test_only_visible_gpus_are_asked(gpus, monkeypatch, visible, asked):
    gpus(SOUND, SOUND, SOUND)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert list(faults(hf_numa.HealthWatch())) == asked


def test_a_stuck_driver_is_a_fault_is_waited_for_once_and_hides_no_other_answer(gpus, tmp_path):
    gpus(SOUND, {"hangs": True})
    roots.write(tmp_path / "sys/class/infiniband/mlx5_0/ports/1/counters/link_downed", 0)
    watch = hf_numa.HealthWatch()
    watch.read(0.01)
    while "GPU 0" not in (answer := faults(watch, timeout_s=10_000)) or answer.get("mlx5_0") is None:
        pass  # the threads of the first read may be late
    assert answer == {"GPU 0": [], "GPUs": ["the driver does not answer"], "mlx5_0": []}


def test_an_npu_gives_its_health_and_memory_and_is_missed_when_it_drops_out(gpus, tmp_path, monkeypatch):
    def lists(**chips):
        rows = [
            f"echo '| {name[1:]}  910B2 | {word} | 95.0 |'; echo '| 0 | 0000:C1:00.0 | 0  0 / 0  3375 / 65536 |'"
            for name, word in chips.items()
        ]
        roots.write(tmp_path / "npu-smi", "\n".join(["#!/bin/sh", *rows]))
        (tmp_path / "npu-smi").chmod(0o755)

    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,2")
    watch = hf_numa.HealthWatch()
    lists(n4="Critical", n5="OK", n6="OK")
    assert watch.read(60) == [hf_numa.Health("npu", f"NPU {n}", (), 3375 << 20, 64 << 30) for n in (5, 6)]
    lists(n4="OK", n6="Alarm")
    assert faults(watch) == {"NPU 5": ["no longer listed by npu-smi"], "NPU 6": ["Alarm"]}
    lists()
    assert "Found no NPU" in faults(watch)["NPUs"][0]


def test_only_a_rise_in_an_adapters_link_downed_is_a_fault(gpus, tmp_path):
    def count(name, value):
        roots.write(tmp_path / f"sys/class/infiniband/{name}/ports/1/counters/link_downed", value)

    watch = hf_numa.HealthWatch()
    for name, value in (("mlx5_0", 7), ("mlx5_1", 7), ("mlx5_2", 0), ("mlx5_3", "N/A (no PMA)")):
        count(name, value)
    assert faults(watch) == {"mlx5_0": [], "mlx5_1": [], "mlx5_2": []}
    count("mlx5_1", 9)
    shutil.rmtree(tmp_path / "sys/class/infiniband/mlx5_2")
    gone = {"mlx5_2": ["has gone from /sys"]}
    assert faults(watch) == {"mlx5_0": [], "mlx5_1": ["port 1 went down 2 time(s)"], **gone}
    assert faults(watch) == {"mlx5_0": [], "mlx5_1": [], **gone}
