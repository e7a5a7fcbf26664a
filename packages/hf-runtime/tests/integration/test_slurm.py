"""Decisions against a scripted `scontrol`. `test_slurm_cluster.py` has the real one."""

import sys
import time

import pytest

from runtime_harness import CLI, python, run


class Scontrol:
    def __init__(self, folder):
        self.folder = folder
        script = (
            f'#!/bin/sh\nif [ "$1" = show ]; then cat {folder}/job; else echo "$@" >> {folder}/calls; fi\n'
        )
        (folder / "scontrol").write_text(script)
        (folder / "scontrol").chmod(0o755)
        (folder / "calls").touch()
        self.env = {"PATH": f"{folder}:/usr/bin:/bin", "SLURM_JOB_ID": 7, "SLURM_SUBMIT_DIR": folder}
        self.show()

    def show(self, left_s=3600, **changes):
        end = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() + left_s))
        fields = {
            "JobState": "RUNNING",
            "Reason": "None",
            "Restarts": 0,
            "BatchFlag": 1,
            "EndTime": end,
        } | changes
        lines = "".join(f"   {key}={value}\n" for key, value in fields.items())
        (self.folder / "job").write_text(
            f"JobId=7 JobName=a JobState=PENDING\n{lines}   Comment=b Restarts=9\n"
        )

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()


@pytest.fixture
def scontrol(tmp_path):
    return Scontrol(tmp_path)


@pytest.mark.parametrize(
    ("fields", "requeued"),
    [
        ({}, True),
        ({"JobState": "COMPLETING"}, False),
        ({"JobState": "CANCELLED"}, False),
        ({"JobState": "COMPLETING", "Reason": "TimeLimit"}, True),
        ({"JobState": "COMPLETING", "PreemptTime": "2026-01-01T00:00:00"}, True),
        ({"JobState": "COMPLETING", "PreemptTime": "2026-01-01T00:00:00", "Restarts": 1}, False),
        ({"BatchFlag": 0}, False),
    ],
)
def test_go_suspend_requeues_unless_the_job_was_cancelled_or_is_requeued_already(scontrol, fields, requeued):
    scontrol.show(**fields)
    run(python("start(); signal.raise_signal(signal.SIGTERM); go_suspend()"), status=75, **scontrol.env)
    assert scontrol.calls == ["requeue 7"] * requeued


@pytest.mark.parametrize(("notice", "requeued"), [("SIGTERM", False), ("SIGUSR2", True)])
def test_when_the_state_is_unknown_sigterm_may_have_been_scancel(scontrol, notice, requeued):
    (scontrol.folder / "job").unlink()
    run(python(f"start(); signal.raise_signal(signal.{notice}); go_suspend()"), status=75, **scontrol.env)
    assert scontrol.calls == ["requeue 7"] * requeued


@pytest.mark.parametrize(
    ("fields", "requeued"), [({}, False), ({"PreemptTime": "2026-01-01T00:00:00"}, True)]
)
def test_the_crash_of_another_rank_is_no_reason_to_requeue(scontrol, fields, requeued):
    pytest.importorskip("hf_spawn")
    scontrol.show(**fields)
    code = f"""
        ready = {str(scontrol.folder / "ready")!r}
        if os.environ["RANK"] == "1":
            until(lambda: os.path.exists(ready))
            sys.exit(3)
        start(); open(ready, "w"); until(receive_suspend_command); go_suspend()
    """
    launcher = [sys.executable, "-m", "hf_spawn", "--standalone", "--nproc-per-node=2", "--no-python"]
    done = run([*launcher, "--log-dir", scontrol.folder, *python(code)], status=1, **scontrol.env)
    assert not list(scontrol.folder.rglob("*.stopped"))
    assert scontrol.calls == ["requeue 7"] * requeued, done.stderr


def test_one_task_of_an_array_requeues_only_itself(scontrol):
    run(python("go_suspend()"), status=75, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=3, **scontrol.env)
    assert scontrol.calls == ["requeue 7_3"]


def test_the_embedded_manager_requeues_on_the_warning(scontrol):
    job = python("start(); os.kill(os.getppid(), signal.SIGUSR2); until(should_suspend); go_suspend()")
    run([*CLI, "run", "--", *job], status=75, **scontrol.env)
    assert scontrol.calls == ["requeue 7"]


def test_under_the_embedded_manager_a_near_limit_suspends_and_requeues(scontrol):
    scontrol.show(left_s=25)
    job = python("print(time_left() <= 25); until(should_suspend); go_suspend()")
    assert run([*CLI, "run", "--", *job], status=75, **scontrol.env).stdout == "True\n"
    assert scontrol.calls == ["requeue 7"]


def test_a_limit_nearer_than_the_last_save_took_is_a_notice(scontrol):
    scontrol.show(left_s=600)
    code = """
        print(400 < time_left() <= 600, receive_suspend_command())
        hf_runtime._checkpoint.reporting.saved(1, "", began_at=time.time() - 400, first_rank=False)
        until(receive_suspend_command)
    """
    assert run(python(code), **scontrol.env).stdout == "True False\n"


def test_no_limit_is_no_time_left(scontrol):
    scontrol.show(TimeLimit="UNLIMITED")
    assert run(python("print(time_left())"), **scontrol.env).stdout == "None\n"


def test_a_limit_that_was_extended_is_no_notice(scontrol):
    code = "time_left(); time.sleep(1.1); print(receive_suspend_command(), time_left() > 3000)"
    assert run(python(code), SLURM_JOB_END_TIME=int(time.time()) + 5, **scontrol.env).stdout == "False True\n"


def test_every_rank_of_an_attempt_reads_the_state_that_the_previous_attempt_left(scontrol):
    def attempt(number, state):
        code = f"print(get_whole_life_state()); set_whole_life_state({state})"
        return int(run(python(code), SLURM_RESTART_COUNT=number, **scontrol.env).stdout)

    assert [attempt(0, 5), attempt(0, 5), attempt(1, 6), attempt(1, 6), attempt(3, 6)] == [0, 0, 5, 5, 6]


def test_priority_can_be_lowered_and_restored_but_not_raised(scontrol):
    done = run(
        python("print([set_priority(EXP_PRIORITY[name]) for name in ('LOW', 'NORMAL', 'HIGH')])"),
        **scontrol.env,
    )
    assert done.stdout == "[True, True, False]\n"
    assert scontrol.calls == ["update JobId=7 Nice=1000", "update JobId=7 Nice=0"]


@pytest.mark.parametrize(
    ("grace_s", "since_s", "requeued"),
    [(300, 20, False), (300, 0, False), (300, 310, True), (0, 0, True), (0, 20, False)],
)
def test_a_preempted_job_that_ends_before_its_grace_time_is_up_was_cancelled(
    scontrol, grace_s, since_s, requeued
):
    began, ended = (
        time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(time.time() - ago)) for ago in (since_s, 0)
    )
    scontrol.show(JobState="COMPLETING", PreemptTime=began, EndTime=ended, GraceTime=grace_s)
    run(python("start(); signal.raise_signal(signal.SIGTERM); go_suspend()"), status=75, **scontrol.env)
    assert scontrol.calls == ["requeue 7"] * requeued
