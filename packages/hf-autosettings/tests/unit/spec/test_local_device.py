"""Which built-in device a machine has. The sizes are the MiB that nvidia-smi or npu-smi prints."""

import pytest

from hf_autosettings import InputError
from hf_autosettings._mindspeed.local_device import built_in_name, detect_device
from hf_autosettings._spec.device import device_names

KNOWN = [
    ("NVIDIA A10G", 23028, "a10g-24gb"),
    ("NVIDIA L40S", 46068, "l40s-48gb"),
    ("NVIDIA GeForce RTX 3090", 24576, "rtx-3090-24gb"),
    ("NVIDIA GeForce RTX 4090", 24564, "rtx-4090-24gb"),
    ("NVIDIA RTX A5000", 24564, "rtx-a5000-24gb"),
    ("NVIDIA RTX A6000", 49140, "rtx-a6000-48gb"),
    ("NVIDIA RTX 6000 Ada Generation", 49140, "rtx-6000-ada-48gb"),
    ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 97887, "rtx-pro-6000-96gb"),
    ("NVIDIA A100-SXM4-40GB", 40960, "a100-sxm-40gb"),
    ("A100-SXM-80GB", 81251, "a100-sxm-80gb"),
    ("NVIDIA A100-PCIE-40GB", 40960, "a100-pcie-40gb"),
    ("NVIDIA A100 80GB PCIe", 81920, "a100-pcie-80gb"),
    ("NVIDIA A800-SXM4-80GB", 81920, "a800-sxm-80gb"),
    ("NVIDIA H100 80GB HBM3", 81559, "h100-sxm-80gb"),
    ("NVIDIA H100", 97871, "h100-sxm-96gb-hbm2e"),
    ("NVIDIA H100 PCIe", 81559, "h100-pcie-80gb"),
    ("NVIDIA H100 NVL", 95830, "h100-nvl-94gb"),
    ("NVIDIA H800", 81559, "h800-sxm-80gb"),
    ("NVIDIA H200", 143771, "h200-sxm-141gb"),
    ("NVIDIA H20", 97871, "h20-sxm-96gb"),
    ("NVIDIA H20-3e", 143771, "h20-sxm-141gb"),
    ("NVIDIA GH200 480GB", 97871, "gh200-96gb"),
    ("NVIDIA B200", 183359, "b200-sxm-180gb"),
    ("NVIDIA B300 SXM6 AC", 275040, "b300-sxm-270gb"),
    ("NVIDIA GB200", 189471, "gb200-nvl72-186gb"),
    ("NVIDIA GB300", 284208, "gb300-nvl72-279gb"),
    ("910B1", 65536, "ascend-910b1"),
    ("Ascend910B2", 65536, "ascend-910b2"),
    ("910B3", 65536, "ascend-910b3"),
    ("910B4", 32768, "ascend-910b4"),
    ("910B4-1", 65536, "ascend-910b4-64gb"),
    ("Ascend910", 65536, "ascend-a3"),
    ("Ascend910_9382", 65536, "ascend-a3"),
]


def test_name_and_memory_find_every_built_in_device_without_a_warning(caplog):
    assert [built_in_name(name, mib / 1024) for name, mib, _ in KNOWN] == [each[2] for each in KNOWN]
    assert {each[2] for each in KNOWN} == set(device_names()) - {"cpu"}
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "gib"),
    [
        *(("NVIDIA RTX A1000", 8), ("NVIDIA L40", 45), ("NVIDIA A800 40GB Active", 40)),
        *(("NVIDIA A800 80GB PCIe", 80), ("NVIDIA H800 PCIe", 80), ("NVIDIA H200 NVL", 140)),
        *(("NVIDIA GH200 144G HBM3e", 143), ("NVIDIA GH200 480GB", 143), ("NVIDIA H100", 64)),
        *(("NVIDIA H100", None), ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 40), ("GRID A100D-80C", 80)),
        *(("Ascend910", 32), ("910B", 32), ("910B3", 32), ("310P3", 21), ("Ascend950PR", 128), ("", None)),
    ],
)
def test_a_namesake_is_refused_with_the_way_out(name, gib):
    with pytest.raises(InputError, match=f"machine's {name} .*--auto-settings-device .*device file"):
        built_in_name(name, gib)


def test_what_is_assumed_is_said(caplog):
    assert (built_in_name("NVIDIA GB200"), built_in_name("910B2C", 64)) == (
        "gb200-nvl72-186gb",
        "ascend-910b2",
    )
    assert "its name alone" in caplog.messages[0]
    assert "server of 16" in caplog.messages[1]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    hf_numa = pytest.importorskip("hf_numa")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def with_tool(tool, *lines, gpus=0):
        (tmp_path / tool).write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        (tmp_path / tool).chmod(0o755)
        if gpus:
            devices = tuple(hf_numa.Device("gpu", n, "Unknown", f"0000:c{n}:00.0") for n in range(gpus))
            monkeypatch.setattr(hf_numa, "read_topology", lambda: hf_numa.Topology((), devices, set(), set()))

    return with_tool


def test_an_npus_memory_comes_from_npu_smi(machine):
    machine("npu-smi", "| 0  910B4 | OK | 90 |", "| 0 | 0000:C1:00.0 | 0  0 / 0  3400 / 65536 |")
    with pytest.raises(InputError, match=r"910B4 with 64 GiB is not ascend-910b4 \(29.5 GiB\)"):
        detect_device()


def test_npus_that_cannot_be_read_are_not_planned_as_cpus(machine):
    machine("npu-smi", "dcmi module initialize failed")
    with pytest.raises(InputError, match=r"cannot be read.*dcmi"):
        detect_device()


def test_only_visible_gpus_count_and_they_must_be_whole_and_alike(machine):
    rows = ["00000000:C0:00.0, NVIDIA H100, 97871, Disabled", "00000000:C1:00.0, NVIDIA H20, 97871, [N/A]"]
    rows += ["00000000:C2:00.0, NVIDIA H100, 97871, Enabled"]
    machine("nvidia-smi", *rows, gpus=1)
    assert detect_device() == "h100-sxm-96gb-hbm2e"
    for gpus, complaint in ((2, "mixes h100-sxm-96gb-hbm2e and h20-sxm-96gb"), (3, "MIG slices")):
        machine("nvidia-smi", *rows, gpus=gpus)
        with pytest.raises(InputError, match=complaint):
            detect_device()


def test_gpus_whose_driver_is_down_are_not_planned_as_cpus_in_silence(machine, tmp_path, monkeypatch, caplog):
    machine("nvidia-smi")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho no driver\nexit 9\n")
    monkeypatch.setattr("hf_numa._read.nvidia._GPUS", "absent")
    monkeypatch.setattr("hf_numa._read.nvidia._lacks_proc", lambda root: False)
    assert detect_device() == "cpu"
    assert "no driver" in caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(InputError, match="Load or reinstall the NVIDIA driver"):
        detect_device()


def test_an_npu_without_a_name_does_not_hide_what_the_others_are(machine):
    machine(
        "npu-smi", "| 0  910B3 | OK |", "| 0 | NA | 0 / 65536 |", "| 1  NA | UNKNOWN |", "| 0 | NA | NA |"
    )
    assert detect_device() == "ascend-910b3"
