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

from runtime_harness import CLI, PATIENCE_S, environment, is_alive, python, run, until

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


def test_a_save_and_a_restore_are_not_hangs(tmp_path):
    pytest.importorskip("torch")
    code = f"c = Checkpointer('{tmp_path}'); c.save(1, dict(x=Slow())); print(c.restore(dict(x=Slow())))"
    assert run([*WATCHED, *python(SLOW + code + "; time.sleep(600)")], status=124).stdout == "1\n"


def test_a_snapshot_is_spared_but_for_less_long_than_a_save(tmp_path):
    pytest.importorskip("torch")
    manager = """
        from hf_runtime import _cli, _manager
        import hf_runtime._manager.watchdog
        _manager.watchdog.ALLOWED_S[_manager.watchdog.Task.SNAPSHOT] = 4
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


def test_a_breakpoint_works_on_a_terminal_and_under_hf_spawn_only_its_prompt_is_spared(tmp_path):
    pytest.importorskip("hf_spawn")
    launcher = ["-m", "hf_spawn", "--standalone", "--no-preload"]
    (tmp_path / "job.py").write_text(
        "import pdb, time, hf_runtime\nanswer = 41\nhf_runtime.set_watchdog_time(1)\nbreakpoint()\ntime.sleep(600)"
    )
    with on_a_terminal([*WATCHED, sys.executable, *launcher, tmp_path / "job.py"]) as (
        manager,
        expect,
        press,
    ):
        expect(b"(Pdb) ")
        time.sleep(7)
        press(b"p answer + 1\n")
        assert b"Watchdog" not in expect(b"42\r\n")
        press(b"c\n")
        expect(b"Watchdog")
        assert manager.wait(60) == 124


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
