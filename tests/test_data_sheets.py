"""hf-dist-npu cannot import the planner, so it has a table of its own, which must not drift."""

import json

import pytest

from hf_dist_npu._checks.data_sheets import SHEETS
from public_json import ROOT

DEVICES = ROOT / "packages/hf-autosettings/src/hf_autosettings/data/devices"


@pytest.mark.parametrize("name", SHEETS)
def test_doctor_has_the_planners_figures(name):
    device = json.loads((DEVICES / f"{name}.json").read_text())
    count, sheet = device["devices_per_node"], SHEETS[name]
    links = count - 1 if device["topology"] == "full_mesh" else 1
    assert sheet.backend == {"gpu": "nccl", "npu": "hccl"}[device["kind"]]
    assert (sheet.tflops, sheet.pair_gb_s * links, sheet.network_gbps * count) == pytest.approx(
        (device["bf16_tflops"], device["link_bandwidth_gb_s"], device["node_network_gbps"])
    )
