"""Steps, phases and the limits on them, in real jobs."""

import json
import os
import signal
import sys

import pytest

import hf_spawn
from spawn_jobs import needs_torch, wait_until

TRAIN = """
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    def step():
        model(torch.ones(4)).sum().backward()
        dist.all_reduce(model.weight.grad)
        optimizer.step()
"""


def report(job):
    return hf_spawn.read_report(job.folder / "logs")


@needs_torch
@pytest.mark.parametrize("start", [[], ["--no-preload"]], ids=["forked", "fresh"])
def test_an_unchanged_script_that_hangs_is_ended_however_much_it_prints(jobs, start):
    source = (
        TRAIN
        + """
    import threading
    def chat():
        while True:
            print("alive"); time.sleep(0.1)
    threading.Thread(target=chat, daemon=True).start()
    for _ in range(7):
        step()
    if rank == 1:
        time.sleep(999)
    step()
    """
    )
    job = jobs.run(source, "--step-timeout", 3, *start, torch="joined").wait(1)
    (incident,) = report(job)["incidents"]
    assert (incident["kind"], incident["rank"], report(job)["steps"]) == ("hang", 1, 7)
    assert incident["message"].startswith("no step for 3 s")
    assert incident["lost_s"] > 3


@needs_torch
@pytest.mark.parametrize(
    ("body", "steps"),
    [
        ("first.step(); second.step()", 6),
        ("first.step(); hf_spawn.progress()", 6),
        ("first.step(); poll(); hf_spawn.progress(i + 1)", 6),
        ("first.step(); first.step(); hf_spawn.progress(i + 1)", 7),
        ("first.step()\n        with hf_spawn.phase('evaluation'): second.step(); poll()", 6),
    ],
)
def test_a_step_is_counted_once_whoever_reports_it(jobs, body, steps):
    source = f"""
    import hf_spawn, torch
    first, second = (torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1) for _ in range(2))
    def poll(): hf_spawn.progress()
    for i in range(6):
        {body}
    """
    assert report(jobs.run(source, ranks=1, torch=True).wait(0))["steps"] == steps


@needs_torch
def test_a_script_that_saves_with_torch_alone_gets_its_saves_and_redone_steps_counted(jobs):
    source = """
    weight = torch.ones(1, requires_grad=True)
    optimizer, done = torch.optim.Adam([weight]), 0
    if attempt:
        state = torch.load("saved.pt")
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    for step in range(done + 1, 11):
        weight.sum().backward(); optimizer.step(); time.sleep(0.02)
        if step == 4:
            torch.save({"optimizer": optimizer.state_dict(), "step": step}, "saved.pt")
        if step == 7 and not attempt:
            sys.exit(3)
    """
    found = report(jobs.run(source, "--max-restarts", 1, ranks=1, torch="joined").wait(0))
    assert [(each["first_step"], each["last_step"]) for each in found["attempts"]] == [(1, 7), (5, 10)]
    assert (found["steps"], found["saves"], found["restores"], found["notes"]) == (10, 1, 1, [])
    assert found["time_s"]["redone"] > 0


@needs_torch
def test_a_compiled_model_and_optimizer_run_unbroken_and_compiling_is_no_hang(jobs):
    source = """
    def slow_backend(graph, inputs):
        time.sleep(4)
        return graph.forward
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(8):
        run = torch.compile(model, backend=slow_backend) if step >= 4 else model
        run(torch.ones(4)).sum().backward()
        (torch.compile(optimizer.step, backend="eager") if step >= 4 else optimizer.step)()
    """
    found = report(jobs.run(source, "--step-timeout", 3, ranks=1, torch="joined").wait(0))
    assert found["steps"] == 8


@pytest.mark.parametrize(
    "pause",
    [
        "with hf_spawn.phase('evaluation'): time.sleep(4 * (rank == 0))",
        "with hf_spawn.phase('saving'): time.sleep(4)",
        "rank or save_checkpoint(4096)",
        "rank or dump(1 << 18)",
    ],
)
def test_phases_and_saves_may_outlast_both_limits(jobs, pause):
    source = f"""
    import hf_spawn
    def dump(size):
        for _ in range(40):
            Path("saved").write_bytes(bytes(size)); time.sleep(0.1)
    def save_checkpoint(size): dump(size)
    meet()
    for step in range(3): hf_spawn.progress(step)
    {pause}
    meet("again")
    hf_spawn.progress(3)
    """
    jobs.run(source, "--step-timeout", 2, "--hang-timeout", 2).wait(0)


@needs_torch
def test_a_save_that_waits_for_a_hung_rank_is_that_ranks_hang(jobs):
    source = (
        TRAIN
        + """
    import hf_spawn
    step(); step(); step()
    time.sleep(999 * (rank == 1))
    with hf_spawn.phase("saving"):
        dist.barrier()
    """
    )
    job = jobs.run(source, "--step-timeout", 2, ranks=3, torch="joined").wait(1)
    assert job.failure()["first_cause"]["rank"] == 1


def test_a_phase_has_its_own_limit(jobs):
    job = jobs.run(
        "import hf_spawn\nhf_spawn.progress()\nwith hf_spawn.phase('eval', 1): time.sleep(999)"
    ).wait(1)
    assert report(job)["time_s"]["stalled"] > 1
    assert job.failure()["first_cause"]["message"].startswith("the phase 'eval' took more than 1 s")


def test_the_startup_limit_holds_until_the_first_step_only(jobs):
    source = """
    import hf_spawn
    if attempt:
        hf_spawn.progress()
    time.sleep(4 if attempt else 999)
    """
    job = jobs.run(source, "--startup-timeout", 2, "--max-restarts", 1, ranks=1).wait(0)
    assert job.failure()["first_cause"]["message"].startswith("no first step after 2 s")


def test_quiet_steps_are_a_sign_of_life_also_behind_a_shell(jobs):
    jobs.write("import hf_spawn\nfor step in range(40): time.sleep(0.1); hf_spawn.progress(step)")
    command = ["--no-python", "sh", "-c", f"'{sys.executable}' train.py; true"]
    job = jobs.launch("--hang-timeout", 2.5, "--log-dir", "logs", "--nproc-per-node", 2, *command).wait(0)
    assert report(job)["steps"] == 40


def test_a_debuggers_prompt_is_no_hang(jobs):
    source = """
    import hf_spawn
    hf_spawn.progress(); hf_spawn.progress(); print("ready")
    if rank == 1: breakpoint()
    meet()
    """
    job = jobs.run(source, "--step-timeout", 2, "--hang-timeout", 2, stdin=-1)
    job.expect("ready", 2)
    live = job.folder / "logs/live.json"
    assert wait_until(lambda: live.exists() and json.loads(live.read_text())["state"] == "debugging")
    assert wait_until(lambda: report(job)["time_s"]["waiting"] > 3)
    job.process.stdin.write(b"continue\n")
    job.process.stdin.close()
    job.wait(0)


def test_a_pause_of_the_whole_job_is_no_hang_and_counts_as_waiting(jobs):
    source = """
    import hf_spawn, itertools
    for step in itertools.count():
        hf_spawn.progress(step); time.sleep(0.02)
        if step == 20: print("ready")
        if Path("stop").exists(): break
    """
    job = jobs.run(source, "--step-timeout", 2)
    job.expect("ready", 2)
    processes = job.alive()
    for process in processes:
        process.suspend()
    wait_until(lambda: False, 4)
    for process in sorted(processes, key=lambda process: process.pid != job.process.pid):
        process.resume()
    wait_until(lambda: False, 1)
    (job.folder / "stop").touch()
    assert report(job.wait(0))["time_s"]["waiting"] > 3.5


def test_a_save_for_a_suspend_is_never_cut_short_by_a_limit(jobs):
    source = """
    signal.signal(signal.SIGUSR2, lambda *_: Path(f"told-{rank}").touch())
    print("ready")
    wait_for(f"told-{rank}")
    time.sleep(3 + 3 * rank)
    Path(f"saved-{rank}").touch()
    sys.exit(75)
    """
    job = jobs.run(source, "--hang-timeout", 2)
    job.expect("ready", 2)
    job.process.send_signal(signal.SIGUSR2)
    job.wait(75)
    assert len(list(job.folder.glob("saved-*"))) == 2


def test_a_suspend_in_which_a_rank_dies_is_not_reported_as_clean(jobs):
    source = "meet()\nif rank == 0: sys.exit(75)\ntime.sleep(1); os.kill(os.getpid(), 9)"
    job = jobs.run(source).wait(75)
    assert "rank 1 did not exit 75" in job.output
    assert "rank 1 did not exit 75" in report(job)["incidents"][0]["message"]


@pytest.mark.parametrize(
    ("steps", "flags", "attempts"),
    [
        ("[]", ["--max-restarts-without-progress", 2], 3),
        ("[1, 2, 3]", ["--max-restarts-without-progress", 2], 3),
        ("[attempt + 1]", ["--max-restarts-without-progress", 1], 6),
        ("[attempt // 2 + 1]", ["--max-restarts-without-progress", 2], 6),
        ("[]", ["--no-restart-exit-codes", "7,3"], 1),
        ("[]", ["--no-restart-exit-codes", "7"], 6),
    ],
)
def test_restart_limits(jobs, steps, flags, attempts):
    source = f"import hf_spawn\nfor step in {steps}: hf_spawn.progress(step)\nsys.exit(3)"
    job = jobs.run(source, "--max-restarts", 5, *flags, ranks=1).wait(1)
    assert len(report(job)["attempts"]) == attempts
    assert ("no restart: " in job.output) == (attempts < 6)


@needs_torch
@pytest.mark.parametrize("reduce", ["ddp", "by hand"])
def test_a_straggler_is_named_while_the_job_runs(jobs, reduce):
    source = f"""
    model = torch.nn.Linear(4, 1)
    model.register_buffer("mask", torch.ones(1))
    if {reduce == "ddp"}:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    while True:
        time.sleep(0.1 if rank == 2 else 0.05)
        model(torch.ones(4)).sum().backward()
        if {reduce != "ddp"}:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        optimizer.step()
    """
    job = jobs.run(source, ranks=3, torch="joined")
    job.expect(f"hf-spawn: rank 2 (host {os.uname().nodename}) is a straggler")
    (straggler,) = wait_until(lambda: report(job)["stragglers"])
    assert straggler["rank"] == 2
    assert 1.4 < straggler["slowdown"] < 2.2


@pytest.mark.stress
def test_a_stall_is_reported_and_left_alone_and_auto_ends_it(jobs):
    source = """
    import hf_spawn
    for step in range(20): hf_spawn.progress(step); time.sleep(0.05)
    def stuck_here(): wait_for("go")
    stuck_here()
    """
    free, limited = jobs.run(source), jobs.run(source, "--step-timeout", "auto", "--log-dir", "auto")
    limited.wait(1)
    assert limited.failure("auto")["first_cause"]["message"].startswith("no step for 30 s")
    free.expect("the job is left running")
    (jobs.folder / "go").touch()
    assert "stuck_here" in report(free.wait(0))["stalls"][0]["stack"]


def test_a_preloaded_module_that_reads_its_rank_is_imported_in_each_rank(jobs):
    jobs.write("import os\nRANK = os.environ.get('RANK', '0')", "early.py", prelude="")
    job = jobs.run("import early\nprint('saw', early.RANK)", "--preload", "early").wait(0)
    assert job.starting("saw") == ["saw 0", "saw 1"]
    assert "importing early reads RANK" in job.output


def test_outside_a_job_the_calls_do_nothing_but_refuse_nonsense():
    with hf_spawn.phase("evaluation", 5):
        assert hf_spawn.progress(3) is None
    with pytest.raises(TypeError, match="whole number"):
        hf_spawn.progress(1.5)
    with pytest.raises(ValueError, match="above 0"), hf_spawn.phase("evaluation", float("nan")):
        pass


def test_checkpoints_numbered_by_epoch_are_not_taken_for_steps(jobs):
    source = """
    import hf_spawn
    with hf_spawn.phase("restoring"): hf_spawn.progress(3 * attempt)
    for epoch in range(3 * attempt + 1, 3 * attempt + 4 - attempt):
        for _ in range(8): hf_spawn.progress()
        with hf_spawn.phase("saving"): hf_spawn.progress(epoch)
    sys.exit(attempt < 2)
    """
    found = report(
        jobs.run(source, "--max-restarts", 5, "--max-restarts-without-progress", 1, ranks=1).wait(0)
    )
    assert (found["steps"], found["time_s"]["redone"]) == (48, 0)
    assert "no known numbers" in found["notes"][0]


def test_neither_another_threads_phase_nor_a_readers_name_hides_steps_or_a_hang(jobs):
    source = """
    import hf_spawn, threading
    def upload():
        with hf_spawn.phase("saving"):
            hf_spawn.progress(1000); Path("uploading").touch(); time.sleep(999)
    def load_file(): time.sleep(999)
    threading.Thread(target=upload, daemon=True).start()
    wait_for("uploading")
    for step in range(1, 21): hf_spawn.progress(step)
    load_file()
    """
    assert report(jobs.run(source, "--step-timeout", 1, ranks=1).wait(1))["steps"] == 20


def test_the_steps_of_another_rank_count_where_rank_0_takes_none(jobs):
    job = jobs.run("import hf_spawn\nfor step in range(40 * rank): hf_spawn.progress()").wait(0)
    assert report(job)["steps"] == 40


@needs_torch
def test_a_new_optimizer_on_loaded_weights_is_not_taken_for_a_fresh_start(jobs):
    source = """
    weight = torch.load("weight.pt") if attempt else torch.ones(1, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    for _ in range(9 - attempt):
        weight.sum().backward(); optimizer.step()
    torch.save(weight, "weight.pt")
    sys.exit(attempt < 2)
    """
    flags = ["--max-restarts", 5, "--max-restarts-without-progress", 1]
    found = report(jobs.run(source, *flags, ranks=1, torch="joined").wait(0))
    assert (found["steps"], len(found["notes"])) == (9 + 8 + 7, 1)
