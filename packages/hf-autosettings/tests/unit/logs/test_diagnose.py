"""Logs in the frameworks' own formats, whose step times come from the cost model with a fault put in."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hf_autosettings import InputError, Layout, calibrate, diagnose, load_model, validate
from hf_autosettings._logs.log import read_log
from hf_autosettings._logs.shape import irregularities
from log_kit import JOB, LAYOUT, kinds, megatron_text, predicted, titan_text
from plan_kit import H100, cli


def test_a_run_as_fast_as_predicted_has_nothing_amiss(write):
    healthy = predicted()
    found = diagnose(
        write(megatron_text([1.05 * healthy.step_time_s] * 20, healthy.peak_allocated_gib)), device=H100
    )
    assert (found.layout, found.predicted_step_time_s) == (LAYOUT, pytest.approx(healthy.step_time_s))
    assert found.measured_step_time_s == pytest.approx(1.05 * healthy.step_time_s, rel=1e-4)
    assert set(kinds(found)) <= {"next"} and "within the model's error" in found.verdict


def test_a_slow_network_is_named_with_its_speed(write):
    slow_s = predicted(replace(JOB, node_network_gbps=100)).step_time_s
    document = cli("diagnose", write(megatron_text([slow_s] * 20)), "--device", H100, "--json").json
    slow, first, *_, last = document["findings"]
    assert (slow["kind"], first["kind"], last["kind"]) == ("slow", "network", "next")
    assert "3.1% of its speed" in first["message"] and "bench" in last["message"]


def test_one_node_is_never_said_to_have_a_slow_network(write):
    found = diagnose(write(megatron_text([40] * 20, world_size=8)), device=H100)
    assert "slow" in kinds(found) and "network" not in kinds(found)


def test_recompute_that_the_arguments_do_not_show_is_named_if_the_memory_agrees(write):
    hidden = predicted(recompute="full")
    agrees, differs = (
        kinds(diagnose(write(megatron_text([hidden.step_time_s] * 20, each.peak_allocated_gib)), device=H100))
        for each in (hidden, predicted())
    )
    assert agrees[:2] == ["slow", "recompute"] and "memory" in agrees and "recompute" not in differs


def test_a_run_that_is_slow_by_its_own_arguments_is_told_which(write):
    text = megatron_text([predicted(recompute="full").step_time_s] * 20, recompute_granularity="full")
    layout, next_step = diagnose(write(text), device=H100).findings
    assert (
        layout.kind == "layout"
        and "Recompute takes 2" in layout.message
        and "recompute=none" in layout.message
        and next_step.kind == "next"
    )
    unfused = diagnose(write(megatron_text([30] * 20, attention_backend="AttnBackend.unfused")), device=H100)
    assert any(each.kind == "kernel" and "attention unfused" in each.message for each in unfused.findings)


def test_only_the_last_attempt_and_the_full_batch_count(write):
    log = read_log(
        write(megatron_text([50] * 30) + megatron_text([2] * 4 + [9, 7] + [7] * 9, batches=[32] * 5))
    )
    assert log.times_s.tolist() == [7] * 10 and "5 logged steps are left out" in log.setup.notes[-1]


def test_a_log_that_ends_out_of_memory_gets_a_layout_that_fits(write):
    text = (
        megatron_text([], micro_batch_size=8).rpartition(" [2026")[0]
        + "torch.OutOfMemoryError: CUDA out of memory.\n"
    )
    found = diagnose(write(text), device=H100)
    assert (found.measured_step_time_s, kinds(found)) == (None, ["memory", "next"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (megatron_text([]).rpartition(" [2026")[0], "has no step time"),
        (megatron_text([7] * 9).partition("end of arguments")[2], "does not say what ran"),
        (megatron_text([]), "only the first step's time"),
        ("", "does not say what ran"),
    ],
    ids=["no steps", "no arguments", "warm-up", "empty"],
)
def test_a_log_that_lacks_a_part_says_which(write, text, message):
    result = cli("diagnose", write(text), "--device", H100)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_running_out_where_it_should_fit_is_not_answered_with_a_fuller_layout(write):
    found = diagnose(
        write(megatron_text([7] * 9) + "torch.OutOfMemoryError: CUDA out of memory.\n"), device=H100
    )
    assert "what else takes memory" in found.findings[-1].message and "layout" not in [
        f.kind for f in found.findings
    ]


def test_a_restart_shows_by_its_step_numbers_and_a_fresh_one_does_not_hide_the_last(write):
    slow, healthy = megatron_text([20] * 30), megatron_text([7] * 12)
    assert read_log(write(slow + healthy.partition("end of arguments")[2])).step_time_s == 7
    log = read_log(write(slow + megatron_text([])))
    assert log.step_time_s == 20 and "2 attempts, and the steps are those of number 1" in log.setup.notes[-2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("9.1E+00", "nan", 3), "not a number in 3"),
        (
            lambda text: text + "[rank3]: Watchdog caught collective operation timeout\n",
            "ends in an error: Watchdog",
        ),
        (lambda text: text + "    save-checkpoint ........: (69000.0, 70000.0)\n", "Saves take 50%"),
    ],
)
def test_what_the_log_itself_reports_is_passed_on(write, change, message):
    text = megatron_text([7] * 9, main_params_dtype="torch.float32", tensor_parallel_num_weight_shards=2)
    quiet, log = read_log(write(text)), read_log(write(change(text)))
    assert (quiet.troubles, quiet.setup.notes) == ((), ()) and message in log.troubles[0].message


def test_a_torchtitan_log_states_its_model_and_layout(write):
    more = ["Compiling each TransformerBlock with torch.compile", "Float8 tensorwise scaled training active"]
    log = read_log(
        write(titan_text([100] * 3, more=["Async TP is enabled"]) + titan_text([8192] * 9, more=more))
    )
    assert log.setup.model == load_model("llama-3.1-8b")
    assert (log.step_time_s, log.reserved_gib, log.setup.devices) == (64 / 16, 52.1, 16)
    mesh = {"tp": 2, "dp": 8, "zero": 3, "zero_group": 4, "micro_batch": 4, "sequence_parallel": True}
    assert log.setup.layout == Layout(
        **mesh, recompute="selective", dtype="fp8", fp8_recipe="tensorwise", compile=True
    )

    more = ["Using pipeline schedule ZBVZeroBubble with 4 microbatches and 4 stages."]
    piped = read_log(
        write(titan_text([8192], "pp=2, dp_replicate=1, dp_shard=8, cp=1, tp=1, ep=1, etp=1", more))
    )
    assert (piped.setup.layout.schedule, piped.setup.layout.vpp, piped.setup.layout.micro_batch) == (
        "zb-v",
        2,
        1,
    )
    eager = diagnose(write(titan_text([2000] * 9)), device=H100).findings
    assert eager[0].kind == "slow" and any("fused_norm off, compile off" in each.message for each in eager)
    named = write(titan_text([2000] * 9, more=["CUDA capacity: NVIDIA A100-SXM4-80GB with 79.15GiB memory"]))
    assert [
        "Check --device" in " ".join(diagnose(named, device=d).notes) for d in (H100, "a100-sxm-80gb")
    ] == [True, False]
    with pytest.raises(InputError, match="Give --model"):
        read_log(write(titan_text([8192]).replace("llama3", "qwen3")))


def test_calibrate_and_validate_take_logs(write):
    sizes = {size: 1.4 * predicted(micro_batch=size).step_time_s for size in (1, 2)}
    logs = [write(megatron_text([s] * 9, micro_batch_size=size), f"{size}.log") for size, s in sizes.items()]
    assert [each.time_error for each in validate(*logs, device=H100)] == pytest.approx(
        [1 - 1 / 1.4] * 2, rel=1e-3
    )
    assert all(
        each.time_error < 0.05 for each in validate(*logs, device=H100, profile=calibrate(*logs, device=H100))
    )
    assert "Give --device" in cli("validate", logs[0]).err
    over_network = cli("validate", logs[0], "--device", H100, "--devices-per-node", 1, "--json").json
    assert over_network["tables"][0]["time_error"] != pytest.approx(1 - 1 / 1.4, abs=0.02)


SHAPES = {
    "steady": (lambda step, count: 1, []),
    "periodic": (lambda step, count: 3 if step % 10 == 5 else 1, ["every 10 steps"]),
    "climbing": (lambda step, count: 1 + 0.4 * step / count, ["gradually"]),
    "jump": (lambda step, count: 1.5 if step > count // 2 else 1, ["at once"]),
    "passing": (lambda step, count: 2 if 0.35 < step / count < 0.75 else 1, ["Between steps"]),
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_shape_of_noisy_step_times(name):
    factor, phrases = SHAPES[name]
    for seed in range(100):
        draw = random.Random(seed)
        steps = np.arange(draw.choice([40, 100, 1000]))
        times_s = np.array([factor(step, len(steps)) * draw.gauss(5, 0.1) for step in steps])
        found = list(irregularities(steps, times_s))
        assert [phrase in each.message for phrase, each in zip(phrases, found, strict=True)] == [True] * len(
            phrases
        ), seed
