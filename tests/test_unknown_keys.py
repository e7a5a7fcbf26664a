"""A later release may add keys at any level of a stored format, and this one must read on as before."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hf_autosettings as planner
import hf_spawn
from hf_autosettings._trials.process import TrialProcess
from hf_dist_npu._checks.expected import expect
from hf_runtime._manager import state_file
from hf_runtime._trainers.resume import Named, Resume, Search
from public_json import SAMPLES, ask, run

NEW = {"later_text": "x", "later_number": 7, "later_null": None, "later_list": [1], "later_object": {"a": {}}}
TABLE = "trials-1/trials.csv"
MODEL = "trials-1/models/e72112bea0249335.json"
STATE = "job-state-1/state.json"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    """A copy, as the working folder."""
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "samples"))


def with_new_keys(value):
    if isinstance(value, dict):
        return {key: with_new_keys(inner) for key, inner in value.items()} | NEW
    return [with_new_keys(each) for each in value] if isinstance(value, list) else value


def edit(name, change):
    text = Path(name).read_text()
    documents = text.splitlines() if name.endswith(".jsonl") else [text]
    Path(name).write_text("".join(f"{json.dumps(change(json.loads(each)))}\n" for each in documents))


def status():
    return ask("hf-runtime", "status", "--state-dir", "job-state-1")


def life_state():
    command = [sys.executable, "-c", "import hf_runtime; print(hf_runtime.get_whole_life_state())"]
    variables = ["HF_RUNTIME_BACKEND=signals", "HF_RUNTIME_STATE_DIR=life-state-1"]
    return int(subprocess.check_output(["env", *variables, *command]))


def job(device="cpu", **options):
    return planner.Job(MODEL, device=device, devices=2, global_batch=16, seq_len=64, **options)


def first_cause():
    """As a trial reads it, once its launcher has failed."""
    trial = TrialProcess(["--no-python", "false"], {}, Path("trial"), 1)
    trial._failure = Path("failure-1.json")  # In place of the report that this launcher writes.
    state = trial.state(60)
    trial.close()
    assert state["message"] == "ValueError: the loss is NaN"
    return state


def history():
    return hf_spawn.read_report("history-1")


def after_a_named_step():
    resume = Resume(Search(Path("named-1"), True, [], had_whole=False), exact=True)
    resume.consider(Named("named-1", "--load out --ckpt-step 3"))
    assert resume.offered_step == 3
    return resume.start


READERS = {
    "named-1/_named.json": after_a_named_step,
    "history-1/events.jsonl": history,
    "history-1/live.json": history,
    STATE: status,
    "life-state-1/life-state.json": life_state,
    "failure-1.json": first_cause,
    "bench-1.json": lambda: planner.calibrate(TABLE, network=["bench-1.json"]),
    "doctor-1.json": lambda: expect(None, Path("doctor-1.json"), None),
    "profile-1.json": lambda: job(profile="profile-1.json").profile,
    "profile-2.json": lambda: job(profile="profile-2.json").profile,
    "profile-3.json": lambda: job(profile="profile-3.json").profile,
    "device-1.json": lambda: job("device-1.json").device,
    MODEL: lambda: planner.predict(TABLE),
}


def test_every_sample_is_covered():
    files = {str(path) for path in Path().rglob("*") if path.is_file()}
    assert {name for name in files if not name.startswith("checkpoint-")} == {
        *READERS,
        TABLE,
        "runs-2.csv",
        "runs-3.csv",
        "runs-4.csv",
    }


@pytest.mark.parametrize("name", READERS)
def test_new_keys_at_every_level_change_nothing(name):
    before = READERS[name]()
    edit(name, with_new_keys)
    assert READERS[name]() == before


def test_a_running_jobs_resources_may_have_new_keys():
    held = {"socket": "gone", "suspend_key": 1, "watchdog_key": 2, "pid": 3}
    edit(STATE, lambda state: state | {"resources": held | NEW})
    assert state_file.load(Path("job-state-1")).resources == state_file.Resources(**held)


def test_a_job_that_carries_on_keeps_the_new_keys():
    edit(STATE, with_new_keys)
    run("hf-runtime", "run", "--state-dir", "job-state-1", "--", "true")
    state = json.loads(Path(STATE).read_text())
    *earlier, latest = state["attempts"]
    assert len(earlier) == 2
    assert all(NEW.items() <= each.items() for each in (state, *earlier, *state["checkpoints"]))
    assert not NEW.keys() & latest.keys()


@pytest.mark.parametrize(
    ("old", "new"),
    [("started_at", "begun_at"), ('"the job chose to"', "null"), ("1798184060.0436168", "NaN")],
)
def test_a_job_state_that_lacks_a_value_is_still_refused(old, new):
    Path(STATE).write_text(Path(STATE).read_text().replace(old, new))
    run("hf-runtime", "status", "--state-dir", "job-state-1", statuses=(2,))


def test_a_tables_new_columns_pass_through_quietly(caplog):
    before = planner.predict(TABLE)
    header, *rows = Path(TABLE).read_text().splitlines()
    Path(TABLE).write_text(f"later,{header},zero_policy\n" + "".join(f"x,{row},y\n" for row in rows))
    assert planner.predict(TABLE) == [row | {"later": "x", "zero_policy": "y"} for row in before]
    assert not caplog.text


@pytest.mark.parametrize(
    ("name", "key", "typed"),
    [
        ("device-1.json", "fp32_tflops", "fp32_tflop"),
        ("device-1.json", "attention_efficiency", "attention_eficiency"),
        ("profile-1.json", "frameworks", "framework"),
        ("profile-1.json", "megatron", "megatrom"),
        ("profile-1.json", "launch_s", "launch"),
        (TABLE, "zero", "zero_stage"),
        (TABLE, "vpp", "vp"),
        (TABLE, "grad_dtype", "Gradient dtype"),
    ],
)
def test_a_misspelt_key_gets_a_warning_with_the_near_name(name, key, typed):
    old, new = (f",{each}," if name == TABLE else f'"{each}"' for each in (key, typed))
    Path(name).write_text(Path(name).read_text().replace(old, new))
    Path(TABLE).write_text(Path(TABLE).read_text().replace(",cpu,", ",../device-1.json,"))
    command = [sys.executable, "-m", "hf_autosettings", "predict", TABLE, "--profile", "profile-1.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{typed!r}. Did you mean {key!r}?" in done.stderr
    assert Path(name).name in done.stderr


def test_a_misspelt_required_key_is_still_an_error(caplog):
    Path("device-1.json").write_text(Path("device-1.json").read_text().replace("memory_gib", "memory_gb"))
    with pytest.raises(planner.InputError, match="'memory_gib' is missing"):
        job("device-1.json")
    assert "Did you mean 'memory_gib'?" in caplog.text
