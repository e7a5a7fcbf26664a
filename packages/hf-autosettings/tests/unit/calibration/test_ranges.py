"""Ranges, and what a few of the user's own runs teach."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from pytest import approx

from hf_autosettings import Profile, calibrate, predict, search, validate
from hf_autosettings._calibration.ranges import misses_of, unseen_ranges
from hf_autosettings._calibration.table import read_table
from hf_autosettings._cost.estimate import Estimates
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import time_error
from hf_autosettings._spec.profile import load_profile
from plan_kit import H100, cli, llama_job, write_rows

JOB = {"model": "llama-3.1-8b", "device": H100, "seq_len": 2048, "global_batch": 64}


def run(devices=8, tp=2, micro_batch=1, **more):
    layout = {"tp": tp, "pp": 1, "dp": devices // tp, "micro_batch": micro_batch, "zero": 1}
    return JOB | {"devices": devices, "sequence_parallel": 1} | layout | more


def measured(path, rows, profile=None, slower=1.0):
    truth = predict(write_rows(path, rows), profile=profile)
    times = [slower * each["predicted_step_time_s"] for each in truth]
    return write_rows(path, [row | {"step_time_s": s} for row, s in zip(rows, times, strict=True)])


def error(profile=None, **job):
    return time_error(llama_job(profile=profile, **job))[0]


def test_a_source_counts_once_however_many_runs_it_has_and_all_cases_share_the_range(tmp_path):
    """Six sources call for four fifths of seven, which is 5.6: it is the worst that counts, then."""
    sources = [(1.0, 50)] * 4 + [(1.1, 1), (1 / 1.3, 1)]
    tables, estimates = [], []
    for at, (ratio, count) in enumerate(sources):
        rows = [run(step_time_s=1, framework="megatron" if at else "nanotron")] * count
        tables.append(read_table(write_rows(tmp_path / f"{at}.csv", rows)))
        estimates.append(Estimates(*[np.full(count, ratio)] * 5))
    ranges = unseen_ranges(list(misses_of(tables, estimates)))
    assert ranges == approx(dict.fromkeys(["*/*", f"{H100}/megatron", f"{H100}/nanotron"], 0.3))


def test_a_fit_from_scratch_takes_its_range_from_the_source_that_it_left_out(tmp_path):
    """Each cluster has both models, so leaving a model out would hide how far apart the clusters are."""
    rows = [run(model=model, tp=tp) for model in ("llama-3.1-8b", "llama-2-7b") for tp in (2, 4)]
    usual = measured(tmp_path / "usual.csv", [row | {"framework": "nanotron"} for row in rows], Profile())
    slow = measured(tmp_path / "slow.csv", rows, Profile(), slower=1.3)
    assert max(each.time_error for each in validate(usual, slow, hold_out="model")) < 0.1
    assert error(calibrate(usual, slow, from_scratch=True)) == approx(0.3, abs=0.05)


def test_no_shipped_case_has_a_narrower_range_than_an_unseen_cluster():
    errors = load_profile(None).errors
    assert {errors[key] for key in errors if not key.endswith("experts")} == {errors["*/*"]}
    assert {errors[key] for key in errors if key.endswith("experts")} == {errors["*/*/experts"]}


def test_own_runs_narrow_only_their_own_case_and_more_narrow_it_further(tmp_path):
    rows = [run(16, tp) for tp in (2, 4, 8)]
    one, three = (calibrate(measured(tmp_path / "t.csv", rows[:count])) for count in (1, 3))
    assert error() / 2 < error(three) < error(one) < error()
    for other in ({"framework": "torchtitan"}, {"model": "olmoe-1b-7b"}, {"device": "a100-sxm-80gb"}):
        assert error(three, **other) == error(**other)
    assert error(calibrate(tmp_path / "t.csv", profile=three)) == approx(error(three), rel=0.01)


def test_runs_on_one_node_narrow_no_range_across_nodes_and_predict_agrees_with_search(tmp_path):
    profile = calibrate(measured(tmp_path / "t.csv", [run(tp=tp) for tp in (2, 4, 8)]))
    assert error(profile, devices=8) < error(profile, devices=16) == error(devices=16)
    for devices in (8, 16):
        best = search(llama_job(**JOB, devices=devices, profile=profile)).layouts[0]
        table = write_rows(tmp_path / "t.csv", [JOB | {"devices": devices} | asdict(best.layout)])
        (row,) = predict(table, profile=profile)
        bounds = row["predicted_step_time_low_s"], row["predicted_step_time_high_s"]
        assert bounds == approx(best.step_time_range_s, rel=1e-5)


def test_three_runs_find_a_slow_network_and_say_so(tmp_path):
    truth = load_profile(None).with_values("devices", "h100", {"network_efficiency": 0.25})
    own = measured(tmp_path / "own.csv", [run(8), run(16), run(32, tp=4)], truth)
    others = measured(tmp_path / "others.csv", [run(64, tp, model="llama-2-13b") for tp in (2, 4, 8)], truth)
    said = cli("calibrate", own, "--output", tmp_path / "fit.json", "--json").json
    assert validate(others)[0].time_error > 0.25
    assert validate(others, profile=tmp_path / "fit.json")[0].time_error < 0.05
    factors = {each["cause"]: each["factor"] for each in said["learnt"]}
    assert factors["dp_traffic"] > 2 and factors["matmul"] == approx(1, abs=0.05)
    assert list(said["ranges"]) == [f"{H100}/megatron"]
    assert "gradient and weight traffic" in cli("calibrate", own, "--output", tmp_path / "fit.json").out


@pytest.mark.parametrize("slower", [0.5, 3])
def test_three_runs_that_agree_are_believed_however_far_off(tmp_path, slower):
    own = measured(tmp_path / "t.csv", [run(tp=tp) for tp in (2, 4, 8)], slower=slower)
    assert validate(own, profile=calibrate(own))[0].time_error < 0.03


def test_few_runs_move_few_constants_and_none_that_they_cannot_see(tmp_path):
    profile = calibrate(measured(tmp_path / "t.csv", [run(tp=tp) for tp in (2, 4, 8)], slower=1.3))
    before, after = (vars(Problem.of(llama_job(profile=each)).cost.constants) for each in (None, profile))
    moved = {name for name in before if after[name] != approx(before[name], rel=1e-6)}
    assert "matmul_efficiency" in moved and not moved & {
        "network_efficiency",
        "kernel_tail_s",
        "overlap_loss",
    }


@pytest.mark.parametrize(("version", "is_off"), [(2, True), (3, False)])
def test_an_older_profile_lacks_the_newer_terms_and_takes_the_shipped_range(tmp_path, version, is_off):
    (tmp_path / "p.json").write_text(json.dumps({"format": "hf-autosettings-profile", "version": version}))
    profile = replace(load_profile(tmp_path / "p.json"), errors={f"{H100}/fsdp": 0.07})
    constants = Problem.of(llama_job(profile=profile)).cost.constants
    assert (constants.adapter_gbps == 0, constants.ragged_expert_cost == 0) == (is_off, is_off)
    assert constants.expert_padding > 0 and error(profile) == error()
