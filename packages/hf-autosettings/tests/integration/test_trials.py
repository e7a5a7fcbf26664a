import argparse
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hf_autosettings import (
    AutoSettings,
    InputError,
    Job,
    Layout,
    PlanningError,
    Trials,
    add_arguments,
    measure_profile,
    measured_search,
    predict,
    search,
)
from hf_autosettings._logs.readings import Readings
from hf_autosettings._trials.command import launch_of
from hf_autosettings._trials.runner import Runner
from plan_kit import H100, TINY, cli, read_rows

pytest.importorskip("hf_spawn")
psutil = pytest.importorskip("psutil")

PLAIN = {"tp": 1, "pp": 1, "zero": 0, "recompute": "none"}
# Stands in for a training script where a test is about the search. Its behaviour depends on the micro-batch.
SCRIPT = """
import json, os, signal, subprocess, sys, time
size, plan = os.environ["HF_AUTOSETTINGS_MICRO_BATCH"], json.load(open("behaviour"))
what = plan.get(size, 1.0)
print(size, os.getpid(), file=open("started", "a"), flush=True)
if what == "oom":
    bytearray(2**60)
if what == "crash":
    os.kill(os.getpid(), signal.SIGSEGV)
if what == "hang":
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print(size, child.pid, file=open("started", "a"), flush=True)
    time.sleep(600)
if what != "mute":
    for step, factor in enumerate([50, 9, 1.0, 1.1, 0.9, 1.0, 1.0]):
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            print(json.dumps({"step_time_s": what * factor, "peak_allocated_gib": 1.5}))
        time.sleep(600 if what > 90 and step == 3 else 0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("config.json").write_text(json.dumps(TINY))
    behave()


def behave(**by_micro_batch):
    Path("behaviour").write_text(
        json.dumps({name.lstrip("mb"): what for name, what in by_micro_batch.items()})
    )


def job(devices=1, model=TINY, **changes):
    return Job(model, device="cpu", devices=devices, **{"global_batch": 32, "seq_len": 32, **changes})


def started():
    return (
        [tuple(map(int, line.split())) for line in Path("started").read_text().splitlines()]
        if Path("started").exists()
        else []
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive():
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for _, pid in started() if runs(pid)]


def command(*more, devices=1):
    flags = (
        f"search --model config.json --device cpu --devices {devices} --global-batch 32 --seq-len 32 --json"
    )
    flags += " --tp 1 --pp 1 --zero 0 --recompute none --micro-batch 1,2,4 --type black"
    return [sys.executable, "-m", "hf_autosettings", *flags.split(), *more, "--", "train.py"]


def test_mixed_measures_five_and_returns_the_three_fastest_without_warm_up():
    behave(mb2=0.8, mb4=0.9)
    plan = measured_search(job(), Trials(["train.py"]), **PLAIN)
    assert sorted(size for size, _ in started()) == sorted(
        each.layout.micro_batch for each in search(job(), top=5, **PLAIN).layouts
    )
    assert [(each.step_time_s, each.measured, each.peak_allocated_gib) for each in plan.layouts] == [
        (seconds, True, 1.5) for seconds in (0.8, 0.9, 1.0)
    ]
    assert plan.layouts[0].step_time_range_s == pytest.approx((0.72, 0.88))
    assert len(predict("autosettings/trials.csv")) == plan.trials == 5


def test_each_way_to_fail_is_recorded_and_leaves_nothing_running():
    behave(mb16="oom", mb8="crash", mb4="hang", mb2="mute", mb1=100.0)
    # The limit includes the launcher's import of torch, which takes up to 8 s beside other tests.
    plan = measured_search(job(), Trials(["train.py"], hang_timeout_s=24), type="black", **PLAIN)
    rows = {int(row["micro_batch"]): row for row in read_rows("autosettings/trials.csv")}
    assert {size: row["status"] for size, row in rows.items()} == {
        32: "ok",
        16: "oom",
        8: "failed",
        4: "hang",
        2: "failed",
        1: "ok",
    }
    assert rows[1]["stopped_early"] == "1"
    assert "SIGSEGV" in rows[8]["message"]
    assert [each.layout.micro_batch for each in plan.layouts] == [32, 1]
    assert alive() == []


def test_limits_stop_the_search_and_the_rest_is_marked_as_predicted():
    plan = measured_search(job(), Trials(["train.py"], max_trials=1), type="black", **PLAIN)
    assert [each.measured for each in plan.layouts] == [True, False, False]
    behave(mb16="hang")
    plan = measured_search(job(), Trials(["train.py"], budget_s=2), type="black", **PLAIN)
    assert (plan.trials, plan.notes) == (1, ("The search stopped at its budget of 2 s.",))
    assert alive() == []


def test_a_killed_search_resumes_without_repeating_a_trial():
    behave(mb2="hang")
    with subprocess.Popen(command()) as first:
        wait_until(lambda: len(started()) == 3)
        assert "another search" in cli(*command()[3:]).err
        first.kill()
    wait_until(lambda: not alive())
    behave()
    result = json.loads(subprocess.check_output(command()))
    assert [size for size, _ in started()] == [4, 2, 2, 2, 1]
    assert [each["measured"] for each in result["layouts"]] == [True] * 3


def test_a_changed_model_command_or_script_never_reuses_a_trial():
    def runs_again(model=TINY, words=()):
        before = len(started())
        measured_search(job(model=model), Trials(["train.py", *words]), micro_batch=1, **PLAIN)
        return len(started()) > before

    assert [
        runs_again(),
        runs_again(),
        runs_again({**TINY, "vocab_size": 512}),
        runs_again(words=["--new"]),
    ] == [1, 0, 1, 1]
    Path("train.py").write_text(SCRIPT + "# edited")
    assert runs_again()


def test_a_trial_cannot_suspend_the_job_that_the_search_runs_in(monkeypatch):
    monkeypatch.setenv("HF_RUNTIME_BACKEND", "slurm")
    Path("train.py").write_text(f"import os\nassert os.environ['HF_RUNTIME_BACKEND'] == 'none'{SCRIPT}")
    assert Runner(Trials(["train.py"])).run(job(), Layout()).status == "ok"


def test_a_profile_rests_only_on_trials_of_the_present_command():
    def profile():
        return measure_profile(job(), Trials(["train.py"], max_trials=1))

    def step_time_s(fitted):
        return search(job(profile=fitted)).layouts[0].step_time_s

    Path("train.py").write_text(SCRIPT.replace("plan.get(size, 1.0)", "5.0"))
    profile()
    Path("train.py").write_text(SCRIPT.replace("plan.get(size, 1.0)", "0.05"))
    beside_older = profile()
    shutil.rmtree("autosettings")
    assert step_time_s(beside_older) == pytest.approx(step_time_s(profile()))
    Path("train.py").write_text("raise ValueError")
    with pytest.raises(PlanningError, match="no trial gave a step time"):
        profile()


def two_nodes():
    pytest.importorskip("torch")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--nnodes=2", f"--master-port={port}"]
    return [
        subprocess.Popen(command(*flags, f"--node-rank={rank}", devices=2), stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]


def test_two_nodes_search_together_though_only_the_last_rank_reports():
    behave(mb2=0.7)
    first, second = two_nodes()
    best = json.loads(first.communicate()[0])["layouts"][0]
    second.communicate()
    assert (first.returncode, second.returncode, best["micro_batch"], best["step_time_s"]) == (0, 0, 2, 0.7)
    assert len(started()) == 6


def test_losing_a_node_ends_the_search_with_its_results_kept():
    behave(mb2="hang")
    first, second = two_nodes()
    wait_until(lambda: len(started()) == 6)
    second.kill()
    second.communicate()
    result = json.loads(first.communicate()[0])
    assert [each["measured"] for each in result["layouts"]] == [True, False, False]
    assert "a node of the search was lost" in result["notes"][0]
    assert [row["status"] for row in read_rows("autosettings/trials.csv")] == ["ok"]
    wait_until(lambda: not alive())


def test_a_layout_that_the_trainer_cannot_run_is_reported_as_such():
    pytest.importorskip("torch")
    outcome = Runner(Trials()).run(job(2), Layout(cp=2, dtype="fp32", dp_overlap=False))
    assert (outcome.status, outcome.message) == ("unsupported", "torch runs only cp 1")
    with pytest.raises(InputError, match="your own training command"):
        measured_search(job(framework="megatron"))


def test_the_layout_reaches_a_command_as_placeholders_or_flags_and_never_through_a_shell():
    layout, megatron = Layout(tp=2, micro_batch=4), job(2, framework="megatron")
    words = launch_of(
        megatron, layout, Trials(["train.py", "--mb={micro_batch}", "$(id) {x} ${tp}"])
    ).arguments
    assert words == ["train.py", "--mb=4", "$(id) {x} ${tp}"]
    old = ["train.py", "--sequence-parallel", "--tensor-model-parallel-size", "8", "--lr", "1"]
    words = launch_of(megatron, layout, Trials(old)).arguments
    assert words[:5] == ["train.py", "--lr", "1", "--tensor-model-parallel-size", "2"]
    assert "--sequence-parallel" not in words
    assert launch_of(megatron, layout, Trials(["torchrun", "train.py"])).starts_its_own_ranks


def test_megatron_and_torchtitan_log_lines_are_read():
    megatron, titan = Readings(), Readings()
    for line in (
        " [2025-01-01] iteration       3/     100 | consumed samples: 9 | elapsed time per iteration (ms): 1234.5 | lr: 1 |",
        "[Rank 0] (after 1 iterations) memory (MB) | allocated: 1.0 | max allocated: 2048.0 | reserved: 9 | max reserved: 9",
    ):
        megatron.read(line, 1)
    for line in (
        "\x1b[31mstep: 10  \x1b[32mloss:  9.1  grad_norm: 1  \x1b[36mmemory: 12.34GiB(15.60%)  \x1b[34mtps: 1,250  mfu: 1%",
        "\x1b[33mvalidate step: 11  loss: 9.1  memory: 70.00GiB(15.60%)  tps: 9,999",
    ):
        titan.read(line, 5000)
    assert (megatron.steps, megatron.allocated_gib) == ([[3, 1.2345]], 2.0)
    assert (titan.steps, titan.reserved_gib) == ([[10, 4.0]], 12.34)


def test_a_profile_measures_a_cut_down_model_and_the_links():
    pytest.importorskip("torch", minversion="2.7")
    pytest.importorskip("hf_dist_npu")
    deep = job(2, {**TINY, "num_hidden_layers": 24}, global_batch=4)
    measure_profile(deep, Trials(max_trials=2)).save("here.json")
    rows = read_rows("autosettings/trials.csv")
    assert [
        json.loads(Path("autosettings", row["model"]).read_text())["num_hidden_layers"] for row in rows
    ] == [2, 2]
    for row in predict("autosettings/trials.csv", profile="here.json"):
        assert row["predicted_step_time_s"] == pytest.approx(float(row["step_time_s"]), rel=1)
    assert Path("autosettings/links.json").exists()
    assert search(job(8, profile="here.json")).to_json()["validated"]


SIZES = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --vocab-size 256 --seq-length 32 --global-batch-size 8"


def test_a_megatron_script_tunes_itself():
    pytest.importorskip("torch", minversion="2.7")
    flags = f"{SIZES} --untie-embeddings-and-output-weights --auto-settings --auto-settings-type mixed --nproc-per-node 2"
    script = Path(__file__).parents[1] / "megatron_like.py"
    done = subprocess.run(
        [sys.executable, script, *flags.split(), "--auto-settings-device=cpu"], capture_output=True, text=True
    )
    best = json.loads(done.stdout)
    assert [(each["measured"], each["memory_measured"]) for each in best] == [(True, True)] * 3, done.stderr
    assert f"--micro-batch-size {best[0]['micro_batch']}" in done.stderr.partition("#1:")[2].splitlines()[0]
    assert {path.suffix for path in Path("autosettings").rglob("*.*")} <= {".csv", ".json", ".jsonl", ".log"}


def namespace(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("--master-port", type=int)  # One that the host program has already.
    for name in SIZES.split()[::2]:
        parser.add_argument(name, type=int)
    return add_arguments(parser).parse_args([*SIZES.split(), "--auto-settings-device", H100, *flags])


def test_a_white_search_plans_for_the_ranks_asked_for():
    best = AutoSettings().search(namespace("--auto-settings-ranks", "4", "--target-nnodes", "9"))
    assert [each.layout.tp * each.layout.pp * each.layout.cp * each.layout.dp for each in best] == [4] * 3
    args = namespace("--dist-train", "--auto-settings-model", "llava-1.5-7b", "--seq-length", "1024")
    assert {
        split.vision_devices + split.language_devices for split in AutoSettings().auto_setting_fun(args)
    } == {8}
    args.fp16 = True
    assert {split.language.layout.dtype for split in AutoSettings().auto_setting_fun(args)} == {"fp16"}
    smaller_nodes = namespace("--nproc-per-node", "4", "--auto-settings-ranks", "16")
    assert AutoSettings()._job(smaller_nodes)[0].devices_per_node == 4
    args.auto_settings_type = "grey"
    with pytest.raises(InputError, match="unknown --auto-settings-type"):
        AutoSettings().init(args)
