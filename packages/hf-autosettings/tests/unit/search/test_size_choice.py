from contextlib import suppress
from dataclasses import replace

import pytest

from hf_autosettings import Budget, Failures, InputError, PlanningError, choose_size, search
from plan_kit import H100, cli, llama_job

SMALL = llama_job("llama-3.1-8b", devices=8, global_batch=24, seq_len=4096)
PINS = {"cp": 1, "vpp": 1, "pp": [1, 2, 4]}  # So 768 devices are the most that can share a step.
BUDGET = Budget(tokens=1e11, price_per_device_hour=2)
JOB = ["search", "--model", "llama-3.1-8b", "--global-batch", 64, "--seq-len", 4096, "--tokens", "100B"]


@pytest.fixture(scope="module")
def every_size():
    found = {}
    for devices in (1, 2, 4, *range(8, 776, 8)):
        with suppress(InputError):
            for best in search(replace(SMALL, devices=devices), top=1, **PINS).layouts:
                found[devices] = best
    return found


def figures_of(every_size, failures):
    return {
        devices: failures.figures(replace(SMALL, devices=devices), best, BUDGET)["disk"]
        if failures
        else BUDGET.figures(best)
        for devices, best in every_size.items()
    }


@pytest.mark.parametrize("failures", [None, Failures(500)])
def test_a_deadline_gets_the_fewest_devices_that_meet_it(every_size, failures):
    figures = figures_of(every_size, failures)
    for deadline in sorted(each["days"] * 1.001 for each in figures.values())[::2]:
        plan = choose_size(SMALL, BUDGET, deadline_days=deadline, failures=failures, **PINS)
        assert plan.job.devices == min(count for count, each in figures.items() if each["days"] <= deadline)
        assert plan.layouts[0] == every_size[plan.job.devices]


@pytest.mark.parametrize("failures", [None, Failures(500)])
def test_a_cost_gets_the_quickest_run_within_it(every_size, failures):
    figures = figures_of(every_size, failures)
    for cost in sorted(each["cost"] * 1.001 for each in figures.values())[::3]:
        plan = choose_size(SMALL, BUDGET, max_cost=cost, failures=failures, **PINS)
        assert figures[plan.job.devices]["days"] == min(
            each["days"] for each in figures.values() if each["cost"] <= cost
        )


def test_limits_out_of_reach_name_the_nearest():
    with pytest.raises(PlanningError, match=r"ends within 0.01 days\. .* \d+ devices come nearest"):
        choose_size(SMALL, BUDGET, deadline_days=0.01, **PINS)
    result = cli(*JOB, "--device", H100, "--max-cost", 5, "--price-per-device-hour", 2, "--json")
    assert (result.status, result.json["layouts"], "come nearest" in result.prose) == (1, [], True)


def test_the_answer_is_a_search_on_the_chosen_count():
    chosen = cli(*JOB, "--device", H100, "--deadline-days", 5, "--json").json
    plain = cli(*JOB, "--device", H100, "--devices", chosen["devices"], "--json").json
    assert chosen["notes"].pop(0).startswith(f"{chosen['devices']} x {H100} are the fewest")
    assert chosen == plain
    assert chosen["layouts"][0]["days"] <= 5


@pytest.mark.parametrize(("prices", "cheapest"), [("2,1.9", H100), ("2,0.2", "a100-sxm-80gb")])
def test_of_two_device_types_the_cheaper_is_named(prices, cheapest):
    flags = [
        *JOB,
        "--device",
        f"{H100},a100-sxm-80gb",
        "--deadline-days",
        9,
        "--price-per-device-hour",
        prices,
    ]
    document = cli(*flags, "--json").json
    assert document["cheapest"]["device"] == cheapest
    assert min(document["sizes"], key=lambda size: size["layouts"][0]["cost"])["device"] == cheapest
    assert f"{cheapest} is cheapest" in cli(*flags).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--deadline-days", 5, "--devices", 8], "does not go with --devices"),
        (["--deadline-days", 5, "--type", "mixed"], "does not go with --type"),
        (["--deadline-days", 0], "deadline"),
        (["--deadline-days", "nan"], "deadline"),
        (["--max-cost", 1000], "--price-per-device-hour"),
        (["--devices", 8, "--price-per-device-hour", "2,5"], "a point as the decimal mark"),
        (["--devices", 8, "--restart-time", 5], "--device-mtbf-hours"),
    ],
)
def test_flags_that_make_no_question_are_refused(flags, message):
    result = cli(*JOB, "--device", H100, *flags)
    assert (result.status, message in result.err) == (2, True), result.err


TIGHT = ["search", "--model", "llama-3.1-70b", "--global-batch", 64, "--seq-len", 4096, "--tokens", "10B"]


def test_types_are_compared_at_their_cheapest_count_not_their_fewest():
    flags = [*TIGHT, "--device", f"{H100},a100-sxm-80gb", "--price-per-device-hour", "2.5,1.1", "--json"]
    chosen = cli(*flags, "--deadline-days", 60).json
    listed = cli(*flags, "--devices", "16,24,32,40,48,56,64").json
    assert chosen["cheapest"] == listed["cheapest"]
    assert chosen["cheapest"]["devices"] > 16


@pytest.mark.parametrize(
    ("limit", "is_more"), [(["--deadline-days", 60], True), (["--max-cost", "20k"], False)]
)
def test_a_cheaper_count_is_mentioned(limit, is_more):
    squeezed = [*TIGHT, "--device", "a100", "--fused-loss", "ce-in-place", "--min-free-gib", 0]
    answer = cli(*squeezed, "--price-per-device-hour", 1.1, *limit, "--json").json
    count, _, said = answer["notes"][1].partition(" x a100-sxm-80gb ")
    assert said.startswith("would cost less")
    assert (int(count) > answer["devices"]) == is_more


def test_a_list_of_sizes_warns_of_each_tight_fit():
    flags = [*TIGHT, "--device", H100, "--devices", "24,32,128", "--min-free-gib", 0]
    shown = " ".join(cli(*flags).out.split())
    sizes = cli(*flags, "--json").json["sizes"]
    tight = {size["devices"]: size["layouts"][0]["headroom_gib"] < 0.04 * 79.1 for size in sizes}
    assert any(tight.values())
    assert {count: f"{count} x {H100}: Under" in shown for count in tight} == tight


def test_a_script_is_told_to_change_its_count(tmp_path):
    script = tmp_path / "pretrain.sh"
    script.write_text(cli(*JOB, "--device", H100, "--devices", 8, "--emit", "megatron").out)
    flags = ["--from-script", script, "--device", H100, "--tokens", "100B", "--deadline-days", 4, "--json"]
    answer = cli("search", *flags).json
    assert answer["changes"][0] == f"run on {answer['devices']} devices in place of 8"
    assert any(note.startswith("Your script has 8 devices") for note in answer["notes"])


def test_under_a_cost_limit_each_figure_says_whether_it_is_time_or_cost():
    types = ["--device", f"{H100},a100", "--price-per-device-hour", "2.8,1", "--pp", 1, "--cp", 1]
    said = " ".join(cli(*JOB, *types, "--max-cost", 9000).prose.split())
    assert "% less time than" in said and " days and a cost of " in said
