"""A rank that never goes, as in a driver. Its tracer keeps its exit from its parent, and stands in for that."""

import contextlib
import ctypes
import os
import sys

import pytest

import hf_spawn
from spawn_jobs import free_port, needs_torch

PTRACE_SEIZE, ANY_CHILD = 0x4206, 0x40000000
HURRIED = "from hf_spawn._os import process_tree\nprocess_tree.REAP_WAIT_S = 1\n"
LAUNCHER = [sys.executable, "-c", f"{HURRIED}from hf_spawn._cli.main import main\nraise SystemExit(main())"]
SOURCE = """
    print("pid", rank, os.getpid(), flush=True)
    wait_for("go")
    if not attempt:
        time.sleep(999) if rank else sys.exit(3)
"""


@contextlib.contextmanager
def held(job, rank):
    pid = int(job.expect(f"pid {rank}")[0].split()[2])
    if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None):
        pytest.skip("ptrace is not allowed here")
    try:
        (job.folder / "go").touch()
        yield pid
    finally:
        os.kill(pid, 9)
        while os.WIFSTOPPED(os.waitpid(pid, ANY_CHILD)[1]):
            pass


def test_it_is_given_up_and_nothing_restarts_on_its_host(jobs):
    flags = ["--nproc-per-node", 2, "--max-restarts", 3, "--shutdown-timeout", 0.2, "--log-dir", "logs"]
    job = jobs.command(*LAUNCHER, *flags, jobs.write(SOURCE), env=jobs.hide_torch())
    with held(job, 1) as pid:
        job.wait(1)
    assert (job.failure()["first_cause"]["rank"], job.failure()["unreaped_ranks"]) == (0, [1])
    assert f"cannot end the processes [{pid}]" in job.output
    assert len(hf_spawn.read_report(jobs.folder / "logs")["attempts"]) == 1


@needs_torch
def test_its_node_gives_its_place_to_a_spare(jobs):
    flags = ["--nnodes", 2, "--master-port", free_port(), "--max-restarts", 1, "--shutdown-timeout", 0.2]
    first, bad = (jobs.command(*LAUNCHER, *flags, "--node-rank", n, jobs.write(SOURCE)) for n in (0, 1))
    bad.expect("pid 1")
    spare = jobs.command(*LAUNCHER, *flags, "--node-rank", 1, "train.py")
    spare.expect("hf-spawn: waiting as a spare")
    with held(bad, 1):
        assert "no restart on this host" in bad.wait(1).output
    first.wait(0)
    assert spare.wait(0).starting("pid 1")


def test_the_python_functions_give_it_up_too(jobs):
    source = f"""{HURRIED}
import hf_spawn, os, time
def work(rank):
    print("pid", rank, os.getpid(), flush=True)
    while rank or not os.path.exists("go"):
        time.sleep(0.02)
    raise KeyError("the cause")
hf_spawn.fork(work, nprocs=2)
"""
    job = jobs.command(sys.executable, jobs.write(source, prelude=""), env=jobs.hide_torch())
    with held(job, 1):
        job.wait(1)
    assert "the cause" in job.output
    assert "rank 1 could not be reaped" in job.output
