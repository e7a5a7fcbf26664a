"""Who is named when a job hangs, and what the report shows. benchmarks/blame.py runs the long campaign."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hf_spawn._diagnosis.stacks import read_stacks
from spawn_jobs import free_port, needs_torch, wait_until

pytestmark = needs_torch
CAMPAIGN = Path(__file__).parents[4] / "benchmarks/blame.py"
# gloo times out in this group only, so a slow start does no harm.
QUICK_GROUP = "import datetime\nmeet()\ngroup = dist.new_group(timeout=datetime.timedelta(seconds=3))\n"


@pytest.fixture
def recorder():
    import torch

    if not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"):
        pytest.skip("this torch records no gloo collectives")


@pytest.mark.timeout(600)
def test_an_incident_of_each_kind_is_blamed_rightly(recorder):
    if not (CAMPAIGN.exists() and shutil.which("c++")):
        pytest.skip("this test needs the repository's benchmarks and a C++ compiler")
    options = ["--incidents", "10", "--layout", "1x3", "--layout", "1x4", "--layout", "2x2"]
    run = subprocess.run([sys.executable, CAMPAIGN, *options], capture_output=True, text=True)
    assert "| all | 10 | 0 | 0 |" in run.stdout, run.stdout + run.stderr


def test_a_watchdogs_abort_brings_the_stack_of_the_absent_rank_with_its_threads_and_workers(jobs):
    source = """
        import threading
        def read_shard():
            Path("reading").touch(); time.sleep(999)
        def upload(): time.sleep(999)
        class Data(list):
            def __getitem__(self, index): read_shard()
        if rank == 1:
            threading.Thread(target=upload, daemon=True).start()
            list(torch.utils.data.DataLoader(Data([0]), num_workers=1))
        wait_for("reading")
        print("  what():  [Rank 0] Watchdog caught collective operation timeout: WorkHCCL(", file=sys.stderr)
        import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()
    """
    job = jobs.run(source, torch="joined").wait(1)
    report = job.failure()
    assert (report["first_cause"]["kind"], report["first_cause"]["rank"]) == ("hang", 1)
    assert [(echo["rank"], echo["signal"]) for echo in report["echoes"]] == [(0, "SIGABRT")]
    (group,) = report["stacks"]
    (worker,) = group["workers"]
    assert worker["frames"][-1].endswith("in read_shard")
    assert any(thread["frames"][-1].endswith("in upload") for thread in group["threads"])
    assert "a worker process of rank 1:" in job.output
    assert "_answer_questions" not in job.output


def test_an_error_behind_a_collective_in_finally_is_the_cause(jobs):
    source = """
try:
    if rank == 1:
        raise ValueError("unreadable")
    dist.all_reduce(torch.ones(4), group=group)
finally:
    dist.barrier(group)
"""
    job = jobs.run(QUICK_GROUP + source, torch="joined").wait(1)
    cause = job.failure()["first_cause"]
    assert (cause["kind"], cause["rank"]) == ("exception", 1)
    assert cause["message"].startswith("ValueError: unreadable")


def test_two_ranks_that_disagree_are_only_suspects(jobs, recorder):
    source = "dist.barrier(group) if rank else dist.all_reduce(torch.ones(4), group=group)"
    report = jobs.run(QUICK_GROUP + source, torch="joined").wait(1).failure()
    assert (report["first_cause"]["rank"], report["suspects"]) == (None, [0, 1])


def test_torchs_own_tool_finds_the_absent_rank_in_the_dumps(jobs, recorder):
    tool = shutil.which("torchfrtrace", path=Path(sys.executable).parent) or pytest.skip("no torchfrtrace")
    source = (
        "dist.barrier(group)\ntime.sleep(999) if rank == 1 else dist.all_reduce(torch.ones(4), group=group)"
    )
    jobs.run(QUICK_GROUP + source, ranks=3, torch="joined").wait(1)
    (folder,) = jobs.folder.glob("logs/*/attempt_0/flight_recorder")
    output = jobs.command(tool, folder).wait(0).output
    assert "Not all ranks joining collective" in output
    assert "missing ranks: {1}" in output


def test_a_node_whose_ranks_all_lose_the_network_ends_the_job_and_is_named(jobs):
    source = "meet()\nif rank >= 2: raise RuntimeError('NCCL error: ncclRemoteError')\ntime.sleep(999)"
    flags = ["--nnodes", 2, "--nproc-per-node", 2, "--master-port", free_port(), jobs.write(source)]
    nodes = [jobs.launch("--node-rank", n, "--log-dir", f"logs{n}", *flags, torch=True) for n in (0, 1)]
    for node in nodes:
        assert "every rank of this node (ranks 2-3) lost its peers" in node.wait(1).output


def test_reading_stacks_without_waking_leaves_a_stopped_rank_stopped(jobs):

    job = jobs.run("print('pid', os.getpid()); os.kill(os.getpid(), signal.SIGSTOP)", ranks=1)
    rank = psutil.Process(int(job.expect("pid")[0].split()[1]))
    assert wait_until(lambda: rank.status() == psutil.STATUS_STOPPED)
    assert read_stacks([rank.pid], 5, wake=False)[rank.pid].stopped
    assert rank.status() == psutil.STATUS_STOPPED
    rank.resume()
    job.wait(0)
