import signal

import pytest

from spawn_jobs import wait_until


def test_the_check_runs_before_each_attempt_and_its_failure_ends_the_job(jobs):
    check = "sleep 999 & echo run >> checks; test ! -e broken || { seq 100; echo GPU fell off >&2; exit 4; }"
    source = "print('attempt', attempt); attempt and Path('broken').touch(); sys.exit(1)"
    job = jobs.run(source, "--health-check", check, "--max-restarts", 5, ranks=1).wait(1)
    assert job.starting("attempt") == ["attempt 0", "attempt 1"]
    assert (jobs.folder / "checks").read_text() == "run\n" * 3
    assert "exited with status 4" in job.output
    assert "  100\n  GPU fell off" in job.output
    assert "  1" not in job.lines
    assert not job.alive()


def test_a_check_that_never_ends_fails_at_its_limit(jobs):
    flags = ["--health-check", "setsid sleep 999 & sleep 999", "--rdzv-conf", "health_check_timeout=1"]
    job = jobs.run("", *flags).wait(1)
    assert "did not end in 1 s" in job.output
    assert not job.alive()


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGUSR2, 75), (9, -9)])
def test_a_signal_during_the_check_ends_the_launcher_and_the_check(jobs, number, status):
    job = jobs.run("print('ran')", "--health-check", "setsid sleep 999 & touch checking; sleep 999")
    assert wait_until((jobs.folder / "checking").exists)
    job.process.send_signal(number)
    assert "ran" not in job.wait(status).lines
    assert wait_until(lambda: not job.alive())
