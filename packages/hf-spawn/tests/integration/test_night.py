"""A job that looks after itself, and tells someone."""

import json
import signal
import textwrap

import pytest

import hf_spawn
from spawn_jobs import free_port, needs_torch, wait_until

TELL = ["--on-incident", "cat >> told"]
DIVERGING = """
    import hf_spawn
    print("from", os.environ.get("HF_SPAWN_DIVERGED_STEP"))
    for step in range(1, 9):
        meet(f"step{step}")
        hf_spawn.progress(step, loss=float("nan") if %s else 1 / step)
"""


def told(jobs, count):
    path = jobs.folder / "told"
    assert wait_until(lambda: path.exists() and path.read_text().count("\n") >= count)
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each["time"])


def nodes(jobs, source, names, *flags):
    """The first two have the places, and the others are spares."""
    script, port, started = (
        jobs.write("print('running'); wait_for('go')\n" + textwrap.dedent(source)),
        free_port(),
        [],
    )
    flags += (
        "--nnodes",
        2,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"127.0.0.1:{port}",
        "--log-dir",
        "logs",
    )
    for name in names:
        conf = f"is_host={int(name == 'a')},keep_alive_max_attempt=20,read_timeout=300"
        own = ["--local-addr", "127.0.0.1", "--max-restarts", 8, "--rdzv-conf", conf]
        started.append(jobs.launch(*flags, *own, script, torch=True, env={"BOX": name}))
        if len(started) > 1:
            started[-1].expect("running" if len(started) == 2 else "hf-spawn: waiting as a spare")
    (jobs.folder / "go").touch()
    return started


def states(jobs):
    return [each["state"] for each in hf_spawn.read_report(jobs.folder / "logs")["hosts"]]


@needs_torch
def test_a_spare_takes_the_place_of_a_node_that_fails_twice_running_although_that_hosts_the_store(jobs):
    source = "meet()\nif os.environ['BOX'] == 'a': raise RuntimeError('uncorrectable ECC error')"
    check = ["--health-check", 'echo "$HF_SPAWN_BLAMED:$HF_SPAWN_BLAMED_RANK" >> checked-$BOX']
    bad, good, spare = (job.wait(0) for job in nodes(jobs, source, "abc", *check, *TELL))
    assert [len(job.starting("running")) for job in (bad, good, spare)] == [2, 3, 1]
    assert "twice running, and has given its place to a spare" in good.output
    assert states(jobs) == ["replaced"]
    checks = [(jobs.folder / f"checked-{name}").read_text().split()[:2] for name in "ab"]
    assert checks == [["0:", "1:0"], ["0:", "0:0"]]
    assert [(each["kind"], each["rank"]) for each in told(jobs, 2)] == [("exception", 0)] * 2


@needs_torch
@pytest.mark.parametrize(
    ("names", "words", "state"),
    [
        ("abc", "so the cause is the data or the model", "cleared"),
        ("ab", "no spare can try it. The cause is either the hardware of host", "kept"),
    ],
)
def test_a_step_that_always_diverges_is_tried_on_a_spare_and_then_ends_the_job(jobs, names, words, state):
    source = DIVERGING % "(step, rank) == (5, 1)"
    started = nodes(jobs, source, names, "--on-divergence", "restart", *TELL)
    assert words in started[0].wait(1).output
    assert "not finite at step 5" in started[0].output
    assert len(started[0].starting("running")) == len(names)
    started[-1].wait(1)
    assert states(jobs) == [state]
    assert [each["kind"] for each in told(jobs, 4)] == ["divergence"] * 3 + ["failed"]


@needs_torch
def test_a_divergence_is_seen_although_the_first_node_has_finished(jobs):
    source = """
        import hf_spawn, psutil
        if not rank: Path("pid").write_text(str(os.getpid()))
        meet()
        while rank and psutil.pid_exists(int(Path("pid").read_text())): time.sleep(0.01)
        hf_spawn.progress(1, loss=float("inf") if rank > attempt else 1.0)
    """
    first, _ = (job.wait(0) for job in nodes(jobs, source, "ab", "--on-divergence", "restart"))
    assert (first.failure()["first_cause"]["kind"], len(first.starting("running"))) == ("divergence", 2)


def test_a_divergence_that_passes_makes_its_node_a_suspect(jobs):
    flags = ["--on-divergence", "restart", "--max-restarts", 1]
    job = jobs.run(DIVERGING % "(step, rank, attempt) == (5, 1, 0)", *flags).wait(0)
    assert job.starting("from") == ["from 5"] * 2 + ["from None"] * 2
    assert (job.failure()["first_cause"]["rank"], states(jobs)) == (1, ["suspect"])


@pytest.mark.parametrize(("condition", "rank"), [("step > 5 - rank", 1), ("step >= 5", None)])
def test_by_default_a_divergence_is_reported_once_with_the_rank_that_had_it_first(jobs, condition, rank):
    job = jobs.run(DIVERGING % condition, *TELL).wait(0)
    assert job.output.count("not finite (nan) at step 5") == 1
    report = hf_spawn.read_report(jobs.folder / "logs")
    assert [(each["kind"], each["rank"]) for each in report["incidents"]] == [("divergence", rank)]
    assert told(jobs, 1) == report["incidents"]
    assert json.dumps(report, allow_nan=False)


@pytest.mark.parametrize("loss", ["1.0", [1.0], 1j])
def test_a_loss_that_is_no_number_is_refused(loss):
    with pytest.raises(TypeError, match="loss must be a number"):
        hf_spawn.progress(1, loss=loss)


def test_a_job_outlasts_an_outage_that_would_use_up_its_restarts(jobs):
    source = """
        if not attempt: Path("began").touch()
        print("at", time.time())
        if time.time() < os.path.getmtime("began") + 6: raise OSError(116, "Stale file handle")
    """
    job = jobs.run(source, "--max-restarts", 4, ranks=1).wait(0)
    assert "waiting" not in job.output.partition("restart 2 of")[0]


def test_a_signal_ends_the_wait_before_a_restart(jobs):
    job = jobs.run("sys.exit(1)", "--max-restarts", 99, ranks=1)
    job.expect("hf-spawn: waiting", 2)
    job.process.send_signal(signal.SIGTERM)
    job.wait(128 + signal.SIGTERM)


def test_a_slow_command_holds_up_nothing_and_gets_the_jobs_text_only_as_json(jobs):
    text = "$(touch hacked) `touch hacked`'; touch hacked"
    command = "cat >> told; until test -e enough; do sleep 0.1; done"
    jobs.run(f"raise ValueError({text!r})", "--max-restarts", 1, "--on-incident", command, ranks=1).wait(1)
    calls, incidents = told(jobs, 3), hf_spawn.read_report(jobs.folder / "logs")["incidents"]
    (jobs.folder / "enough").touch()
    assert [each["kind"] for each in calls] == ["exception", "exception", "failed"]
    assert all(each.keys() == incidents[0].keys() and text in each["message"] for each in calls)
    assert not (jobs.folder / "hacked").exists()


def test_a_command_in_the_background_outlives_the_attempt(jobs):
    command = "(until test -e again; do sleep 0.05; done; touch paged) &"
    source = (
        "Path('again' if attempt > 1 else 'other').touch()\nwait_for('paged') if attempt > 1 else sys.exit(1)"
    )
    once = f"test -e once || {{ touch once; {command} }}"
    jobs.run(source, "--max-restarts", 2, "--on-incident", once, ranks=1).wait(0)


def test_a_failing_command_is_named_and_the_job_goes_on(jobs):
    flags = ["--max-restarts", 1, "--on-incident", "echo no pager; exit 3"]
    job = jobs.run("if attempt: wait_for('enough')\nsys.exit(not attempt)", *flags, ranks=1)
    job.expect("hf-spawn: --on-incident exited with status 3: no pager")
    (jobs.folder / "enough").touch()
    job.wait(0)


@pytest.mark.parametrize(("value", "words"), [("skip", "report or restart"), ("restart", "--max-restarts")])
def test_a_policy_that_cannot_be_followed_is_refused(jobs, value, words):
    assert words in jobs.run("", "--on-divergence", value).wait(2).output
