"""NVML and npu-smi are stand-ins here."""

import sys
from types import SimpleNamespace

import pytest

import hf_runtime
from hf_runtime._api.health import device_health


@pytest.fixture
def nvml(monkeypatch):
    stand_in = SimpleNamespace(
        NVMLError=KeyError,
        NVML_MEMORY_ERROR_TYPE_UNCORRECTED=1,
        NVML_VOLATILE_ECC=0,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex={0: "gpu"}.__getitem__,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=3 << 20, total=8 << 20),
        nvmlDeviceGetPowerState=lambda _: 2,
        nvmlDeviceGetComputeRunningProcesses=lambda _: [SimpleNamespace(pid=9, usedGpuMemory=1 << 20)],
        nvmlDeviceGetTotalEccErrors=lambda *_: 4,
    )
    monkeypatch.setitem(sys.modules, "pynvml", stand_in)


def test_print_gpu_info_is_false_without_nvml(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert hf_runtime.print_gpu_info(1) is False


def test_print_gpu_info_goes_on_past_a_lost_gpu(nvml, capsys):
    assert hf_runtime.print_gpu_info(9) is True
    assert capsys.readouterr().out.splitlines() == [
        "GPU 0: 3 of 8 MiB used, power state P2, process 9 holds 1 MiB",
        "GPU 1: does not answer (1)",
    ]


@pytest.fixture
def npu_smi(tmp_path, monkeypatch):
    def prints(*rows, status=0):
        script = "".join(f"echo '{row}'\n" for row in rows)
        (tmp_path / "npu-smi").write_text(f"#!/bin/sh\n{script}exit {status}\n")
        (tmp_path / "npu-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return prints


def test_the_health_check_covers_gpus_and_npus_as_they_are_now(nvml, npu_smi):
    pytest.importorskip("hf_numa")
    npu_smi("| 3     910B4-1 | Alarm         | 95.0 |", "| 0             | 0000:C1:00.0  | 0 |")
    first, _, npu = device_health()
    assert (first, npu) == ("GPU 0: 4 uncorrected ECC errors, 3 of 8 MiB used", "NPU 3: Alarm")
    npu_smi("| 3 | Ascend950PR | OK | 95.0 |", "|  |  | NA | 0 |")
    assert device_health()[2:] == ["NPU 3: OK"]
    npu_smi("dcmi failed", status=3)
    assert "exited with 3: 'dcmi failed'" in device_health()[2]


def test_without_hf_numa_the_tools_own_text_is_passed_on(nvml, npu_smi, monkeypatch):
    monkeypatch.setitem(sys.modules, "hf_numa", None)
    npu_smi("+=====+=====+", "| 3     910B2   | Alarm         |")
    assert device_health()[2:] == [
        "NPUs (install hf-numa for a summary): npu-smi exited with 0, and printed: | 3 910B2 | Alarm |"
    ]
