import contextlib
import ctypes
import json
import os
import pickle
import random
import resource
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import sysv_ipc

import hf_runtime
from hf_runtime._manager.requests import Requests
from hf_runtime._manager.state_file import Attempt, Record
from runtime_fuzz import mutated
from runtime_harness import CLI, is_alive, needs_root, python, run, started, tell, unshare, until

PTRACE_SEIZE, ANY_CHILD = 0x4206, 0x40000000
COUNTS_ATTEMPTS = """
    attempt = get_whole_life_state()
    start(); print(attempt)
    if attempt < 2:
        until(should_suspend)
        set_whole_life_state(attempt + 1)
        go_suspend()
"""
SHOWS_ITS_CHANNEL = """
    print(*(os.environ["HF_RUNTIME_" + name] for name in ("SOCKET", "SUSPEND_KEY", "WATCHDOG_KEY")))
    input()
    print(receive_suspend_command())
    finished()
"""


def managed(folder, code, *options):
    return [*CLI, "run", "--state-dir", folder, *options, "--", *python(code)]


def status(folder):
    return json.loads(run([*CLI, "status", "--state-dir", folder, "--json"]).stdout)


def outcomes(folder):
    return [attempt["outcome"] for attempt in status(folder)["attempts"]]


def assert_released(channel):
    path, *keys = channel.split()
    assert not Path(path).parent.exists()
    for key in keys:
        with pytest.raises(sysv_ipc.ExistentialError):
            sysv_ipc.SharedMemory(int(key))


def test_every_attempt_is_suspended_and_the_last_status_is_the_managers(tmp_path):
    done = run(managed(tmp_path, COUNTS_ATTEMPTS + "    sys.exit(9)", "--suspend-after", 0.3), status=9)
    assert done.stdout == "0\n1\n2\n"
    assert outcomes(tmp_path) == ["suspended", "suspended", "failed"]
    assert "failed: exit status 9" in run([*CLI, "status", "--state-dir", tmp_path]).stdout


def test_the_suspend_command_and_sigusr2_each_start_another_attempt(tmp_path):
    with started(managed(tmp_path, COUNTS_ATTEMPTS)) as manager:
        assert manager.stdout.readline() == "0\n"
        assert status(tmp_path)["running"]
        run([*CLI, "suspend", "--state-dir", tmp_path])
        assert manager.stdout.readline() == "1\n"
        manager.send_signal(signal.SIGUSR2)
        assert (manager.wait(60), manager.stdout.read()) == (0, "2\n")
    assert [each["reason"] for each in status(tmp_path)["attempts"]] == [
        "`hf-runtime suspend`",
        "SIGUSR2",
        "",
    ]
    assert "not running" in run([*CLI, "suspend", "--state-dir", tmp_path], status=2).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_signal_saves_and_exits_75_and_the_same_command_resumes(tmp_path, number):
    command = managed(tmp_path, COUNTS_ATTEMPTS, "--life-state", 1)
    with started(command) as manager:
        assert manager.stdout.readline() == "1\n"
        manager.send_signal(number)
        assert (manager.wait(60), manager.stdout.read()) == (75, "")
    assert run(command).stdout == "2\n"


def test_a_job_that_does_not_listen_gets_the_signal_itself():
    with started([*CLI, "run", "--max-restarts", 5, "--", "sh", "-c", "echo; exec sleep 600"]) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.wait(60) == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("code", "exit_status", "outcome"),
    [
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit()); print(); time.sleep(600)", 75, "stopped"),
        ("start(); print(); until(should_suspend)", 75, "stopped"),
        ("start(); print(); until(should_suspend); finished()", 0, "finished"),
        ("start(); print(); until(lambda: hf_runtime._notice.listener._listener.noticed)", 0, "finished"),
    ],
)
def test_exit_0_after_a_stop_signal_is_a_stop_unless_the_work_was_done(tmp_path, code, exit_status, outcome):
    with started(managed(tmp_path, code)) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.wait(60) == exit_status
    assert outcomes(tmp_path) == [outcome]


def test_a_job_that_is_told_to_suspend_and_exits_0_is_started_again(tmp_path):
    run(managed(tmp_path, "set_whole_life_state(1) and until(should_suspend)", "--suspend-after", 0.1))
    assert outcomes(tmp_path) == ["suspended", "finished"]


def test_the_default_grace_does_not_cut_short_a_save_that_is_writing(tmp_path):
    hurried = "import sys; from hf_runtime import _cli; _cli._USUAL_GRACE_S = 3; sys.exit(_cli.main())"
    job = python(f"""
        start(); print(); until(should_suspend)
        for _ in range(50):
            open("{tmp_path}/shard", "wb").write(bytes(1 << 20)); time.sleep(0.1)
        print("saved")
    """)
    with started([sys.executable, "-c", hurried, "run", "--", *job]) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.stdout.read() == "saved\n"


def test_a_job_below_a_shell_that_the_signal_killed_may_finish_its_own_handler():
    job = python("""
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("saved"), sys.exit()))
        print(); time.sleep(600)
    """)
    with started([*CLI, "run", "--", "sh", "-c", '"$@"; exit', "sh", *job]) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.stdout.read() == "saved\n"


def test_a_job_that_ignores_the_notice_is_killed_after_the_grace(tmp_path):
    with started(managed(tmp_path, "start(); print(); time.sleep(600)", "--grace", 0.2)) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.wait(60) == 128 + signal.SIGKILL
    assert outcomes(tmp_path) == ["stopped"]


def test_a_job_that_is_killed_while_it_saves_is_told_so(tmp_path, capfd):
    code = "start(); print(); until(should_suspend); time.sleep(600)"
    with started(managed(tmp_path, code, "--grace", 3)) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.wait(60) == 128 + signal.SIGKILL
    assert "killed while it is saving" in capfd.readouterr().err


@pytest.mark.parametrize(("given", "is_killed"), [({}, True), ({"SLURM_JOB_ID": "7"}, False)])
def test_under_slurm_the_default_grace_is_slurms(tmp_path, given, is_killed):
    hurried = "import sys; from hf_runtime import _cli; _cli._USUAL_GRACE_S = 0.5; sys.exit(_cli.main())"
    job = python("start(); print(); until(should_suspend); time.sleep(2); print('saved')")
    with started(
        [sys.executable, "-c", hurried, "run", "--state-dir", tmp_path, "--", *job], **given
    ) as manager:
        manager.stdout.readline()
        manager.terminate()
        assert manager.stdout.read() == ("" if is_killed else "saved\n")


def test_go_suspend_counts_when_a_wrapper_hides_the_status():
    job = python("print(get_whole_life_state()); set_whole_life_state(1) and go_suspend()")
    assert run([*CLI, "run", "--", "sh", "-c", '"$@" || exit 1', "sh", *job]).stdout == "0\n1\n"


def test_a_rank_that_saves_on_its_launchers_sigterm_does_not_turn_a_failure_into_a_suspend():
    job = python("start(); signal.raise_signal(signal.SIGTERM); go_suspend()")
    run([*CLI, "run", "--", "sh", "-c", '"$@"; exit 1', "sh", *job], status=1)


def test_failures_restart_with_growing_pauses_and_their_cause_is_recorded(tmp_path):
    code = """
        from importlib.metadata import entry_points
        entry_points(group="hf_spawn.exception_hooks")["hf-runtime"].load()(KeyError("the cause"))
        sys.exit(3)
    """
    run(managed(tmp_path, code, "--max-restarts", 2), status=3)
    first, second, third = status(tmp_path)["attempts"]
    assert second["started_at"] - first["ended_at"] >= 1
    assert third["started_at"] - second["ended_at"] >= 2
    assert "KeyError: 'the cause'" in third["reason"]


def test_the_watchdog_prints_stacks_and_kills_the_whole_tree(tmp_path):
    code = """
        import ctypes, subprocess
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        def stuck_with_the_gil():
            set_watchdog_time(1)
            ctypes.PyDLL(None).sleep(600)
        stuck_with_the_gil()
    """
    (tmp_path / "hf_spawn.py").write_text("raise ImportError")  # as when installed alone
    done = run(managed(tmp_path, code), status=124, PYTHONPATH=tmp_path)
    assert "in stuck_with_the_gil" in done.stderr
    assert not is_alive(int(done.stdout))
    assert status(tmp_path)["attempts"][0]["reason"] == "no output for 1 s"


def test_the_watchdog_prints_the_stacks_of_hf_spawns_ranks(tmp_path):
    pytest.importorskip("hf_spawn")
    (tmp_path / "job.py").write_text(f"""
import os, pathlib, time, hf_runtime
def waits_for_ever():
    pathlib.Path("{tmp_path}", "rank" + os.environ["RANK"]).touch()
    if len(list(pathlib.Path("{tmp_path}").glob("rank*"))) == 2:
        hf_runtime.set_watchdog_time(1)
    time.sleep(600)
waits_for_ever()
""")
    launcher = [sys.executable, "-m", "hf_spawn", "--standalone", "--no-preload", "--nproc-per-node", 2]
    assert "in waits_for_ever" in run([*CLI, "run", "--", *launcher, tmp_path / "job.py"], status=124).stderr


def test_output_feeds_the_watchdog_and_passes_through_unchanged():
    script = r"for i in $(seq 25); do printf '\r.' >&2; sleep 0.1; done; seq 200000"
    done = run([*CLI, "run", "--watchdog", 2, "--", "sh", "-c", script])
    assert (done.stdout.split(), done.stderr.count(".")) == (list(map(str, range(1, 200001))), 25)


def test_a_job_that_keeps_suspending_itself_at_once_is_slowed_down(tmp_path):
    script = 'grep -q "keeps exiting" "$0" || exit 75'
    with open(tmp_path / "log", "w") as log:
        subprocess.run([*CLI, "run", "--", "sh", "-c", script, log.name], stderr=log, check=True, timeout=120)
    assert "The next attempt is in 1 s" in (tmp_path / "log").read_text()


def test_a_command_that_cannot_be_reaped_is_given_up_and_not_started_again():
    """Its tracer keeps its exit from the manager, and stands in for a driver."""
    hurried = """
        from hf_runtime import _cli
        hf_runtime._manager.processes.REAP_WAIT_S = 1
        sys.exit(_cli.main())
    """
    job = python("print(os.getpid()); input(); set_watchdog_time(1); time.sleep(600)")
    with started([*python(hurried), "run", "--max-restarts", 3, "--", *job]) as manager:
        pid = int(manager.stdout.readline())
        if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None):
            pytest.skip("ptrace is not allowed here")
        try:
            tell(manager)
            assert (manager.wait(60), manager.stdout.read()) == (124, "")
        finally:
            os.kill(pid, signal.SIGKILL)
            while os.WIFSTOPPED(os.waitpid(pid, ANY_CHILD)[1]):
                pass


def test_the_manager_refuses_to_hide_the_hai_platform():
    assert "HAI platform" in run([*CLI, "run", "--", "true"], status=2, MARSV2_NB_NAME="job").stderr


def test_two_jobs_never_see_each_other_and_leave_nothing(tmp_path):
    with (
        started(managed(tmp_path, SHOWS_ITS_CHANNEL)) as first,
        started([*CLI, "run", "--", *python(SHOWS_ITS_CHANNEL)]) as second,
    ):
        channels = [first.stdout.readline(), second.stdout.readline()]
        assert "Another job is running" in run(managed(tmp_path, ""), status=2).stderr
        run([*CLI, "suspend", "--state-dir", tmp_path])
        until(lambda: sysv_ipc.SharedMemory(int(channels[0].split()[1])).read() == b"1")
        assert [each.communicate("\n")[0] for each in (first, second)] == ["True\n", "False\n"]
    for channel in channels:
        assert_released(channel)


def test_the_state_survives_sigkill_and_the_next_manager_clears_up(tmp_path):
    code = "    start(); set_whole_life_state(7); print(os.getpid())" + SHOWS_ITS_CHANNEL
    with started(managed(tmp_path, code)) as manager:
        pid, channel = int(manager.stdout.readline()), manager.stdout.readline()
        manager.kill()
        manager.wait()
        assert (outcomes(tmp_path), is_alive(pid)) == (["lost"], True)
        assert run(managed(tmp_path, "print(get_whole_life_state())", "--grace", 0.2)).stdout == "7\n"
        assert not is_alive(pid)
    assert outcomes(tmp_path) == ["lost", "finished"]
    assert_released(channel)


def test_a_killed_manager_leaves_no_segments():
    with started([*CLI, "run", "--", *python(SHOWS_ITS_CHANNEL)]) as manager:
        channel = manager.stdout.readline()
        for process in (manager, *psutil.Process(manager.pid).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not Path(channel.split()[0]).parent.exists())
    assert_released(channel)


def test_the_next_manager_removes_a_half_written_state(tmp_path):
    (tmp_path / ".state.json.0a1b2c3d").write_text('{"vers')
    run([*CLI, "run", "--state-dir", str(tmp_path), "--", "true"])
    assert sorted(os.listdir(tmp_path)) == ["lock", "state.json"]


def test_a_job_whose_manager_is_killed_saves_and_ends(tmp_path):
    code = f"""
        start(); print(os.getpid()); until(should_suspend)
        time.sleep(0.2); print("saving")
        open("{tmp_path}/saved", "w"); go_suspend()
    """
    with started(managed(tmp_path, code)) as manager:
        pid = int(manager.stdout.readline())
        manager.kill()
        until(lambda: not is_alive(pid))
    assert (tmp_path / "saved").exists()
    run(managed(tmp_path, ""))


def test_as_pid_1_it_reaps_orphans_and_takes_sigterm(tmp_path):
    code = """
        import subprocess
        orphan = int(subprocess.check_output("true & echo $!", shell=True))
        until(lambda: not os.path.exists(f"/proc/{orphan}"))
        start(); print(os.getppid())
        os.kill(1, signal.SIGTERM)
        until(should_suspend); go_suspend()
    """
    prefix = unshare("--pid", "--fork", "--kill-child", "--mount-proc")
    assert run([*prefix, *managed(tmp_path, code)], status=75).stdout == "1\n"


@contextlib.contextmanager
def serving(folder):
    """Under the usual limit of 1,024 open files."""
    with started(
        ["sh", "-c", 'ulimit -Sn 1024; exec "$@"', "sh", *managed(folder, SHOWS_ITS_CHANNEL)]
    ) as manager:
        yield manager.stdout.readline().split()[0]
        tell(manager)
        assert manager.wait(60) == 0


def connect(path):
    client = socket.socket(socket.AF_UNIX)
    client.connect(path)
    client.settimeout(60)
    return client


def framed(request):
    body = pickle.dumps(request)
    return str(len(body) + 8).rjust(8).encode() + body


def ask(path, message):
    with connect(path) as client:
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            client.sendall(message)
            client.shutdown(socket.SHUT_WR)
        return pickle.loads(client.recv(1 << 16))


def test_1024_simultaneous_clients_are_all_answered(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with serving(tmp_path) as path, contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        clients = [stack.enter_context(connect(path)) for _ in range(1024)]
        message = framed({"source": "set_whole_life_state", "whole_life_state": 5})
        for part in (message[:3], message[3:20], message[20:]):
            for client in clients:
                client.sendall(part)
        assert sum(pickle.loads(client.recv(1024))["success"] for client in clients) == 1024
    assert status(tmp_path)["life_state"] == 5


def test_idle_clients_beyond_the_limit_on_open_files_hold_up_no_request(tmp_path):
    command = ["sh", "-c", 'ulimit -n 200; exec "$@"', "sh", *managed(tmp_path, SHOWS_ITS_CHANNEL)]
    with started(command) as manager, contextlib.ExitStack() as stack:
        path = manager.stdout.readline().split()[0]
        idle = [stack.enter_context(connect(path)) for _ in range(400)]
        assert ask(path, framed({"source": "set_whole_life_state", "whole_life_state": 5}))["success"]
        assert not select.select(idle[-1:], [], [], 0)[0]  # so we have not waited for them to time out
        assert status(tmp_path)["life_state"] == 5
        tell(manager)
        assert manager.wait(60) == 0


@pytest.mark.parametrize("count", [500, pytest.param(20_000, marks=pytest.mark.stress)])
def test_fuzzed_requests_are_all_answered_while_another_client_stalls(tmp_path, count):
    generator = random.Random(count)
    with serving(tmp_path) as path, connect(path) as stalled:
        stalled.sendall(b"     100")
        assert {ask(path, mutated(generator))["success"] for _ in range(count)} == {0, 1}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"source": "go_suspend", "x": "x" * (1 << 20)}, "1 MiB"),
        ({"source": "go_suspend", "x": len}, "global"),
        ({"source": "launch"}, "unknown source 'launch'"),
        ({"source": "set_priority", "priority": 7}, "must be one of"),
        ({"source": "set_whole_life_state"}, "must be a 64-bit integer"),
    ],
)
def test_a_bad_request_is_refused_with_its_reason(tmp_path, request_, message):
    with serving(tmp_path) as path:
        reply = ask(path, framed(request_))
    assert reply["success"] == 0
    assert message in reply["msg"]


@needs_root
def test_another_user_is_refused_even_if_the_socket_is_opened_up():
    code = """
        import socket, sysv_ipc
        path = os.environ["HF_RUNTIME_SOCKET"]
        print(oct(os.stat(os.path.dirname(path)).st_mode & 0o777))
        print(oct(sysv_ipc.SharedMemory(int(os.environ["HF_RUNTIME_SUSPEND_KEY"])).mode & 0o777))
        os.chmod(os.path.dirname(path), 0o755), os.chmod(path, 0o777)
        os.setuid(65534)
        client = socket.socket(socket.AF_UNIX)
        client.connect(path)
        print(b"another user" in client.recv(1024))
    """
    assert run([*CLI, "run", "--", *python(code)], TMPDIR="/tmp").stdout == "0o700\n0o600\nTrue\n"


def test_kept_time_leaves_out_start_up_saves_lost_steps_and_steps_done_again():
    record = Record(1)

    def attempt(started_at, *events):
        record.attempts.append(Attempt(len(record.attempts) + 1, started_at))
        requests = Requests(record, record.attempts[-1])
        for source, step, began_at, at in events:
            requests.handle({"source": source, "step": step, "path": "", "began_at": began_at, "at": at})
        requests.close("failed", "", 1)
        return [each.kept_s for each in record.attempts]

    saves = [("checkpoint", 10, 25.0, 30.0), ("checkpoint", 20, 60.0, 65.0)]
    assert attempt(0.0, ("restored", None, 0.0, 5.0), *saves) == [50]
    assert attempt(100.0, ("restored", 10, 0.0, 105.0), ("checkpoint", 15, 112.0, 113.0)) == [20, 7]


def test_status_shows_the_last_checkpoint(tmp_path):
    pytest.importorskip("torch")
    code = f"c = Checkpointer('{tmp_path}/c'); c.restore({{}}); time.sleep(0.3); c.save(4, {{}}); sys.exit(1)"
    run(managed(tmp_path, code), status=1)
    summary = status(tmp_path)
    assert summary["last_checkpoint"] == {"step": 4, "path": f"{tmp_path}/c/step-00000004"}
    assert 0.3 <= summary["kept_s"] < summary["wall_s"]
    assert summary["kept_share"] == summary["kept_s"] / summary["wall_s"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Name the command"),
        (["run", "--", "/no/such/program"], "Cannot run"),
        (["run", "--suspend-after", "nan", "--", "true"], "above 0"),
        (["run", "--max-restarts", "-1", "--", "true"], "whole number"),
        (["run", "--state-dir", os.devnull, "--", "true"], "Choose another --state-dir"),
        (["status"], "--state-dir"),
        (["status", "--state-dir", os.devnull], "--state-dir"),
        (["suspend", "--state-dir", "/no/such/folder"], "No job has run"),
    ],
)
def test_bad_input_exits_2_and_names_the_fix(arguments, message):
    done = run([*CLI, *arguments], status=2)
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("content", "message"), [('{"version": 2}', "Upgrade"), ('{"version": 1}', "damaged"), ("{", "damaged")]
)
def test_state_that_cannot_be_read_is_refused_and_left_alone(tmp_path, content, message):
    (tmp_path / "state.json").write_text(content)
    assert message in run(managed(tmp_path, ""), status=2).stderr
    assert (tmp_path / "state.json").read_text() == content


def test_help_and_version():
    assert run([*CLI, "--version"]).stdout == f"hf-runtime {hf_runtime.__version__}\n"
    for command in ([], ["run"], ["status"], ["suspend"]):
        assert (
            "examples:\n  hf-runtime " in run([sys.executable, "-m", "hf_runtime", *command, "--help"]).stdout
        )
