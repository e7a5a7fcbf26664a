"""The first pick is one to launch: safe, plain, and shown with the figures of its command."""

from dataclasses import replace

import pytest

from hf_autosettings import Job, Layout, explain, predict, search
from hf_autosettings._search.choice import complications
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.layout import LAYOUT_COLUMNS
from plan_kit import H100, cli, llama_job, write_rows

JOBS = [  # The model, its devices, the global batch and the sequence length.
    ("llama-3.1-8b", 8, 128, 8192),
    ("llama-3.1-8b", 64, 512, 8192),
    ("qwen3-8b", 16, 256, 4096),
    ("qwen2.5-7b", 8, 64, 4096),
    ("mistral-7b", 32, 256, 8192),
    ("qwen3-32b", 32, 256, 4096),
    ("llama-3.1-70b", 64, 512, 8192),
    ("llama-3.1-70b", 256, 1024, 8192),
    ("qwen2.5-72b", 128, 512, 4096),
    ("llama-3.1-405b", 1024, 2048, 8192),
    ("mixtral-8x7b", 64, 256, 4096),
    ("qwen3-30b-a3b", 32, 512, 4096),
    ("qwen3-235b-a22b", 256, 2048, 4096),
    ("deepseek-v3", 1024, 8192, 4096),
]


def words(model, devices, batch, seq_len, device="h100"):
    sizes = ["--devices", devices, "--global-batch", batch, "--seq-len", seq_len]
    return ["search", "--model", model, "--device", device, *sizes]


@pytest.mark.parametrize("device", ["h100", "b200", "910b3"])
@pytest.mark.parametrize(("model", "devices", "batch", "seq_len"), JOBS)
def test_no_first_pick_is_tight_and_none_changes_under_emit(model, devices, batch, seq_len, device):
    job = Job(model, device=device, devices=devices, global_batch=batch, seq_len=seq_len)
    plain = cli(*words(model, devices, batch, seq_len, device), "--json").json
    emitted = cli(*words(model, devices, batch, seq_len, device), "--json", "--emit", job.framework).json
    assert plain["layouts"] == emitted["layouts"]
    first = plain["layouts"][0]
    assert first["headroom_gib"] >= 0.04 * job.device.memory_gib
    assert not [warning for warning in plain["warnings"] if "emory" in warning]
    uneven = Layout(**{name: first[name] for name in LAYOUT_COLUMNS} | {"routing_imbalance": 1.3})
    problem = Problem.of(job)
    assert problem.cost.estimate(problem.rows(uneven)).fits[0]
    assert plain["fastest"]["step_time_s"] <= first["step_time_s"] < 1.1 * plain["fastest"]["step_time_s"]


def test_the_readmes_job_has_no_warning_and_says_what_its_margin_costs():
    shown = cli(*words("llama-3.1-70b", 64, 512, 8192), "--tokens", "2T", "--emit", "megatron")
    safe, fastest = (search(llama_job(min_free_gib=gib)).layouts[0] for gib in (None, 0))
    assert "WARNING" not in shown.prose
    assert f"takes {safe.step_time_s / fastest.step_time_s - 1:.1%} longer than the fastest" in shown.prose
    assert f"only {fastest.headroom_gib:.1f} GiB free" in shown.prose


def test_llama_8b_on_a_node_gets_no_pipeline_for_a_gain_that_cannot_be_told():
    job = llama_job("llama-3.1-8b", devices=8, global_batch=128)
    plan, problem = search(job), Problem.of(job)
    first = plan.layouts[0].layout
    assert (first.pp, first.vpp, first.recompute, first.fused_loss) == (1, 1, "none", "ce")
    plain, fastest = complications(problem.rows(first, plan.fastest.layout))
    assert plain < fastest


@pytest.mark.parametrize("gib", [1, 10, 25])
def test_a_stated_margin_is_left(gib):
    assert min(each.headroom_gib for each in search(llama_job(min_free_gib=gib)).layouts) >= gib


def test_a_stated_margin_that_no_layout_leaves_is_a_failure_that_names_one_that_can_be_left():
    result = cli(*words("llama-3.1-70b", 32, 512, 8192), "--min-free-gib", 60, "--json")
    assert (result.status, result.json["layouts"]) == (1, [])
    (setting,) = result.json["shortfall"]["settings"]
    assert cli(*words("llama-3.1-70b", 32, 512, 8192), *setting.split()).status == 0


def test_where_no_layout_is_safe_the_pick_leaves_what_it_can_and_warns():
    job = llama_job("llama-3.1-8b", devices=8, global_batch=128)
    least_gib = job.device.memory_gib + search(replace(job, min_free_gib=79)).shortfall.excess_gib - 79
    plan = search(replace(job, device=replace(job.device, memory_gib=least_gib + 0.5)))
    assert 0.35 < plan.layouts[0].headroom_gib < 0.04 * least_gib
    assert "may run out of memory" in plan.to_json()["warnings"][0]


def test_a_layout_that_uneven_routing_would_overflow_is_pointed_out():
    job = llama_job("qwen3-235b-a22b", devices=256, global_batch=2048, seq_len=4096)
    pick = search(job).layouts[0]
    smaller = replace(job.device, memory_gib=job.device.memory_gib - pick.headroom_gib + 3.3)
    for layout, is_warned in ((pick.layout, True), (replace(pick.layout, token_drop=True), False)):
        warnings = explain(replace(job, device=smaller), layout).to_json()["warnings"]
        assert any("busiest device" in warning for warning in warnings) == is_warned


@pytest.mark.parametrize(
    ("devices", "more", "setting"),
    [
        (8, ["--framework", "deepspeed"], "--offload-optimizer 1"),
        (8, [], "--offload-optimizer 1"),
        (4, ["--framework", "deepspeed", "--offload-optimizer", 0], "--lora-rank 16"),
        (64, ["--tp", 1, "--pp", 1], "no pin on --tp"),
    ],
)
def test_when_nothing_fits_the_setting_that_would_is_named(devices, more, setting):
    job = [*words("llama-3.1-70b", devices, 64, 4096, "a100"), *more]
    result = cli(*job)
    assert result.status == 1
    assert setting in result.prose
    assert not setting.startswith("--") or cli(*job, *setting.split()).status == 0


def test_a_table_that_states_no_loss_keeps_the_figures_that_it_had(tmp_path):
    job, sizes = (
        llama_job("llama-3.1-8b", devices=8),
        {"tp": 1, "pp": 1, "dp": 8, "micro_batch": 1, "zero": 1},
    )
    row = {
        "model": "llama-3.1-8b",
        "device": H100,
        "devices": 8,
        "global_batch": 512,
        "seq_len": 8192,
        **sizes,
    }
    rows = predict(write_rows(tmp_path / "runs.csv", [row, {**row, "fused_loss": "ce"}]))
    blank, stated = (float(each["predicted_peak_allocated_gib"]) for each in rows)
    peaks = [
        explain(job, Layout(**sizes, fused_loss=loss)).candidate.peak_allocated_gib
        for loss in ("ce-in-place", None)
    ]
    assert [blank, stated] == pytest.approx(peaks, abs=0.01)
    assert stated - blank == pytest.approx(4 * 8192 * 128_256 / 2**30, abs=0.5)
