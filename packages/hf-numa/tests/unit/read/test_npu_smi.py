"""npu-smi's layouts, and machines whose accelerators cannot be counted."""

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
