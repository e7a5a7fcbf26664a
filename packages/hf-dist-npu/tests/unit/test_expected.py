import json

import pytest

from hf_dist_npu._checks.expected import expect
from hf_dist_npu._checks.links import Expected

REPORT = {
    "format": "hf-dist-npu-doctor",
    "version": 1,
    "checks": [{"name": "backend", "detail": "nccl"}],
    "devices": [{"gflops": 5}, {"gflops": 90}],
    "links": [{"between_nodes": True, "bandwidth_gb_s": speed} for speed in (4, 20, 4)],
}


def test_a_device_is_expected_to_reach_a_share_of_its_peak_and_a_stated_network_wins():
    sheet = expect(" H100-SXM-80GB", None, None)
    assert (sheet.gflops, sheet.within_node_gb_s, sheet.between_nodes_gb_s) == pytest.approx(
        (692_300, 315, 35)
    )
    assert expect("h100-sxm-80gb", None, 100).between_nodes_gb_s == pytest.approx(8.75)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_gives_the_speeds_of_its_sound_parts(tmp_path, encoding):
    path = tmp_path / "old.json"
    path.write_text(json.dumps(REPORT, indent=1), encoding, newline="\r\n")
    assert expect(None, path, None) == Expected(str(path), "nccl", 90, None, 20)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": "hf-dist-npu-bench"}, "not a report of doctor"),
        ({"version": 2}, "has version 2"),
        ({"devices": [], "links": []}, "holds no measurements"),
        ({"devices": [{}]}, "lacks the key 'gflops'"),
        ({"devices": [{"gflops": "fast"}]}, "'fast' is not a speed"),
        ({"devices": [{"gflops": float("nan")}]}, "nan is not a speed"),
        ({"links": [{"between_nodes": "no", "bandwidth_gb_s": 1}]}, "between_nodes is 'no'"),
        ({"findings": [{"kind": "cluster"}]}, "report of a slow cluster"),
        ({"links": None}, "is damaged"),
    ],
)
def test_a_baseline_that_cannot_serve_is_refused(tmp_path, change, cause):
    (tmp_path / "old.json").write_text(json.dumps(REPORT | change))
    with pytest.raises(ValueError, match=cause):
        expect(None, tmp_path / "old.json", None)
