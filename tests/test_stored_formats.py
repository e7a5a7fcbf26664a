"""Files that released versions wrote must keep opening. Add a sample for a new version; never edit one."""

import json
import shutil
import subprocess
import sys

import pytest

from hf_dist_npu._checks.expected import expect
from public_json import ROOT, SAMPLES, ask, paths, run, watch

JOB = ["--model", ROOT / "examples/config.json", "--devices", 2, "--global-batch", 16, "--seq-len", 64]
RESTORE = """
import sys, torch, hf_runtime
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "tokens": 0}
assert hf_runtime.Checkpointer(sys.argv[1]).restore(state) == 3
assert model.weight.tolist() == [[1.5, -2.0]]
assert optimizer.state[model.weight]["step"] == 1
assert state["tokens"] == 4096
assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(7)))
"""
LIFE_STATE = "import hf_runtime; print(hf_runtime.get_whole_life_state())"


@pytest.fixture
def samples(tmp_path, monkeypatch):
    """A copy, as the working folder."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))
    return tmp_path / "samples"


def best_step_time_s(*flags):
    return ask("hf-autosettings", "search", *JOB, "--pp", 1, *flags)["layouts"][0]["step_time_s"]


def test_a_job_state_shows_its_history_and_carries_on(samples):
    status = ask("hf-runtime", "status", "--state-dir", "job-state-1")
    assert [attempt["outcome"] for attempt in status["attempts"]] == ["suspended", "finished"]
    assert status["last_checkpoint"]["step"] == 3
    assert (
        run("hf-runtime", "run", "--state-dir", "job-state-1", "--", sys.executable, "-c", LIFE_STATE)
        == "5\n"
    )


def test_a_step_that_was_named_does_not_win_again(samples):
    from hf_runtime._trainers.resume import Named, Resume, Saved, Search

    root = samples / "named-1"
    resume = Resume(Search(root, True, [Saved(root / "8", 8, lambda: None)], had_whole=True), exact=True)
    resume.consider(Named(str(root), "--load out --ckpt-step 3"))
    assert resume.start == str(root / "8")
    resume.consider(Named(str(root), "--load out --ckpt-step 4"))
    assert resume.start == str(root)


def test_a_life_state_is_read(samples, monkeypatch):
    monkeypatch.setenv("HF_RUNTIME_BACKEND", "signals")
    monkeypatch.setenv("HF_RUNTIME_STATE_DIR", "life-state-1")
    assert subprocess.check_output([sys.executable, "-c", LIFE_STATE]) == b"5\n"


@pytest.mark.parametrize("sample", ["checkpoint-1", "checkpoint-2", "checkpoint-3"])
def test_a_checkpoint_restores_weights_optimizer_values_and_random_state(samples, sample):
    subprocess.run([sys.executable, "-c", RESTORE, sample], check=True)


def test_a_new_failure_report_suits_a_reader_of_the_old_one(samples):
    script = "import os, signal\nif os.environ['RANK'] == '1':\n    raise ValueError('the loss is NaN')\nsignal.pause()"
    (samples / "fail.py").write_text(script)
    run("hf-spawn", "--nproc-per-node", 2, "--no-preload", "--log-dir", "logs", "fail.py", statuses=(1,))
    old, new = (json.loads((samples / name).read_text()) for name in ("failure-1.json", "logs/failure.json"))
    assert set(paths(old)) <= set(paths(new))
    assert (new["version"], new["stopped_ranks"]) == (old["version"], old["stopped_ranks"])
    for key, value in old["first_cause"].items():
        if key in ("host", "pid", "time", "traceback"):
            assert type(new["first_cause"][key]) is type(value)
        else:
            assert new["first_cause"][key] == value


def test_a_trials_table_gives_its_measurements(samples):
    runs = ask("hf-autosettings", "predict", "trials-1/trials.csv")["runs"]
    assert len(runs) == 3
    assert all(float(each["step_time_s"]) > 0 < each["predicted_step_time_s"] for each in runs)


def test_a_network_benchmark_sets_the_link_constants(samples):
    def link_latency_s(*flags):
        run("hf-autosettings", "calibrate", "trials-1/trials.csv", "--output", "new.json", *flags)
        return json.loads((samples / "new.json").read_text())["devices"]["cpu"].get("link_latency_s")

    results = json.loads((samples / "bench-1.json").read_text())["results"]
    small = [each["latency_s"] for each in results if each["size_bytes"] <= 2048]
    assert min(small) / 2 <= link_latency_s("--network", "bench-1.json") <= max(small)
    assert link_latency_s("--network", "bench-1.json") != link_latency_s()


def test_a_runs_table_with_optional_dimensions_is_predicted(samples):
    (row,) = ask("hf-autosettings", "predict", "runs-2.csv")["runs"]
    assert (row["predicted_fits"], row["predicted_note"]) == (1, "")


def test_a_runs_table_states_its_loss_or_means_the_one_that_works_in_place(samples):
    stated, blank = ask("hf-autosettings", "predict", "runs-3.csv")["runs"]
    assert stated["predicted_peak_allocated_gib"] > blank["predicted_peak_allocated_gib"] + 1


def test_a_runs_table_states_how_it_fine_tunes(samples):
    quantised, plain = ask("hf-autosettings", "predict", "runs-4.csv")["runs"]
    assert quantised["predicted_peak_allocated_gib"] < plain["predicted_peak_allocated_gib"] - 9


@pytest.mark.parametrize("file", ["profile-1.json", "profile-2.json", "profile-3.json"])
def test_a_profile_changes_the_prediction(samples, file):
    assert best_step_time_s("--device", "cpu", "--profile", file) != best_step_time_s("--device", "cpu")


def test_a_device_file_is_planned_for(samples):
    plan = ask("hf-autosettings", "search", *JOB, "--device", "device-1.json")
    assert (plan["device"], plan["framework"]) == ("example-npu", "mindspeed")
    assert 55 < plan["layouts"][0]["headroom_gib"] < 62


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("job-state-1/state.json", ["hf-runtime", "status", "--state-dir", "job-state-1"]),
        (
            "profile-1.json",
            ["hf-autosettings", "predict", "trials-1/trials.csv", "--profile", "profile-1.json"],
        ),
        ("doctor-1.json", ["hf-dist-npu", "doctor", "--baseline", "doctor-1.json"]),
        ("device-1.json", ["hf-autosettings", "search", *JOB, "--device", "device-1.json"]),
        (
            "bench-1.json",
            [
                "hf-autosettings",
                "calibrate",
                "trials-1/trials.csv",
                "--output",
                "new.json",
                "--network",
                "bench-1.json",
            ],
        ),
    ],
)
def test_a_version_from_the_future_is_refused(samples, file, command):
    (samples / file).write_text(json.dumps(json.loads((samples / file).read_text()) | {"version": 99}))
    run(*command, statuses=(2,))


def test_a_doctors_report_serves_as_a_baseline(samples):
    old, expected = (
        json.loads((samples / "doctor-1.json").read_text()),
        expect(None, samples / "doctor-1.json", None),
    )
    assert (expected.backend, expected.between_nodes_gb_s) == ("gloo", None)
    assert expected.within_node_gb_s == max(link["bandwidth_gb_s"] for link in old["links"])


def test_a_history_is_reported_and_carries_on(samples):
    before = watch("report", "history-1")
    assert [(each["kind"], each["rank"]) for each in before["incidents"]] == [
        ("exception", 1),
        ("suspend", None),
    ]
    assert (before["steps"], [each["rank"] for each in before["stragglers"]]) == (60, [0])
    (samples / "more.py").write_text("import hf_spawn; hf_spawn.progress(61)")
    run("hf-spawn", "--no-preload", "--log-dir", "history-1", "more.py")
    assert watch("report", "history-1")["steps"] == 61
