"""Only what can be seen to advance excuses a stall."""

import fcntl
import sys

from spawn_jobs import needs_torch

STEPS = "import hf_spawn, subprocess, threading\nfor step in range(3): hf_spawn.progress(step)\n"
WRITE = """
def write(seconds):
    for _ in range(10 * seconds):
        Path(f"shard-{os.getpid()}").write_bytes(bytes(1 << 18)); time.sleep(0.1)
"""


def side_by_side(jobs, sources, *flags, **options):
    """These jobs mostly sleep, so they share their time."""
    return {
        name: jobs.launch("--log-dir", name, *flags, jobs.write(STEPS + source, f"{name}.py"), **options)
        for name, source in sources.items()
    }


def test_a_deadlock_is_ended_whatever_it_is_called_and_a_long_save_is_not(jobs):
    stuck = {
        "name": "def save_checkpoint(): time.sleep(999)\nsave_checkpoint()",
        "chatty": "def save_model():\n while True: print('x' * 999); time.sleep(0.1)\nsave_model()",
        "client": "def wait_for_client(): time.sleep(999)\nwait_for_client()",
        "phase": "with hf_spawn.phase('evaluation'): time.sleep(999)",
    }
    healthy = {
        "in_thread": WRITE + "with hf_spawn.phase('saving'):\n"
        " t = threading.Thread(target=write, args=(20,)); t.start(); t.join()",
        "in_child": WRITE + "def save_checkpoint():\n"
        " if not os.fork(): write(5); os._exit(0)\n os.wait()\nsave_checkpoint()",
    }
    started = side_by_side(jobs, stuck | healthy, "--step-timeout", 2)
    for name in stuck:
        assert started[name].wait(1).failure(name)["first_cause"]["message"].startswith("no step for 2 s")
    assert "nothing advances while in evaluation" in started["phase"].output
    for name in healthy:
        started[name].wait(0)


def test_a_function_that_spins_is_not_saving(jobs):
    jobs.run(STEPS + "def save_state():\n while True: pass\nsave_state()", "--step-timeout", 1, ranks=1).wait(
        1
    )


@needs_torch
def test_a_build_lock_is_removed_only_if_we_killed_its_holder_and_is_no_excuse(jobs):
    source = """
    from torch.utils import cpp_extension
    def build(*args, **kwargs):
        attempt or os._exit(1)
    cpp_extension._write_ninja_file_and_build_library = build
    cpp_extension._import_module_from_library = lambda *args, **kwargs: None
    import hf_spawn; hf_spawn.progress()
    cpp_extension.load("ours", [__file__], build_directory=".")
    print("built")
    cpp_extension.load("theirs", [__file__], build_directory="theirs")
    """
    (jobs.folder / "theirs").mkdir()
    with open(jobs.folder / "theirs/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # up to torch 2.13, the file alone is the lock
        job = jobs.run(source, "--max-restarts", 1, "--step-timeout", 3, ranks=1, torch=True).wait(1)
    assert job.starting("built")
    assert (jobs.folder / "theirs/lock").exists()
    waits_in = job.failure()["first_cause"]["traceback"].splitlines()[-1]
    if "/filelock/" not in waits_in:
        assert "file_baton.py" in waits_in
        assert [*jobs.folder.rglob("lock")] == [jobs.folder / "theirs/lock"]


def test_a_rank_that_is_writing_finishes_its_save_when_another_fails(jobs):
    source = """
    import hf_spawn
    if rank:
        wait_for("saving"); sys.exit(3)
    with hf_spawn.phase("saving"):
        Path("saving").touch()
        for _ in range(45):
            Path("shard").write_bytes(bytes(1 << 16)); time.sleep(0.1)
        Path("saved").touch()
    time.sleep(999)
    """
    assert jobs.run(source).wait(1).failure()["stopped_ranks"] == [0]
    assert (jobs.folder / "saved").exists()


def test_the_default_time_after_a_signal_does_not_cut_short_a_save_that_is_writing(jobs):
    source = f"""{WRITE}
signal.signal(signal.SIGTERM, lambda *_: (write(5), Path("saved").touch(), time.sleep(999)))
print("ready"); time.sleep(999)
"""
    hurried = (
        "import sys; from hf_spawn._cli import main, to_config; "
        "to_config._grace = lambda *_: to_config.Grace(0.1); sys.exit(main.main())"
    )
    job = jobs.command(sys.executable, "-c", hurried, jobs.write(source), env=jobs.hide_torch())
    job.expect("ready")
    job.process.terminate()
    job.wait(143)
    assert (jobs.folder / "saved").exists()
