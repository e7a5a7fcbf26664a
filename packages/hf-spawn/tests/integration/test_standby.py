"""A restart finds its imports made, and behaves as if they had not been."""

import os
import shutil
import signal
import sys

import pytest

from spawn_jobs import free_port, needs_torch, wait_until

FORKED_OR_NOT = pytest.mark.parametrize("mode", [[], ["--no-preload"]], ids=["forked", "fresh"])
TOP = "import os, sys\nready = sorted({'first', 'second', 'third'} & set(sys.modules))\n"
BOTTOM = """
import hf_spawn, signal
print("result", ready, result)
if os.environ["TORCHELASTIC_RESTART_COUNT"] != os.environ["TORCHELASTIC_MAX_RESTARTS"]:
    hf_spawn.progress(1)
    signal.pause()
"""


def start(jobs, source, *flags, restarts=1, torch=False, **modules):
    for name, text in {"first": "", "second": "", "third": "", **modules}.items():
        jobs.write(text, f"app/{name}.py", prelude="")
    jobs.write(TOP + source + BOTTOM, "app/train.py", prelude="")
    return jobs.launch("--max-restarts", restarts, *flags, "app/train.py", "--size=3", torch=torch)


def named(job, prefix):
    return [process for process in job.alive() if process.name().startswith(prefix)]


def kill_when_ready(job, meanwhile=lambda: None):
    job.expect("result", len(job.starting("result")) + 1)
    assert wait_until(lambda: named(job, "hf-ready"))
    meanwhile()
    os.kill(named(job, "hf-rank")[0].pid, signal.SIGKILL)


def restarted(job, meanwhile=lambda: None):
    """What the second attempt says."""
    kill_when_ready(job, meanwhile)
    return [line for line in job.wait().lines if line.startswith("result")][-1].removeprefix("result ")


@FORKED_OR_NOT
def test_each_restart_finds_the_imports_made_and_none_of_the_script_run(jobs, mode):
    source = "print('top')\nos.environ['X'] = 'set'\nimport first\nimport second\nresult = first.seen"
    first = "import os, sys; print('imported'); seen = os.environ['RANK'], os.environ['X'], sys.argv[1]"
    job = start(jobs, source, *mode, restarts=2, first=first)
    kill_when_ready(job)
    assert restarted(job) == "['first', 'second'] ('0', 'set', '--size=3')"
    assert (len(job.starting("top")), len(job.starting("imported"))) == (3, 3)
    assert not job.alive()


def test_a_script_behind_a_module_that_runs_it_has_its_imports_made(jobs):
    runner = """
        import os, runpy, sys
        class Hook:
            patches_loaded_modules = True
            def find_spec(self, *args): pass
        sys.meta_path.insert(0, Hook())
        sys.argv = sys.argv[1:]
        sys.path[0] = os.path.abspath("app")
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    jobs.write(runner, "runner.py", prelude="")
    job = start(jobs, "import first\nresult = first.argv", "-m", "runner", first="from sys import argv")
    assert restarted(job) == "['first'] ['app/train.py', '--size=3']"


@pytest.mark.parametrize(
    ("between", "second", "result", "reason"),
    [
        ("first.f = lambda: 2", "from first import f; x = f()", 2, "the script changes first.f first"),
        ("first.C.size = 2", "import first; x = first.C.size", 2, "the script changes first.C.size first"),
        ("first.D['a'] = 2", "import first; x = first.D['a']", 2, "the script changes first.D.a first"),
        ("os.environ['X'] = str(len(sys.argv))", "import os; x = os.environ['X']", 2, "changes X first"),
        ("if os.path.exists('no'): sys.argv.append('-r')", "x = 0", 0, "line 4 of the script changes"),
        ("os.environ['X'] = 'a' if os.path.exists('no') else 'b'", "x = 0", 0, "changes its variables"),
        ("import logging; logging.root.setLevel(5)", "x = 0", 0, "the script changes"),
        ("import signal; signal.signal(signal.SIGUSR1, print)", "x = 0", 0, "a signal's handler"),
        ("", "import os; x = os.system('true')", 0, "importing second starts a process"),
        ("import random; random.seed(1)", "import random; x = random.randrange(99)", 17, "random state"),
        ("from first import f", "import first; first.f = lambda: 2; x = 0", 0, "second replaces first.f"),
        (
            "",
            "import os; x = os.environ['TORCHELASTIC_RESTART_COUNT']",
            1,
            "reads TORCHELASTIC_RESTART_COUNT",
        ),
    ],
)
def test_an_import_that_depends_on_what_came_before_it_is_left_out_and_named(
    jobs, between, second, result, reason
):
    source = f"import first\n{between}\nimport second\nresult = second.x"
    job = start(jobs, source, first="f = lambda: 1\nD = {'a': 1}\nclass C: size = 1", second=second)
    said = restarted(job)
    assert said.startswith("['first'")
    assert said.endswith(f"] {result}")
    (line,) = job.starting("hf-spawn: a restart has to import second: ")
    assert reason in line


@needs_torch
def test_a_standby_stops_short_of_the_device_inside_an_import(jobs):
    note = "import os; open('app.log', 'a').write(__name__ + ' ')\n"
    first = "import second, third"
    third = note + "import torch; torch.cuda.is_initialized = lambda: True; torch.cuda.current_device = int"
    job = start(jobs, "import first\nresult = 0", torch=True, first=first, second=note, third=third)
    seen = []
    restarted(job, lambda: seen.extend((jobs.folder / "app.log").read_text().split()))
    assert seen == ["second", "third", "second"]
    assert job.starting("hf-spawn: a restart has to import first: importing first initialises CUDA")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_may_ask_git_for_its_commit_ahead_as_megatron_does(jobs):
    first = "import subprocess; subprocess.run(['git', 'rev-parse', 'HEAD'], capture_output=True)"
    job = start(jobs, "import first\nresult = 0", first=first)
    assert (restarted(job), "has to import" in job.output) == ("['first'] 0", False)


def test_a_standby_takes_no_step(jobs):
    job = start(jobs, "import first\nresult = 0", first="import hf_spawn; hf_spawn.progress()")
    assert restarted(job) == "[] 0"
    assert "importing first takes training steps" in job.output


@pytest.mark.parametrize("ending", ["'log', 'w', 1)", "'new', 'w', 1); import os; os.rename('new', 'log')"])
def test_a_standby_destroys_nothing_of_the_running_job(jobs, ending):
    source = "import first\nresult = first.log.write(os.environ['TORCHELASTIC_RESTART_COUNT'] + '\\n')"
    job = start(jobs, source, first=f"log = open({ending}")
    log, seen = jobs.folder / "log", []
    restarted(job, lambda: seen.append(log.read_text()))
    assert (seen, log.read_text()) == (["0\n"], "1\n")


@FORKED_OR_NOT
@pytest.mark.parametrize("name", ["app/first.py", "app/train.py", "settings", "marker"])
def test_a_standby_is_dropped_when_a_file_that_it_has_read_changes(jobs, mode, name):
    (jobs.folder / "settings").write_text("old")
    first = "import os; x = open('settings').read(), os.path.exists('marker')"
    job = start(jobs, "import first\nresult = 0", *mode, first=first)

    def change():
        with (jobs.folder / name).open("a") as file:
            file.write("\n")

    assert restarted(job, change) == "[] 0"
    assert f"{name} has changed" in job.output


@pytest.mark.parametrize(
    "look", ["os.path.realpath('latest')", "os.path.getsize('app/rows')", "os.listdir(sys.path[0])"]
)
def test_a_standby_is_dropped_when_what_a_users_module_has_looked_at_changes(jobs, look):
    jobs.write("", "app/rows", prelude="")
    (link := jobs.folder / "latest").symlink_to("step-1")
    job = start(jobs, "import first\nresult = 0", first=f"import os, sys; x = {look}")

    def change():
        link.unlink()
        link.symlink_to("step-2")
        (jobs.folder / "app/rows").write_text("more")
        (jobs.folder / "app/step-2").touch()

    assert restarted(job, change) == "[] 0"


@needs_torch
def test_an_import_does_not_get_ahead_of_the_scripts_choice_of_precision(jobs):
    choose = "import torch; torch.set_float32_matmul_precision({!r})"
    source = f"{choose.format('medium')}\nimport first\nresult = torch.get_float32_matmul_precision()"
    assert restarted(start(jobs, source, torch=True, first=choose.format("highest"))) == "[] highest"


def test_a_job_restarts_although_its_standby_was_killed(jobs):
    job = start(jobs, "import first\nresult = 0")

    def kill_standby():
        named(job, "hf-ready")[0].kill()
        assert wait_until(lambda: not named(job, "hf-ready"))

    assert restarted(job, kill_standby) == "[] 0"


def test_an_error_in_an_import_reads_as_under_python(jobs):
    jobs.write("1 / 0", "first.py", prelude="")
    jobs.write("import first", prelude="")
    fresh = jobs.command(sys.executable, "train.py").wait(1)
    assert (
        fresh.output in jobs.launch("--max-restarts", 1, "train.py").wait(1).output.partition("hf-spawn:")[0]
    )


STORE = """
import psutil, torch.distributed as dist
store = dist.TCPStore(os.environ["MASTER_ADDR"], port := int(os.environ["MASTER_PORT"]))
listens = lambda process: any(each.laddr.port == port for each in process.net_connections())
(server,) = filter(listens, psutil.Process().parent().children(recursive=True))
print("store", store.add("attempts", 1), server.ppid(), server.ppid() != os.getppid())
sys.exit(attempt < 2)
"""


@needs_torch
def test_each_attempt_gets_an_empty_store_from_one_process_that_has_imported_torch(jobs):
    flags = ["--no-preload", "--no-standby", "--max-restarts", 2, "--master-port", free_port()]
    lines = jobs.run(STORE, *flags, ranks=1, torch=True).wait(0).starting("store")
    assert lines == [lines[0]] * 3
    assert lines[0].split()[1::2] == ["1", "True"]


TWO_THREADS = """
import os, threading
from hf_spawn._rank.imports import guard as module

is_inside, may_go_on, stamp = threading.Event(), threading.Event(), module.stamp

def slow_stamp(name):
    if name.endswith("slow"):
        is_inside.set()
        may_go_on.wait()
    elif is_checking:
        may_go_on.set()
        thread.join()
    return stamp(name)

module.stamp, is_checking = slow_stamp, False
guard = module.Guard(print)
thread = threading.Thread(target=os.path.exists, args=["slow"], daemon=True)
os.path.exists("earlier")
thread.start()
is_inside.wait()
os.path.exists("wanted")
guard.close()
open("wanted", "w").close()
is_checking = True
print("changed:", os.path.basename(guard.changed_file()))
"""


def test_another_thread_among_the_files_neither_hides_a_change_nor_breaks_the_check(jobs):
    job = jobs.command(sys.executable, jobs.write(TWO_THREADS, prelude=""))
    assert job.wait().lines == ["changed: wanted"]
