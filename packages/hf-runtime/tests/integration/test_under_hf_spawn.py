"""What hf-runtime and hf-spawn tell each other."""

import json
import sys
import types

import pytest

import hf_runtime
from hf_runtime import _launcher
from runtime_harness import CLI, recording_launcher, run, started, unshare

hf_spawn = pytest.importorskip("hf_spawn")
LAUNCHER = [sys.executable, "-m", "hf_spawn", "--standalone", "--no-preload"]
QUIET = """
import os, sys, time, hf_runtime, hf_spawn
while not os.path.exists(sys.argv[1] + "/live.json"):
    time.sleep(0.01)
os.system(sys.argv[2])
hf_spawn.progress(); hf_runtime.set_watchdog_time(1)
for _ in range(80):
    time.sleep(0.1); hf_spawn.progress()
print("stepped")
"""


@pytest.fixture
def launcher(monkeypatch):
    """Puts a module in hf_spawn's place."""

    def install(module):
        monkeypatch.setitem(sys.modules, "hf_spawn", module)
        _launcher.installed.cache_clear()

    yield install
    _launcher.installed.cache_clear()


def test_an_older_hf_spawn_is_refused(launcher):
    launcher(types.SimpleNamespace(__version__="0.2.0"))
    with pytest.raises(hf_runtime.ClusterError, match=r"hf-spawn 0\.2\.0 is too old"):
        hf_runtime.should_suspend()


def test_steps_saves_and_restores_are_told_in_their_phases(launcher, tmp_path):
    pytest.importorskip("torch")
    module, told = recording_launcher()
    launcher(module)
    checkpointer = hf_runtime.Checkpointer(tmp_path)
    checkpointer.restore({})
    hf_runtime.should_suspend()
    checkpointer.save(1, {})
    checkpointer.save(2, {}, background=True)
    assert told == [("restoring", 0), (None, None), ("saving", 1)]
    checkpointer.restore({})
    assert told[3:] == [("saving", 2), ("restoring", 2)]


def test_a_save_in_the_script_s_own_code_is_booked_as_saving_once_the_job_is_to_suspend(tmp_path):
    (tmp_path / "job.py").write_text("""
import signal, time, hf_runtime
hf_runtime.should_suspend(); signal.raise_signal(signal.SIGUSR2)
while not hf_runtime.should_suspend():
    pass
time.sleep(1); hf_runtime.go_suspend()
""")
    run([*LAUNCHER, "--log-dir", tmp_path, tmp_path / "job.py"], status=75, HF_RUNTIME_BACKEND="signals")
    assert hf_spawn.read_report(tmp_path)["time_s"]["saving"] > 0.8


HANDLES = "signal.signal(signal.SIGTERM, lambda *_: os._exit(0)); print(); time.sleep(600)"
POLLS = "hf_runtime.start(); print()\nwhile not hf_runtime.should_suspend(): time.sleep(0.01)\n"


@pytest.mark.parametrize(
    ("code", "status", "outcome"),
    [
        (HANDLES, 75, "stopped"),
        (HANDLES.replace("print()", "hf_spawn.finished(); print()"), 0, "succeeded"),
        (POLLS, 75, "stopped"),  # only the manager's flag reaches it, and hf-spawn sees no signal
        (POLLS + "hf_runtime.finished()", 0, "succeeded"),
    ],
)
def test_the_manager_and_hf_spawn_agree_on_whether_a_stopped_job_has_finished(
    tmp_path, code, status, outcome
):
    (tmp_path / "job.py").write_text(f"import os, signal, time, hf_runtime, hf_spawn\n{code}")
    with started([*CLI, "run", "--state-dir", tmp_path, "--", *LAUNCHER, tmp_path / "job.py"]) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.wait(60) == status
    assert hf_spawn.read_report(tmp_path)["outcome"] == outcome


def test_steps_that_only_hf_spawn_sees_are_life_until_they_stop(tmp_path):
    (tmp_path / "job.py").write_text(QUIET + "time.sleep(600)")
    command = [*CLI, "run", "--state-dir", tmp_path, "--", *LAUNCHER, tmp_path / "job.py", tmp_path, "true"]
    assert run(command, status=124).stdout == "stepped\n"


def test_a_full_state_folder_does_not_make_those_steps_a_hang(tmp_path):
    (tmp_path / "job.py").write_text(QUIET)
    (state := tmp_path / "state").mkdir()
    mounted = [*unshare("--mount"), "sh", "-c", 'mount -t tmpfs -o size=64k none "$0" && exec "$@"', state]
    fill = f"cat /dev/zero > {state}/filler 2>/dev/null"
    done = run(
        [*mounted, *CLI, "run", "--state-dir", state, "--", *LAUNCHER, tmp_path / "job.py", state, fill]
    )
    assert "stepped" in done.stdout


def test_status_agrees_with_the_report_and_shows_a_restart_inside_an_attempt(tmp_path):
    (tmp_path / "job.py").write_text("""
import os, time, hf_runtime
for _ in range(5):
    time.sleep(0.05); hf_runtime.should_suspend()
assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "\\x1b[2Jthe cause"
""")
    state = tmp_path / "state"
    run([*CLI, "run", "--state-dir", state, "--", *LAUNCHER, "--max-restarts", 1, tmp_path / "job.py"])
    status = json.loads(run([*CLI, "status", "--state-dir", state, "--json"]).stdout)
    report = hf_spawn.read_report(state)
    assert (len(status["attempts"]), status["restarts"], report["steps"]) == (1, 1, 10)
    assert (status["kept_share"], status["wall_s"]) == (pytest.approx(report["goodput"]), report["wall_s"])
    shown = run([*CLI, "status", "--state-dir", state]).stdout
    assert "the cause" in shown
    assert "\x1b" not in shown
