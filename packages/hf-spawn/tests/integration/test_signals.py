import os
import signal

import psutil
import pytest

import hf_spawn
from spawn_jobs import free_port, needs_torch, wait_until

SAVES = """
    def save(number, frame):
        signal.signal(number, signal.SIG_IGN)
        time.sleep(rank * 0.5)
        print("saved", rank, signal.Signals(number).name)
        sys.exit(75)
    signal.signal(signal.SIGTERM, save); signal.signal(signal.SIGUSR2, save)
    print("ready", os.getppid())
    time.sleep(999)
"""
DEAF = """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.write(1, b"heard\\n"))
    print("ready")
    time.sleep(999)
"""
FAMILY = """
    import subprocess
    Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text("{}")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run("setsid sleep 999 &", shell=True)
    if os.fork() == 0:
        os.setsid()
        os.fork()
        time.sleep(999)
    print("ready", os.getpid(), os.getppid())
    time.sleep(999)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2])
@pytest.mark.parametrize("to", ["launcher", "fork server", "everyone"])
def test_a_signal_lets_all_ranks_save_and_the_job_exits_75(jobs, number, to):
    job = jobs.run(SAVES, "--max-restarts", 3)
    server = int(job.expect("ready", 2)[0].split()[1])
    for pid in {"launcher": [job.process.pid], "fork server": [server]}.get(to) or [
        p.pid for p in job.alive()
    ]:
        os.kill(pid, number)
    job.wait(75)
    assert job.lines[2:] == [f"saved {rank} {number.name}" for rank in (0, 1)]
    assert not (jobs.folder / "logs/failure.json").exists()


def test_after_one_rank_exits_75_the_others_outlast_the_grace_period(jobs):
    source = "meet()\nif rank: time.sleep(1.5); print('saved')\nsys.exit(75 if rank < 2 else 1)"
    job = jobs.run(source, "--shutdown-timeout", 0.2, "--max-restarts", 1, ranks=3).wait(75)
    assert job.lines[:2] == ["saved", "saved"]
    assert job.lines[2:] == [
        "hf-spawn: rank 2 did not exit 75 as the job was suspended, and may not have saved"
    ]


OBEYS = """
    import atexit, hf_spawn
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
        signal.signal(number, lambda *_: Path("told").touch())
    def wait(): print("ready"); wait_for("told")
    hf_spawn.progress()
    """


@pytest.mark.parametrize(
    ("ending", "number", "status", "outcome"),
    [
        ("wait()", signal.SIGTERM, 75, "stopped"),
        ("wait()", signal.SIGINT, 130, "stopped"),
        ("wait(); hf_spawn.progress()", signal.SIGUSR2, 75, "stopped"),
        ("wait(); [hf_spawn.progress(step) for step in range(9)]", signal.SIGUSR2, 0, "succeeded"),
        ("wait(); hf_spawn.finished()", signal.SIGTERM, 0, "succeeded"),
        ("atexit.register(wait); atexit.register(time.sleep, 1.2)", signal.SIGTERM, 0, "succeeded"),
    ],
)
def test_exit_0_after_our_signal_is_a_stop_unless_the_work_was_done(jobs, ending, number, status, outcome):
    job = jobs.run(OBEYS + ending, "--max-restarts", 1)
    job.expect("ready", 2)
    job.process.send_signal(number)
    job.wait(status)
    assert [each["outcome"] for each in hf_spawn.read_report(jobs.folder / "logs")["attempts"]] == [outcome]


@needs_torch
def test_a_job_that_one_nodes_signal_has_stopped_is_stopped_on_all(jobs):
    flags = ["--nnodes", 2, "--master-port", free_port()]
    nodes = [jobs.launch(*flags, "--node-rank", n, jobs.write(OBEYS + "wait()"), torch=True) for n in (0, 1)]
    for node in nodes:
        node.expect("ready")
    nodes[1].process.terminate()
    assert all("stopped by SIGTERM" in node.wait(75).output for node in nodes)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR2, 75)])
def test_a_signal_during_the_preload_ends_the_job_cleanly(jobs, number, status):
    jobs.write("import time; print('importing'); time.sleep(999)", "slow.py", prelude="")
    job = jobs.run("", "--preload", "slow")
    job.expect("importing")
    job.process.send_signal(number)
    assert job.wait(status).output == "importing"


def test_ranks_that_ignore_a_signal_are_killed_after_the_grace_period_and_not_restarted(jobs):
    job = jobs.run(DEAF, "--shutdown-timeout", 1, "--max-restarts", 1)
    job.expect("ready", 2)
    job.process.terminate()
    *printed, notice = job.wait(143).lines
    assert printed == ["ready", "ready", "heard", "heard"]
    assert "had not ended 1 s after SIGTERM" in notice


def test_a_second_ctrl_c_kills(jobs):
    job = jobs.run(DEAF, "--shutdown-timeout", 999)
    job.expect("ready", 2)
    job.process.send_signal(signal.SIGINT)
    job.expect("heard", 2)
    job.process.send_signal(signal.SIGINT)
    job.wait(130)


@pytest.mark.parametrize("mode", [[], ["--no-preload"]])
@pytest.mark.parametrize("victim", ["launcher", "fork server", "rank"])
def test_nothing_outlives_a_sigkill_by_5_seconds(jobs, victim, mode):
    (jobs.folder / "tmp").mkdir()
    job = jobs.launch(
        "--nproc-per-node", 2, *mode, jobs.write(FAMILY), env={"TMPDIR": str(jobs.folder / "tmp")}
    )
    _, rank, server = job.expect("ready", 2)[0].split()
    assert wait_until(lambda: len(job.alive()) == 10)
    os.kill(
        {"launcher": job.process.pid, "fork server": int(server), "rank": int(rank)}[victim], signal.SIGKILL
    )
    assert wait_until(lambda: not job.alive(), timeout_s=5)
    job.wait(-9 if victim == "launcher" else 1)
    assert not list((jobs.folder / "tmp").iterdir())


def test_a_lost_fork_server_is_replaced_on_restart(jobs):
    source = "meet()\nif attempt == 0:\n rank or os.kill(os.getppid(), 9)\n time.sleep(999)"
    assert jobs.run(source, "--max-restarts", 1).wait(0).failure()["first_cause"]["kind"] == "lost"


def test_an_attempts_orphans_are_gone_before_the_next_begins(jobs):
    source = """
        import subprocess, psutil
        if attempt == 0:
            Path("orphan").write_text(str(subprocess.Popen(["sleep", "999"], start_new_session=True).pid))
            os._exit(1)
        pid = int(Path("orphan").read_text())
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
    """
    jobs.run(source, "--max-restarts", 1, ranks=1).wait(0)


def test_background_jobs_of_the_shell_that_execd_us_are_left_alone(jobs):
    job = jobs.run("", under=["sh", "-c", 'sleep 999 >/dev/null 2>&1 & exec "$@"', "sh"]).wait(0)
    (stranger,) = job.alive()
    assert stranger.name() == "sleep"
    stranger.kill()


def test_an_idle_launcher_and_fork_server_sleep_for_seconds(jobs):
    job = jobs.run("print('ready', os.getppid()); time.sleep(999)")
    ours = [psutil.Process(job.process.pid), psutil.Process(int(job.expect("ready", 2)[0].split()[1]))]

    def slept_through_a_second():
        before = [process.num_ctx_switches() for process in ours]
        return not wait_until(lambda: [process.num_ctx_switches() for process in ours] != before, timeout_s=1)

    assert wait_until(slept_through_a_second, timeout_s=10)


def test_killing_a_rank_that_is_saving_is_said(jobs):
    source = """
    import hf_spawn
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with hf_spawn.phase("saving"):
        print("ready"); time.sleep(999)
    """
    job = jobs.run(source, "--shutdown-timeout", 0.2, env={"SLURM_JOB_ID": "1"})
    job.expect("ready", 2)
    job.process.terminate()
    job.wait(128 + signal.SIGTERM)
    assert "ranks 0-1 had not ended 0.2 s after SIGTERM" in job.output
    assert "sending SIGKILL to ranks 0-1 in the middle of a save" in job.output
