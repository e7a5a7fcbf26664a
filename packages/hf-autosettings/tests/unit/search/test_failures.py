import random

import pytest

from hf_autosettings import Budget, Failures, InputError, search
from hf_autosettings._search.failures import best_saving, stretch
from plan_kit import H100, cli, llama_job

JOB = ["--model", "llama-3.1-70b", "--device", H100, "--global-batch", 512, "--seq-len", 8192]


def simulated_s(rng, steps, step_s, every, save_s, recovery_s, mtbf_s):
    """A run's wall time. Failures strike steps, saves and recoveries alike."""
    now, saved, failure, is_down = 0.0, 0, rng.expovariate(1 / mtbf_s), False
    while saved < steps:
        end = now + (recovery_s if is_down else every * step_s + save_s)
        if failure < end:
            now, failure, is_down = failure, failure + rng.expovariate(1 / mtbf_s), True
        else:
            now, saved, is_down = end, saved + (0 if is_down else every), False
    return now


@pytest.mark.parametrize("devices", [64, 1024, 16384])
@pytest.mark.parametrize("way", ["disk", "snapshots"])
def test_the_days_are_those_of_a_simulated_run(devices, way):
    job = llama_job(devices=devices, global_batch=max(devices // 4, 512))
    best, failures = (
        search(job, top=1).layouts[0],
        Failures(device_mtbf_hours=devices * 20**0.5 / devices**0.25),
    )
    steps = round(3000 * failures.device_mtbf_hours * 3600 / devices / best.step_time_s)
    figures = failures.figures(job, best, Budget(steps * job.global_batch * job.seq_len))
    ours = figures[way]
    wall_s = simulated_s(
        random.Random(devices),
        steps,
        best.step_time_s,
        *(ours[name] for name in ("interval_steps", "save_s", "recovery_s")),
        figures["job_mtbf_hours"] * 3600,
    )
    assert ours["lost_share"] > 0.05
    assert ours["days"] == pytest.approx(wall_s / 86400, rel=0.02)
    assert ours["lost_share"] == pytest.approx(1 - steps * best.step_time_s / wall_s, rel=0.06)


def test_no_other_interval_loses_less():
    rng = random.Random(0)
    for _ in range(300):
        step_s, save_s, recovery_s = (10 ** rng.uniform(-1.5, 3) for _ in range(3))
        mtbf_s = 10 ** rng.uniform(2.5, 8)
        steps = best_saving(step_s, save_s, recovery_s, mtbf_s).interval_steps
        ours, *others = (
            stretch(max(count, 1) * step_s, save_s, recovery_s, mtbf_s)
            for count in (steps, steps - 1, steps + 1, steps // 2, steps * 2, 1)
        )
        assert ours <= min(others) * (1 + 1e-12)


def test_rare_failures_give_youngs_interval():
    assert best_saving(1, 50, 300, 1e8).interval_s == pytest.approx((2 * 50 * 1e8) ** 0.5, rel=1e-3)


def test_a_checkpoint_has_weights_a_master_copy_and_two_moments_whatever_the_layout():
    job = llama_job()
    for pins in ({}, {"tp": 8, "pp": 8, "zero": 0}, {"zero": 3}):
        figures = Failures(50_000).figures(job, search(job, **pins).layouts[0])
        assert figures["checkpoint_gb"] == pytest.approx(14 * job.model.parameters / 1e9)
        assert figures["snapshot_gb_per_device"] >= figures["checkpoint_gb"] / 64


def test_the_command_line_gives_both_ways_and_says_what_it_assumed():
    flags = ["search", *JOB, "--devices", 512, "--tokens", "2T", "--device-mtbf-hours", 20_000]
    best, shown = cli(*flags, "--json").json["layouts"][0], cli(*flags).out
    disk, snapshots = best["failures"]["disk"], best["failures"]["snapshots"]
    assert best["days"] < snapshots["days"] < disk["days"]
    assert f"{disk['interval_steps']:,} steps" in shown
    assert "assumes 300 s" in shown
    faster = cli(*flags, "--storage-gb-s", 100, "--restart-time", 10, "--json").json["layouts"][0]["failures"]
    assert faster["disk"]["recovery_s"] == pytest.approx(10 + disk["save_s"] / 10)


@pytest.mark.parametrize("hours", [0, -1, float("nan"), float("inf"), "often"])
def test_a_rate_must_be_a_positive_number(hours):
    with pytest.raises(InputError, match="device_mtbf_hours"):
        Failures(hours)


def test_a_job_that_would_never_end_says_so():
    result = cli("search", *JOB, "--devices", 64, "--device-mtbf-hours", 0.1)
    assert (result.status, "would never end" in result.err) == (2, True)
