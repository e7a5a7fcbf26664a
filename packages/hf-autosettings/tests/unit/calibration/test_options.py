"""The optional columns of a runs table."""

import json
from dataclasses import replace

import pytest

from hf_autosettings import calibrate, predict, search
from hf_autosettings._calibration.table import read_table
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.device import load_device
from hf_autosettings._spec.layout import options_of
from hf_autosettings._spec.profile import load_profile
from plan_kit import H100, llama_job, write_rows

ROW = {"model": "llama-3.1-8b", "device": H100, "devices": 8, "seq_len": 8192, "global_batch": 64}
ROW |= {"micro_batch": 1, "tp": 2, "pp": 2, "dp": 2, "zero": 1, "sequence_parallel": 1}


def predicted(tmp_path, *changes, **options):
    return predict(write_rows(tmp_path / "runs.csv", [{**ROW, **each} for each in changes]), **options)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"optimizer": "LAMB"}, "Not modelled: optimizer LAMB."),
        ({"schedule": "cosine"}, "Not modelled: schedule cosine."),
        ({"cuda_graphs": "none gdn"}, "Not modelled: cuda_graphs gdn."),
        ({"zero_group": "mine"}, "Not modelled: zero_group mine."),
        ({"pipeline_layout": "tEL"}, "Not modelled: pipeline_layout tEL."),
        ({"unknown": "vpq"}, "Not stated, and taken as usual: vpq."),
        ({"fp8_recipe": "current", "dtype": "bf16"}, "fp8_recipe has no effect in this dtype."),
        ({"other_flags": "--jit-compile --post-norm"}, "Not modelled: --jit-compile."),
    ],
)
def test_an_option_that_is_not_modelled_is_noted_and_passes_through(tmp_path, changes, note):
    plain, row = predicted(tmp_path, {}, changes)
    assert (row["predicted_step_time_s"], row["predicted_note"]) == (plain["predicted_step_time_s"], note)
    assert changes.items() <= row.items()


@pytest.mark.parametrize(
    ("flags", "vpp", "options"),
    [
        (
            "--swap-attention --reuse-fp32-param",
            1,
            {"offload_layers": "modules: attn", "reuse_fp32_param": True},
        ),
        (
            "--recompute-norm --recompute-activation-function",
            1,
            {"recompute_modules": "layernorm mlp_act moe_act"},
        ),
        ("--moe-expert-capacity-factor=0.5", 1, {"token_drop": True, "capacity_factor": 0.5}),
        (
            "--num-layer-list=15,17 --mtp-num-layers=1",
            1,
            {"pipeline_layout": "Et*15|t*17mL", "mtp_layers": 1},
        ),
        ("--lora-r 8 --swap-optimizer", 1, {"lora_rank": 8, "offload_optimizer": True}),
        ("--noop-layers=0,1,34,35", 2, {"pipeline_layout": "Et*7|(t*9|)*2t*7L"}),
    ],
)
def test_mindspeeds_flags_become_dimensions(tmp_path, flags, vpp, options):
    tabled = {"fused_loss": "ce-in-place"}
    table = read_table(write_rows(tmp_path / "runs.csv", [ROW, {**ROW, "vpp": vpp, "other_flags": flags}]))
    assert [options_of(table.batches[0].layouts.row(at)) for at in (0, 1)] == [tabled, tabled | options]
    assert not table.notes


def test_a_pipeline_layout_implies_its_vpp_and_costs_as_the_same_even_split(tmp_path):
    stated, even = predicted(tmp_path, {"pipeline_layout": "E(t*8|)*3t*8L"}, {"vpp": 2})
    assert stated["predicted_step_time_s"] == even["predicted_step_time_s"]


@pytest.mark.parametrize(
    ("option", "implied"),
    [({"fp8_recipe": "blockwise"}, {"dtype": "fp8"}), ({"schedule": "zb-v"}, {"vpp": 2})],
)
def test_a_blank_is_what_another_column_implies(tmp_path, option, implied):
    blank, stated, plain = (
        row["predicted_step_time_s"] for row in predicted(tmp_path, option, option | implied, {})
    )
    assert blank == stated != plain


def test_a_row_with_too_many_cells_stops_no_other(tmp_path):
    table = write_rows(tmp_path / "runs.csv", [ROW, {**ROW, "other_flags": "--noop-layers=0,33"}])
    table.write_text(table.read_text().replace('"', ""))
    good, bad = predict(table)
    assert good["predicted_fits"] == 1 and "13 cells for 12 columns" in bad["predicted_note"]


def test_what_a_source_does_not_state_is_searched_and_never_fitted_on(tmp_path):
    partial = {"micro_batch": "", "unknown": "micro_batch", "seq_len": 1024}
    chosen, *each = predicted(
        tmp_path, partial, *({"micro_batch": size, "seq_len": 1024} for size in (1, 2, 4, 8, 16))
    )
    best = min((row for row in each if row["predicted_fits"]), key=lambda row: row["predicted_step_time_s"])
    assert chosen["predicted_step_time_s"] == best["predicted_step_time_s"]
    assert f"micro_batch={best['micro_batch']}" in chosen["predicted_note"]

    measured, wild = {**ROW, "step_time_s": 9}, {**ROW, **partial, "step_time_s": 900}
    without, with_it = (
        calibrate(write_rows(tmp_path / "t.csv", rows)) for rows in ([measured], [measured, wild])
    )
    assert with_it.frameworks["megatron"] == pytest.approx(without.frameworks["megatron"])


def version_1(tmp_path, devices):
    document = {
        "format": "hf-autosettings-profile",
        "version": 1,
        "shared": {"power_throttling": 0.4},
        "devices": devices,
    }
    (tmp_path / "old.json").write_text(json.dumps(document))
    return load_profile(tmp_path / "old.json")


@pytest.mark.parametrize(
    ("device", "old_peak"), [(load_device("ascend-910b2"), 376), (replace(load_device(H100), power_w=0), 989)]
)
def test_a_profile_of_version_1_keeps_the_matmul_speed_that_it_measured(tmp_path, device, old_peak):
    profile = version_1(tmp_path, {device.family: {"matmul_efficiency": 0.7}})
    profile.save(tmp_path / "again.json")
    for each in (profile, tmp_path / "again.json"):
        constants = Problem.of(llama_job(device=device, profile=each)).cost.constants
        speed = device.bf16_tflops * device.clock_share(0.4) * constants.matmul_efficiency
        assert speed == pytest.approx(0.7 * old_peak)
        assert (constants.routing_stall_s, constants.expert_padding) == (0, 0)


def test_refitting_a_profile_of_version_1_migrates_it_once(tmp_path):
    old = version_1(tmp_path, {"ascend-910b": {"matmul_efficiency": 0.7}})
    rows = [{"device": "ascend-910b2", "micro_batch": size} for size in (1, 2)]
    truth = [row["predicted_step_time_s"] for row in predicted(tmp_path, *rows, profile=old)]
    rows = [{**row, "step_time_s": time_s} for row, time_s in zip(rows, truth, strict=True)]
    predicted(tmp_path, *rows)
    refitted = calibrate(tmp_path / "runs.csv", profile=old)
    assert [
        row["predicted_step_time_s"] for row in predicted(tmp_path, *rows, profile=refitted)
    ] == pytest.approx(truth, rel=1e-3)


def test_experts_have_an_error_range_of_their_own():
    profile = replace(load_profile(None), errors={f"{H100}/megatron": 0.05, f"{H100}/megatron/experts": 0.3})
    for model, error in (("llama-3.1-8b", 0.05), ("olmoe-1b-7b", 0.3)):
        best = search(llama_job(model, devices=8, global_batch=8, profile=profile)).layouts[0]
        assert best.step_time_range_s[1] == pytest.approx(best.step_time_s * (1 + error))
