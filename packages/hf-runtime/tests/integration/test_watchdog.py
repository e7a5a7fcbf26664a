"""What the manager takes for a hang, and what it does not."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

from runtime_harness import CLI, PATIENCE_S, environment, is_alive, python, run, started, tell, until

WATCHED = [*CLI, "run", "--"]
SLOW = """
class Slow:
    def state_dict(self):
        set_watchdog_time(1); time.sleep(2)
        return {}
    def load_state_dict(self, state):
        time.sleep(2)
"""


def test_steps_are_life_until_they_stop():
    code = """
        should_suspend(); set_watchdog_time(1)
        for _ in range(25):
            time.sleep(0.1); should_suspend()
        print("stepped"); time.sleep(600)
    """
    assert run([*WATCHED, *python(code)], status=124).stdout == "stepped\n"


def test_a_shorter_limit_counts_from_when_it_is_set():
    code = "time.sleep(3.5); set_watchdog_time(3); time.sleep(1); print('in time')"
    assert run([*WATCHED, *python(code)]).stdout == "in time\n"


def test_a_save_and_a_restore_are_not_hangs(tmp_path):
    pytest.importorskip("torch")
    code = f"c = Checkpointer('{tmp_path}'); c.save(1, dict(x=Slow())); print(c.restore(dict(x=Slow())))"
    assert run([*WATCHED, *python(SLOW + code + "; time.sleep(600)")], status=124).stdout == "1\n"


def test_a_snapshot_is_spared_but_for_less_long_than_a_save(tmp_path):
    pytest.importorskip("torch")
    manager = """
        from hf_runtime import _cli, _manager
        import hf_runtime._manager.watchdog
        _manager.watchdog._LONGEST_SNAPSHOT_S = 4
        sys.exit(_cli.main())
    """
    job = f"""
        class Stuck:
            def state_dict(self):
                set_watchdog_time(1); time.sleep(600)
            load_state_dict = state_dict
        Checkpointer('{tmp_path}').snapshot(1, dict(x=Stuck()))
    """
    assert "no output for 4 s" in run([*python(manager), "run", "--", *python(job)], status=124).stderr


@pytest.mark.parametrize("poll", ["should_suspend", "receive_suspend_command"])
def test_the_jobs_own_save_for_a_suspend_has_the_grace(poll):
    code = f"""
        start(); os.kill(os.getppid(), signal.SIGTERM); until({poll})
        set_watchdog_time(1); time.sleep(2); print("saved"); set_watchdog_time(600); go_suspend()
    """
    assert run([*WATCHED, *python(code)], status=75).stdout == "saved\n"


def test_a_pause_of_the_whole_job_is_not_a_hang():
    with started([*WATCHED, *python("set_watchdog_time(3); print(); input(); os._exit(0)")]) as manager:
        manager.stdout.readline()
        everyone = [psutil.Process(manager.pid), *psutil.Process(manager.pid).children()]
        for process in everyone:
            process.suspend()
        time.sleep(3.5)
        for process in everyone:
            process.resume()
        time.sleep(0.3)
        tell(manager)
        assert manager.wait(60) == 0


@contextlib.contextmanager
def on_a_terminal(command):
    ours, theirs = os.openpty()
    seen = bytearray()

    def expect(text):
        while text not in seen:
            assert select.select([ours], [], [], PATIENCE_S)[0], seen
            seen.extend(os.read(ours, 1 << 16))
        before, _, seen[:] = seen.partition(text)
        return before

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(["setsid", "--ctty", *map(str, command)], env=environment(), **streams) as process:
        os.close(theirs)
        try:
            yield process, expect, lambda keys: os.write(ours, keys)
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize("launcher", [[], ["-m", "hf_spawn", "--standalone", "--no-preload"]])
def test_a_breakpoint_works_on_a_terminal_and_only_its_prompt_is_spared(tmp_path, launcher):
    if launcher:
        pytest.importorskip("hf_spawn")
    (tmp_path / "job.py").write_text(
        "import pdb, time, hf_runtime\nanswer = 41\nhf_runtime.set_watchdog_time(1)\nbreakpoint()\ntime.sleep(600)"
    )
    with on_a_terminal([*WATCHED, sys.executable, *launcher, tmp_path / "job.py"]) as (
        manager,
        expect,
        press,
    ):
        expect(b"(Pdb) ")
        time.sleep(7 if launcher else 2)
        press(b"p answer + 1\n")
        assert b"Watchdog" not in expect(b"42\r\n")
        press(b"c\n")
        expect(b"Watchdog")
        assert manager.wait(60) == 124


def test_a_command_at_a_debuggers_prompt_has_time_to_run_however_late_it_is_typed(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, time, hf_runtime\n"
        "sys.modules['readline'] = None\n"  # its echo would count as output
        "hf_runtime.set_watchdog_time(3)\nbreakpoint()\npass"
    )
    with on_a_terminal([*WATCHED, sys.executable, tmp_path / "job.py"]) as (manager, expect, press):
        expect(b"(Pdb) ")
        time.sleep(2.3)
        press(b"p time.sleep(1.5)\n")
        assert b"Watchdog" not in expect(b"None\r\n")
        press(b"c\n")
        assert manager.wait(60) == 0


def test_a_debuggers_prompt_may_arrive_a_letter_at_a_time(tmp_path):
    """Readline writes it so when Python's output is unbuffered."""
    (tmp_path / "job.py").write_text(
        "import os, time, hf_runtime\n"
        "for letter in '(Pdb) ': os.write(1, letter.encode()); time.sleep(0.05)\n"
        "hf_runtime.set_watchdog_time(1)\nos.write(1, b'ready')\nos.read(0, 1)\nos.write(1, b'went on')"
    )
    with on_a_terminal([*WATCHED, sys.executable, tmp_path / "job.py"]) as (manager, expect, press):
        expect(b"ready")
        time.sleep(2)
        press(b"\n")
        assert b"Watchdog" not in expect(b"went on")
        assert manager.wait(60) == 0


def test_a_job_on_a_terminal_can_print_and_save_after_its_manager_is_killed(tmp_path):
    code = f"""
        start(); print("pid", os.getpid(), "."); until(should_suspend)
        print("x" * 200_000, "done"); open("{tmp_path}/saved", "w")
    """
    shell = ["sh", "-c", '"$@"; exec sleep 600', "sh"]
    with on_a_terminal([*shell, *WATCHED, *python(code)]) as (_, expect, _):
        expect(b"pid")
        pid = int(expect(b"."))
        os.kill(psutil.Process(pid).ppid(), signal.SIGKILL)
        expect(b"done")
        until(lambda: not is_alive(pid))
    assert (tmp_path / "saved").exists()
