"""npu-smi's layouts, and machines whose accelerators cannot be counted."""

import os

import pytest

import hf_numa
import numa_roots as roots
from hf_numa._read.npu_smi import Chip, parse_info, parse_topo

PROCESSES = ["| NPU ID | Process id | Process name | Process memory(MB) |", "| 3 | 4242 | python | 112 |"]
LAYOUTS = {
    "hyphen": (
        ["| 3     910B4-1 | Alarm | 90.0  40  0 / 0 |", "| 0 | 0000:C3:00.0 | 0  0 / 0  3400 / 65536 |"],
        Chip(3, "910B4-1", "Alarm", "0000:c3:00.0", 64 << 30),
    ),
    "a3": (
        ["| 1  Ascend910 | OK | -  36  0 / 0 |", "| 1  3 | 0000:9F:00.0 | 0  0 / 0  65000/ 65536 |"],
        Chip(3, "Ascend910", "OK", "0000:9f:00.0", 64 << 30),
    ),
    "950": (
        ["| 3 | Ascend950PR | OK | 200.0  50  0 / 0 |", "|   |   | 0000:31:00.0 | 0  0 / 0  5200 / 131072 |"],
        Chip(3, "Ascend950PR", "OK", "0000:31:00.0", 128 << 30),
    ),
    "950 without an address": (
        ["| 3 | Ascend950DT | Warning | NA  50  0 / 0 |", "|   |   | NA | NA  0 / 0  5200 / 98304 |"],
        Chip(3, "Ascend950DT", "Warning", None, 96 << 30),
    ),
    "a name of digits": (
        ["| 3  310 | OK | 12.8  49 |", "| 0  3 | NA | 0  2703 / 8192 |"],
        Chip(3, "310", "OK", None, 8 << 30),
    ),
    "no readings": (
        ["| 3  910B2C | UNKNOWN | NA  NA |", "| 0 | 0000:C3:00.0 | NA  NA / NA |"],
        Chip(3, "910B2C", "UNKNOWN", "0000:c3:00.0"),
    ),
}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_with_any_line_end(layout, end):
    rows, chip = LAYOUTS[layout]
    assert parse_info(end.join(["| npu-smi 25.2.1  Version: 25.2.1 |", *rows, *PROCESSES])) == [chip]
    assert parse_topo(f"NPU0 X HCCS 4-5{end}NPU1 HCCS X 0{end}") == {0: {4, 5}, 1: {0}}


@pytest.mark.parametrize(
    ("variable", "value", "is_a_mistake"),
    [
        *(("ASCEND_RT", value, True) for value in ("1,0", "8")),
        *(("CUDA", value, True) for value in ("0,0", "8", "GPU-absent")),
        *(
            (variable, value, False)
            for variable in ("ASCEND_RT", "CUDA")
            for value in ("", "-1", "NoDevFiles")
        ),
    ],
)
def test_devices_hidden_by_mistake_are_uncounted(tmp_path, monkeypatch, variable, value, is_a_mistake):
    roots.gpu(roots.host(tmp_path, 1, 1), "0000:07:00.0", 0, 0)
    roots.write(tmp_path / "npu-smi-info.txt", roots.npu_listing([(0, "0", "NA"), (1, "0", "NA")]))
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    assert [value in reason for reason in hf_numa.read_topology(tmp_path).uncounted] == [True] * is_a_mistake


def test_device_files_without_their_listing_are_uncounted_unless_nvml_knows(tmp_path):
    prefix = roots.as_this_machine(roots.host(tmp_path, 1, 1), gpus_granted=[0])
    code = "import hf_numa; open('/dev/davinci0', 'w'); print(hf_numa.num_gpus(), *hf_numa.read_topology().uncounted)"
    roots.write(tmp_path / "without/pynvml.py", "raise ImportError")
    said = roots.run_python(code, prefix, PYTHONPATH=str(tmp_path / "without")).stdout
    assert said.startswith("0 There is an NVIDIA driver")
    assert "no npu-smi" in said
    stand_in = [
        "NVMLError = KeyError",
        "nvmlInit = nvmlShutdown = nvmlDeviceGetCount = lambda: 1",
        "nvmlDeviceGetHandleByIndex = nvmlDeviceGetName = nvmlDeviceGetUUID = str",
        "nvmlDeviceGetPciInfo = {}.__getitem__",
    ]
    roots.write(tmp_path / "with/pynvml.py", "\n".join(stand_in))
    assert roots.run_python(code, prefix, PYTHONPATH=str(tmp_path / "with")).stdout.startswith(
        "1 There are NPUs"
    )


@pytest.mark.parametrize("second", ["| 0 | 0000:C3:00.0 | NA |", "| 0 | NA | NA |", "|  |  | NA | NA |", ""])
@pytest.mark.parametrize(
    ("first", "health"),
    [
        *(
            (row, "UNKNOWN")
            for row in ("| 1  NA | UNKNOWN | NA |", "| 1  910B3 | - | 90.0 |", "| 1  NA | OK |")
        ),
        *((row, "UNKNOWN") for row in ("| 1 | Ascend950PR | - | 9 |", "| 1 | NA | NA |", "| 1  910B3 |  |")),
        ("| 1  N/A | Critical | NA |", "Critical"),
    ],
)
def test_an_npu_whose_row_cannot_be_read_is_counted_and_reported(tmp_path, caplog, first, second, health):
    whole = "| {}  910B3 | OK | 90.0 |\n| 0 | 0000:C1:00.0 | 0 |"
    listing = "\n".join([whole.format(0), first, second, whole.format(2), *PROCESSES])
    assert {chip.id: chip.health for chip in parse_info(listing)} == {0: "OK", 1: health, 2: "OK"}
    roots.write(roots.host(tmp_path, 1, 1) / "npu-smi-info.txt", listing)
    assert len(hf_numa.read_topology(tmp_path).npus) == 3
    assert f"NPU 1 the health {health}" in caplog.text


def test_an_npu_without_an_id_is_an_error():
    with pytest.raises(hf_numa.NumaError, match=r"id cannot be read.*C4"):
        parse_info("\n".join([*LAYOUTS["hyphen"][0], "| NA  NA | - |", "| 0 | 0000:C4:00.0 | NA |"]))


@pytest.mark.parametrize(
    ("variable", "value", "count", "warns"),
    [
        *(("ASCEND_RT", value, 1, True) for value in ("0, 1", "0-1", "0;1", "0,,1")),
        *(("CUDA", value, 1, True) for value in ("0-1", "0 1", "0;1")),
        *(("ASCEND_RT", "0,1", 2, False), ("ASCEND_RT", "0,", 1, False), ("CUDA", "0, 1", 2, False)),
    ],
)
def test_a_list_that_is_read_in_part_is_warned_of(
    tmp_path, monkeypatch, caplog, variable, value, count, warns
):
    for minor in range(2):
        roots.gpu(roots.host(tmp_path, 1, 1), f"0000:0{minor}:00.0", 0, minor)
    roots.write(tmp_path / "npu-smi-info.txt", roots.npu_listing([(0, "0", "NA"), (1, "0", "NA")]))
    monkeypatch.setenv(f"{variable}_VISIBLE_DEVICES", value)
    topology = hf_numa.read_topology(tmp_path)
    assert len(topology.gpus if variable == "CUDA" else topology.npus) == count
    assert (f"{value!r} is read only in part, and selects {count}" in caplog.text) == warns


@pytest.mark.parametrize(
    ("files", "visible", "faults", "doubts"),
    [
        ("nvidiactl nvidia9", None, 1, 0),
        ("nvidiactl nvidia9", "", 0, 0),
        ("nvidiactl", "0", 1, 0),
        ("nvidiactl", None, 0, 1),
        ("", None, 0, 1),
        ("", "0", 0, 1),
    ],
)
def test_listed_gpus_without_device_files(tmp_path, monkeypatch, files, visible, faults, doubts):
    roots.gpu(roots.host(tmp_path, 1, 1), "0000:07:00.0", 0, 0)
    for name in files.split():
        roots.write(tmp_path / "dev" / name, "")
    if "nvidia9" not in files:  # a snapshot without any is taken to have left /dev out
        monkeypatch.setattr("hf_numa._read.nvidia._can_open", lambda root, file: False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    topology = hf_numa.read_topology(tmp_path)
    assert (topology.gpus, len(topology.uncounted), len(topology.maybe_uncounted)) == ((), faults, doubts)


@pytest.mark.parametrize(
    ("script", "visible", "faults", "doubts"),
    [
        ("echo no driver; exit 9", "0,1", 1, 0),
        ("echo no driver; exit 9", None, 0, 1),
        ("echo no driver; exit 9", "", 0, 0),
        ("echo 00000000:10:00.0", None, 1, 0),
        ("echo 00000000:10:00.0", "", 0, 0),
    ],
)
def test_gpus_that_only_nvidia_smi_tells_of(tmp_path, monkeypatch, script, visible, faults, doubts):
    if os.path.exists("/dev/nvidiactl") or os.path.exists("/proc/driver/nvidia"):
        pytest.skip("this machine has an NVIDIA driver")
    roots.write(tmp_path / "nvidia-smi", f"#!/bin/sh\n{script}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    topology = hf_numa.read_topology()
    assert (topology.gpus, len(topology.uncounted), len(topology.maybe_uncounted)) == ((), faults, doubts)
