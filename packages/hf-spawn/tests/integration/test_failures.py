import json
import random
import shutil
import sys
from pathlib import Path

import pytest

import hf_spawn
from spawn_jobs import needs_torch

FAULTS = {
    "exception": ("exception", "raise ValueError('seeded')"),
    "exit": ("exit", "sys.exit(3)"),
    "hard exit": ("exit", "os._exit(4)"),
    "segfault": ("signal", "import ctypes; ctypes.string_at(0)"),
    "kill": ("signal", "os.kill(os.getpid(), signal.SIGKILL)"),
    "hang": ("hang", "time.sleep(999)"),
    "native hang": ("hang", "import ctypes; libc = ctypes.PyDLL(None); libc.pause(); libc.pause()"),
    "stopped": ("hang", "os.kill(os.getpid(), signal.SIGSTOP); time.sleep(999)"),
}
CAMPAIGN = """
    import json, torch, torch.distributed as dist
    code, culprit, moment = json.loads(Path("faults.json").read_text())[attempt]
    def perhaps(now):
        if (rank, now) == (culprit, moment):
            exec(code)
    perhaps(0)
    dist.init_process_group("gloo")
    for step in range(1, 4):
        perhaps(step)
        dist.all_reduce(torch.ones(8))
        print("step", step)
"""


@needs_torch
@pytest.mark.parametrize(
    "count", [8, pytest.param(200, marks=[pytest.mark.stress, pytest.mark.timeout(1800)])]
)
def test_seeded_faults_are_blamed_on_the_right_rank(jobs, count):
    """Each restart meets the next fault. Moment 0 is before the ranks have met."""
    seeded = random.Random(count)
    faults = [(name, seeded.randrange(4), seeded.randrange(4)) for name in list(FAULTS) * (count // 8)]
    (jobs.folder / "faults.json").write_text(json.dumps([(FAULTS[n][1], *rest) for n, *rest in faults]))
    jobs.run(CAMPAIGN, "--max-restarts", count - 1, "--hang-timeout", 2, ranks=4, torch=True).wait(1)
    (run,) = (path for path in (jobs.folder / "logs").iterdir() if path.is_dir())
    causes = [
        json.loads((run / f"attempt_{n}/failure.json").read_text())["first_cause"] for n in range(count)
    ]
    assert [(c["kind"], c["rank"]) for c in causes] == [(FAULTS[name][0], rank) for name, rank, _ in faults]


@pytest.mark.parametrize("mode", [[], ["--no-preload"]])
def test_an_exception_is_reported_with_its_place_and_traceback(jobs, mode):
    source = "def load():\n raise KeyError('x' * 300_000)\nmeet()\nload() if rank == 1 else time.sleep(999)"
    job = jobs.run(source, *mode, ranks=3).wait(1)
    report = job.failure()
    cause = report["first_cause"]
    assert (report["version"], cause["kind"], cause["rank"], report["stopped_ranks"]) == (
        1,
        "exception",
        1,
        [0, 2],
    )
    assert "x" * 3000 in cause["traceback"]
    assert "x" * 300_000 in job.output  # the rank's own stderr has all of it
    assert "in load" in cause["traceback"]
    assert "hf_spawn" not in cause["traceback"]
    assert f"first cause: rank 1 (host {cause['host']}, device {cause['device']}, pid" in job.output


def test_a_segfault_comes_with_the_python_stack(jobs):
    job = jobs.run("import ctypes\ndef kernel():\n ctypes.string_at(0)\nrank and kernel()").wait(1)
    cause = job.failure()["first_cause"]
    assert (cause["rank"], cause["signal"]) == (1, "SIGSEGV")
    assert "in kernel" in cause["traceback"]


def test_a_program_that_is_not_python_is_reported_with_its_last_words(jobs):
    job = jobs.launch("--log-dir", "logs", "--no-python", "sh", "-c", "echo no such data >&2; exit 9").wait(1)
    cause = job.failure()["first_cause"]
    assert cause["exit_code"] == 9
    assert "no such data" in cause["traceback"]


def test_a_forked_workers_failure_is_not_the_ranks(jobs):
    jobs.run("if os.fork() == 0:\n raise ValueError\nos.wait()").wait(0)


@needs_torch
def test_echoes_that_come_first_are_folded_behind_the_cause(jobs):
    source = """
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group()
            wait_for("echoed")
            raise ValueError("the real one")
        import atexit; atexit.register(Path("echoed").touch)
        dist.all_reduce(torch.ones(1))
    """
    job = jobs.run(source, torch="joined").wait(1)
    report = job.failure()
    assert report["first_cause"]["message"] == "ValueError: the real one"
    assert [echo["rank"] for echo in report["echoes"]] == [0]
    assert "rank 0 failed in a collective as a result" in job.output
    assert "by peer" not in job.output


@needs_torch
def test_a_rank_that_leaves_early_with_status_0_is_named(jobs):
    job = jobs.run("dist.barrier()\nrank or dist.all_reduce(torch.ones(1))", torch="joined").wait(1)
    assert job.failure()["first_cause"]["rank"] == 1


@needs_torch
def test_a_collective_that_times_out_blames_the_absent_rank(jobs):
    source = """
        import datetime
        meet()
        group = dist.new_group(timeout=datetime.timedelta(seconds=2))
        time.sleep(999) if rank == 1 else dist.barrier(group)
    """
    cause = jobs.run(source, torch="joined").wait(1).failure()["first_cause"]
    assert (cause["kind"], cause["rank"]) == ("hang", 1)


@needs_torch
def test_the_flight_recorder_finds_a_mismatch_where_the_stacks_are_equal(jobs):
    import torch

    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
        pytest.skip("this torch records no gloo collectives")
    source = """
        x = torch.ones(2)
        meet(); print("met")
        (dist.barrier(async_op=True) if rank == 2 else dist.all_reduce(x, async_op=True)).wait()
    """
    job = jobs.run(source, "--hang-timeout", 2, ranks=3, torch="joined", env={"TORCH_FR_BUFFER_SIZE": "99"})
    report = job.wait(1).failure()
    assert [group["ranks"] for group in report["stacks"]] == [[0, 1, 2]]
    assert report["first_cause"]["rank"] == 2
    assert "rank 2 called barrier but ranks 0-1 called all_reduce" in job.output


def test_a_hang_groups_equal_stacks_and_restarts(jobs):
    source = """
        def odd(): time.sleep(999)
        def usual(): time.sleep(999)
        meet(); print("met")
        attempt or (odd() if rank == 2 else usual())
    """
    job = jobs.run(source, "--hang-timeout", 1.5, "--max-restarts", 1, ranks=4).wait(0)
    assert "in odd" in job.failure()["first_cause"]["traceback"]
    assert "ranks 0-1, 3:" in job.lines


def test_output_from_any_rank_keeps_the_hang_timer_off(jobs):
    source = "for _ in range(30):\n rank and print('.', end='')\n time.sleep(0.1)"
    jobs.run(source, "--hang-timeout", 2, "--redirects", 3).wait(0)


def test_py_spy_gives_the_stack_behind_a_shell_script(jobs):
    if not shutil.which("py-spy", path=Path(sys.executable).parent):
        pytest.skip("py-spy is not installed")
    jobs.write("def stuck():\n print('in'); time.sleep(999)\nstuck()")
    job = jobs.launch("--hang-timeout", 2, "--no-python", "sh", "-c", f"'{sys.executable}' -u train.py; true")
    if "no Python stack" in job.wait(1).output and Path("/proc/sys/kernel/yama").exists():
        pytest.skip("Yama keeps py-spy from reading other processes")
    assert "in stuck" in job.output


def test_collect_stacks_reads_a_running_job_and_leaves_it_running(jobs):
    job = jobs.run("def idle():\n print('in'); wait_for('go')\nidle()")
    job.expect("in", 2)
    assert hf_spawn.collect_stacks(job.process.pid).count("in idle") in (1, 2)
    (jobs.folder / "go").touch()
    job.wait(0)


def test_restarts_are_counted_and_run_out(jobs):
    job = jobs.run("print('attempt', attempt); sys.exit(1)", "--max-restarts", 2, ranks=1).wait(1)
    assert job.starting("attempt") == ["attempt 0", "attempt 1", "attempt 2"]
    jobs.run("").wait(0)
    assert not (jobs.folder / "logs/failure.json").exists()


def test_the_failing_rank_runs_its_exit_handlers_and_the_exception_hooks(jobs):
    entries = "[hf_spawn.exception_hooks]\nbroken = hooks:absent\nworks = hooks:hook\n"
    jobs.write(entries, "no_torch/hooks-1.dist-info/entry_points.txt", prelude="")
    jobs.write("Name: hooks\nVersion: 1\n", "no_torch/hooks-1.dist-info/METADATA", prelude="")
    jobs.write("def hook(error): print('hook', repr(error))", "no_torch/hooks.py", prelude="")
    source = """
        import atexit
        assert "hooks" not in sys.modules
        if rank:
            atexit.register(lambda: (time.sleep(0.3), print("cleaned up")))
            raise ValueError("bad")
    """
    job = jobs.run(source).wait(1)
    assert job.starting("hook") == ["hook ValueError('bad')"]
    assert "cleaned up" in job.lines


@pytest.mark.parametrize("ending", ["raise KeyError(huge)", "sys.exit(huge)"])
def test_a_huge_message_is_cut_in_every_report_and_keeps_its_ends(jobs, ending):
    source = f"huge = 'first' + 'x\\n' * 2_000_000 + 'last'\ndef fails(): {ending}\nfails()"
    job = jobs.run(source, "--redirects", 3, ranks=1).wait(1)
    cause = job.failure()["first_cause"]
    assert all(part in cause["message"] for part in ("first", "characters cut", "last"))
    assert "in fails" in cause["traceback"] or "exit" in ending
    sizes = [(jobs.folder / "logs" / name).stat().st_size for name in ("failure.json", "events.jsonl")]
    assert max(len(job.output), *sizes) < 100_000
