"""What the command line looks like."""

import pytest

from hf_autosettings._spec.device import load_device
from hf_autosettings._spec.layout import DIMENSIONS
from plan_kit import cli

JOB = ["--model", "deepseek-v3", "--global-batch", 8192, "--seq-len", 4096]
RUN = ["--tokens", "10T", "--device-mtbf-hours", 50000]


def test_every_pin_has_help():
    shown = cli("search", "--help").prose
    assert [name for name, about in DIMENSIONS.items() if not about.help or about.help not in shown] == []


@pytest.mark.parametrize(
    ("short", "name"),
    [
        ("h100", "h100-sxm-80gb"),
        ("NVIDIA H100", "h100-sxm-80gb"),
        ("h100-pcie", "h100-pcie-80gb"),
        ("A100", "a100-sxm-80gb"),
        ("a100-40gb", "a100-sxm-40gb"),
        ("h200", "h200-sxm-141gb"),
        ("b200", "b200-sxm-180gb"),
        ("gb200", "gb200-nvl72-186gb"),
        ("910B3", "ascend-910b3"),
        ("910b4", "ascend-910b4"),
        ("910c", "ascend-a3"),
    ],
)
def test_a_short_name_means_the_usual_device(short, name):
    assert load_device(short) is load_device(name)


@pytest.mark.parametrize(
    "words",
    [
        ["search", *JOB, "--device", "h100", "--devices", 1024, *RUN, "--price-per-device-hour", 2],
        [
            "search",
            *JOB,
            "--device",
            "h100,gb200",
            "--devices",
            "1024,2048",
            *RUN,
            "--price-per-device-hour",
            "2,5",
        ],
        ["explain", *JOB, "--device", "h100", "--devices", 1024],
    ],
)
def test_rows_fit_a_terminal_and_lose_nothing(words):
    result = cli(*words)
    assert max(map(len, result.out.splitlines())) <= 120
    for part in ("h100-sxm-80gb", "tokens/s", "moe_dispatcher hybridep"):
        assert part in result.prose


def test_a_warning_looks_different_from_a_note_and_comes_last():
    words = ["search", *JOB, "--device", "h20", "--devices", 2048]
    lines = [line for line in cli(*words).out.splitlines() if line.startswith(("Note: ", "WARNING: "))]
    assert lines[0].startswith("Note: Multi-token")
    assert lines[-1].startswith("WARNING: h20-sxm-96gb is not validated")
    document = cli(*words, "--json").json
    assert len(document["warnings"]) == 2 < len(document["notes"])
    assert "needs DeepEP" in document["warnings"][0]  # Without --emit too.
