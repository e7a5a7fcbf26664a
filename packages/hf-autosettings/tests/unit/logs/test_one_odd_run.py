"""What `diagnose` and `calibrate` make of one run that is far from its prediction."""

from dataclasses import replace

import pytest

from hf_autosettings import calibrate, diagnose
from hf_autosettings._search.results import time_error
from log_kit import JOB, kinds, megatron_text, nccl_text, predicted
from plan_kit import H100, cli

UNSEEN = time_error(JOB)[0]


def steps(factor, **changes):
    return megatron_text([factor * predicted().step_time_s] * 12, **changes)


def test_a_run_on_sockets_teaches_the_network_and_does_not_narrow_the_range(write):
    job = replace(JOB, profile=calibrate(write(nccl_text() + steps(4)), device=H100))
    assert predicted(job).step_time_s == pytest.approx(4 * predicted().step_time_s, rel=0.02)
    on_one_node = [predicted(replace(each, devices=8), dp=4).step_time_s for each in (job, JOB)]
    assert on_one_node[0] == pytest.approx(on_one_node[1], rel=0.02)
    assert time_error(job)[0] == pytest.approx(UNSEEN, abs=0.001)


@pytest.mark.parametrize("copies", [1, 3])
def test_a_gap_that_one_layout_cannot_explain_widens_the_range(write, caplog, copies):
    profile = calibrate(*[write(steps(2.5))] * copies, device=H100)
    assert time_error(replace(JOB, profile=profile))[0] > 3 * UNSEEN
    assert "by a factor of 2.5" in caplog.text


@pytest.mark.parametrize(("nccl", "factor"), [(False, 2.5), (True, 4), (False, 1.1)])
def test_calibrating_again_on_the_same_log_does_not_narrow_the_range(write, tmp_path, nccl, factor):
    log, saved, ranges = write(nccl * nccl_text() + steps(factor)), None, []
    for _ in range(3):
        calibrate(log, device=H100, profile=saved).save(saved := tmp_path / "cluster.json")
        ranges.append(time_error(replace(JOB, profile=saved))[0])
    assert ranges == pytest.approx([ranges[0]] * 3, abs=0.002)


def test_three_layouts_narrow_a_range_that_one_has_widened(write):
    doubted = replace(JOB, profile=calibrate(write(steps(2.5)), device=H100))
    logs = [write(steps(2.5, micro_batch_size=size), f"{size}.log") for size in (1, 2, 4)]
    explained = replace(JOB, profile=calibrate(*logs, device=H100, profile=doubted.profile))
    assert time_error(explained)[0] < UNSEEN < time_error(doubted)[0]


def test_a_run_within_the_range_narrows_it(write, caplog):
    profile = calibrate(write(steps(1.1)), device=H100)
    assert time_error(replace(JOB, profile=profile))[0] < UNSEEN and "cannot say why" not in caplog.text


def test_no_profile_is_offered_for_a_speed_above_the_devices_peak(write):
    assert kinds(diagnose(write(steps(0.7)), device=H100))[0] == "fast"
    found = cli("diagnose", write(steps(0.25)), "--device", H100, "--json").json
    assert (found["findings"][0]["kind"], found["calibrate_command"]) == ("impossible", None)
    assert kinds(diagnose(write(steps(0.45, fp8="hybrid")), device=H100))[0] == "fast"


def test_a_better_layout_names_the_switches_that_its_time_rests_on(write):
    found = diagnose(write(steps(1, tp_comm_overlap=False, seq_length=4096)), device=H100)
    assert "tp_overlap=on" in next(each.message for each in found.findings if each.kind == "layout")
