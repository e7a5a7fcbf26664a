import os
import signal
import subprocess

import pytest

from spawn_jobs import wait_until


def test_lines_of_different_ranks_never_mix(jobs):
    source = """
        for line in range(20):
            for piece in range(3):
                os.write(1 + line % 2, str(rank).encode() * 30_000)
                time.sleep(0.15 if line == 0 else 0)
            os.write(1 + line % 2, b"\\n")
    """
    lines = jobs.run(source, ranks=4).wait().lines
    assert sorted(lines) == [str(rank) * 90_000 for rank in range(4) for _ in range(20)]


def test_a_progress_bar_draws_before_its_line_ends(jobs):
    path = jobs.folder / "out"
    with path.open("wb") as file:
        job = jobs.run(
            "os.write(2, b'\\r10%'); wait_for('go'); os.write(2, b'\\r99%\\n')", ranks=1, stdout=file
        )
    assert wait_until(lambda: path.read_bytes() == b"\r10%")
    (jobs.folder / "go").touch()
    job.wait()
    assert path.read_bytes() == b"\r10%\r99%\n"


def test_on_a_terminal_ranks_have_one_and_a_prompt_shows(jobs):
    ours, theirs = os.openpty()
    job = jobs.run("print(sys.stdout.isatty(), end='?'); wait_for('go')", ranks=1, stdout=theirs)
    assert os.read(ours, 100) == b"True?"
    (jobs.folder / "go").touch()
    job.wait()
    os.close(ours)
    os.close(theirs)


FLOOD = "for n in range(2000): print(rank, n, 'x' * 500)\nPath(f'done{rank}').touch()"


def test_a_reader_that_stalls_holds_up_no_rank_and_loses_nothing(jobs):
    read_fd, write_fd = os.pipe()
    job = jobs.run(FLOOD, stdout=write_fd)
    os.close(write_fd)
    assert wait_until(lambda: len(list(jobs.folder.glob("done*"))) == 2)
    with open(read_fd) as reader:
        assert len(reader.readlines()) == 4000
    job.wait(0)


def test_a_closed_stdout_does_not_end_the_job(jobs):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    jobs.run(FLOOD, stdout=write_fd).wait(0)
    os.close(write_fd)
    jobs.run(FLOOD, under=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"], stdout=subprocess.DEVNULL).wait(0)


def test_redirects_tee_and_filters_use_torchruns_layout(jobs):
    flags = ["--redirects", "0:1", "--tee", "1:3,2:3", "--local-ranks-filter", "0,1", "--rdzv-id", "job"]
    source = "print('out', rank); print('loss', rank); print('err', rank, file=sys.stderr)"
    job = jobs.run(source, *flags, "--duplicate-stdout-filters", "loss", ranks=3).wait()
    assert sorted(job.lines) == ["[default1]:err 1", "[default1]:loss 1", "[default1]:out 1", "err 0"]
    (attempt,) = jobs.folder.glob("logs/job_*/attempt_0")
    assert {str(path.relative_to(attempt)): path.read_text() for path in attempt.rglob("*.log")} == {
        **{f"{rank}/stdout.log": f"out {rank}\nloss {rank}\n" for rank in range(3)},
        **{f"{rank}/stderr.log": f"err {rank}\n" for rank in (1, 2)},
        "filtered_stdout.log": "[default1]:loss 1\n",
    }


def test_without_logs_nothing_is_on_disk_for_a_kill_to_leave(jobs):
    (jobs.folder / "tmp").mkdir()
    flags = ["--log-dir", os.devnull, "--tee", 1, jobs.write("print(os.listdir('tmp'))")]
    assert jobs.launch(*flags, env={"TMPDIR": str(jobs.folder / "tmp")}).wait().output == "[default0]:[]"


@pytest.mark.stress
def test_the_launcher_gives_up_on_a_reader_that_never_reads(jobs):
    read_fd, write_fd = os.pipe()
    jobs.run(FLOOD, stdout=write_fd).wait(0)
    os.close(read_fd)
    os.close(write_fd)


def test_the_prefix_of_teed_lines_follows_a_template(jobs):
    flags = ["--tee", 1, "--log-dir", "logs", "--log-line-prefix-template", "${hostname}:${rank}: "]
    lines = jobs.run("print('hello')", *flags, ranks=2).wait().lines
    assert sorted(lines) == [f"{os.uname().nodename}:{rank}: hello" for rank in (0, 1)]


@pytest.mark.parametrize("full", ["stdout", "stderr"])
def test_output_that_a_full_disk_loses_is_counted_on_the_other_stream(jobs, full):
    with open("/dev/full", "wb") as disk, (jobs.folder / "other").open("wb") as other:
        jobs.run(f"print('loss', file=sys.{full})", **{"stdout": other, "stderr": other, full: disk}).wait(0)
    assert f"lost 10 bytes of output to {full}: No space left" in (jobs.folder / "other").read_text()


def test_a_restart_goes_on_where_the_log_folder_can_no_longer_be_written(jobs):
    source = """
        if attempt == 0:
            (Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2] / "attempt_1").touch()
            sys.exit(3)
        Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text("{}")
        print("second")
    """
    job = jobs.run(source, "--max-restarts", 1, "--tee", 1, ranks=1).wait(0)
    assert "[default0]:second" in job.lines
    assert "attempt_1/0/stdout.log: Not a directory" in job.starting("hf-spawn: lost 7 bytes")[0]


def test_a_stalled_log_file_delays_no_save_and_loses_nothing(jobs):
    source = """
        if attempt == 0:
            folder = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[2] / "attempt_1/0"
            folder.mkdir(parents=True)
            os.mkfifo(folder / "stdout.log")
            sys.exit(3)
        signal.signal(signal.SIGUSR2, lambda *_: (Path("saved").touch(), sys.exit(75)))
        print("x" * 999_999)
        print("ready", file=sys.stderr)
        time.sleep(999)
    """
    job = jobs.run(source, "--max-restarts", 1, "--redirects", 1, ranks=1)
    job.expect("ready")
    job.process.send_signal(signal.SIGUSR2)
    assert wait_until((jobs.folder / "saved").exists)
    (log,) = jobs.folder.glob("logs/*/attempt_1/0/stdout.log")
    assert len(log.read_bytes()) == 1_000_000
    job.wait(75)
