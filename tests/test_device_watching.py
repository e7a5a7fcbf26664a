"""Steps, stragglers and hangs on a device that runs behind its host. The campaigns are in benchmarks/."""

import shutil
import textwrap
from pathlib import Path

import pytest

import hf_spawn
import simdev
from spawn_jobs import jobs  # noqa: F401

START = """
import resource, torch, torch.distributed as dist, hf_runtime, hf_spawn, simdev
from hf_spawn._rank import recording
from simdev import collectives
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
device, kernel, page = simdev.load(), torch.ops.simdev.sleep, recording.recorder.page
loss = torch.ones(()).to(device)
"""


@pytest.fixture
def run(jobs):  # noqa: F811
    if not shutil.which("g++"):
        pytest.skip("the test device needs g++")
    simdev.build()

    def run(source, *flags, ranks=3, status=0):
        env = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
        job = jobs.run(START + textwrap.dedent(source), *flags, ranks=ranks, torch="joined", env=env)
        job.wait(status)
        job.report = hf_spawn.read_report(jobs.folder / "logs")
        return job

    return run


def test_a_rank_that_logs_the_loss_is_no_straggler_and_compute_is_not_booked_as_saving(run):
    source = """
    checkpointer = hf_runtime.Checkpointer("checkpoints")
    for step in range(1, 31):
        dist.barrier()
        kernel(0.2)
        hf_spawn.progress(step)
        if rank == 2:
            loss.item()
        checkpointer.snapshot(step, {"loss": loss})
    dist.barrier()
    """
    report = run(source).report
    assert (report["steps"], report["snapshots"], report["stragglers"]) == (30, 30, [])
    assert report["time_s"]["training"] > 0.9 * 29 * 0.2  # no load can make the kernels shorter


def test_a_loss_on_the_device_is_read_late_and_without_waiting_for_it(run):
    source = """
    hf_spawn.progress(1, loss=loss.mul_(2))
    loss.item()
    hf_spawn.progress(2, loss=loss.mul_(float("nan")))
    loss.fill_(1.0).item()
    kernel(600)
    hf_spawn.progress(3, loss=loss)
    assert (page.loss_step, page.diverged_step) == (2, 2)
    os._exit(0)
    """
    (incident,) = run(source, ranks=1).report["incidents"]
    assert incident["message"].endswith("(nan) at step 2")


@pytest.mark.parametrize(
    "exchange",
    [
        "dist.all_reduce(loss)",
        "collectives.batch([('send', (rank + 1) % 3), ('recv', (rank - 1) % 3)])",
        "loss.item(), dist.barrier()",
    ],
)
def test_a_slow_device_is_named_and_not_the_host_that_waits_for_its_own(run, exchange):
    source = f"""
    collectives.install()
    for step in range(1, 41):
        kernel(0.16 if rank == 1 else 0.08)
        {exchange}
        hf_spawn.progress(step)
        if rank == 2 or step % 4 == 0:
            loss.item()
    dist.barrier()
    """
    assert [each["rank"] for each in run(source).report["stragglers"]] == [1]


def test_ddps_wait_at_the_end_of_the_backward_pass_is_timed(run):
    source = """
    def exchange(state, bucket):  # DDP awaits the future in C++
        loss.item()
        gradients = bucket.buffer()
        return dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: gradients)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to(device), init_sync=False)
    model.register_comm_hook(None, exchange)
    x = torch.ones(2, 2).to(device)
    for step in range(1, 41):
        kernel(0.16 if rank == 1 else 0.08)
        model.reducer.prepare_for_backward([])  # DDP's own forward pass would broadcast on the device
        model.module(x).sum().backward()
        hf_spawn.progress(step)
    dist.barrier()
    """
    assert [each["rank"] for each in run(source).report["stragglers"]] == [1]


def test_waits_that_cannot_be_seen_name_nobody(run):
    source = """
    collectives.install()
    replay = dist.ProcessGroup.allreduce  # as in a graph, which calls nothing in Python
    for step in range(1, 31):
        kernel(0.05)
        if rank == 0:
            with hf_spawn.phase("saving"):
                loss.item(), time.sleep(0.05)
        replay(dist.group.WORLD, [loss])
        hf_spawn.progress(step)
        loss.item()
    """
    assert run(source, ranks=2).report["stragglers"] == []


def test_no_step_wait_or_phase_waits_for_the_device(run):
    source = """
    collectives.install()
    hf_spawn.progress(1)
    kernel(999)
    for step in range(2, 401):
        dist.all_reduce(loss)
        with hf_spawn.phase("evaluation"):
            pass
        hf_spawn.progress(step)
    """
    assert run(source, ranks=1).report["steps"] == 400


@pytest.mark.parametrize(
    ("obstacle", "after"),
    [
        ("torch.npu.is_initialized = lambda: is_free", 0),
        ("torch.npu.memory_reserved = lambda index: int(is_free)", 0),
        ("torch.npu.is_current_stream_capturing = lambda: not is_free", 2),
    ],
)
def test_a_device_that_is_unused_or_is_capturing_a_graph_is_left_alone(run, obstacle, after):
    source = f"""
    used, is_free = set(), True
    class Event:
        def __init__(self, *args, make=torch.Event, **options): self.real = make(*args, **options)
        def __getattr__(self, name): used.add(is_free); return getattr(self.real, name)
        def elapsed_time(self, other): return self.real.elapsed_time(other.real)
    torch.Event = Event
    {obstacle}
    for step in range(12):
        is_free = not {after} <= step < 6
        kernel(0.02)
        dist.barrier()
        with hf_spawn.phase("evaluation"):
            pass
        hf_spawn.progress()
        torch.accelerator.synchronize()
    print("seen", used, page.has_timed_device)
    """
    job = run(source, ranks=1)
    assert (job.starting("seen"), job.report["steps"]) == (["seen {True} True"], 12)


def test_a_fault_of_the_device_is_left_to_the_script_and_steps_still_count(run):
    source = """
    class Event(torch.Event):
        def query(self): raise RuntimeError("CUDA error: an illegal memory access was encountered")
    torch.Event = Event
    for step in range(6):
        dist.barrier()
        hf_spawn.progress()
    print("seen", page.timed, page.has_timed_device)
    """
    assert run(source, ranks=1).starting("seen") == ["seen 6 False"]


def test_timing_adds_nothing_to_a_compiled_graph(run):
    source = """
    def backend(graph, inputs):
        print("graph", *(node.op for node in graph.graph.nodes))
        return graph.forward
    def reduce(x):
        dist.all_reduce(x)
        return x + 1
    def with_a_break(x):
        x = x + 1
        dist.barrier(), hf_spawn.progress()
        return x
    for _ in range(2):
        torch._dynamo.reset()
        torch.compile(reduce, fullgraph=True, backend=backend)(torch.ones(2))
        torch.compile(with_a_break, backend=backend)(torch.ones(2))
        for _ in range(4):
            kernel(0.02), dist.barrier(), hf_spawn.progress(), torch.accelerator.synchronize()
    print("seen", page.has_timed_device)
    """
    job = run(source, ranks=1)
    graphs = [line for line in job.lines if line.startswith("graph")]
    assert len(graphs) == 4
    assert graphs[:2] == graphs[2:]  # the first two are from before any device was timed
    assert job.starting("seen") == ["seen True"]


def test_a_snapshot_that_waits_for_a_stuck_device_excuses_nothing(run):
    source = """
    collectives.install()
    checkpointer = hf_runtime.Checkpointer("checkpoints")
    for step in range(1, 5):
        if step == 4 and rank == 1:
            time.sleep(999)
        dist.all_reduce(loss)
        hf_spawn.progress(step)
        checkpointer.snapshot(step, {"loss": loss})
    """
    cause = run(source, "--step-timeout", 5, "--shutdown-timeout", 1, ranks=2, status=1).failure()[
        "first_cause"
    ]
    assert (cause["kind"], cause["rank"]) == ("hang", 1)


def test_a_stuck_device_is_named_from_what_the_ranks_said_before_their_watchdogs_aborted_them(run):
    source = """
    collectives.install(timeout_s=3, abort_after_s=10)
    meet()
    for step in range(1, 101):  # the hosts run far ahead
        kernel(999 if (rank, step) == (1, 3) else 0)
        dist.all_reduce(loss)
    loss.item()
    """
    report = run(source, status=1).failure()
    assert report["first_cause"]["rank"] == 1
    assert "its device never reached collective 3 of group 0" in report["first_cause"]["message"]
    assert sorted(rank for each in report["stacks"] for rank in each["ranks"]) == [0, 1, 2]


def test_a_job_that_outlives_a_watchdogs_message_goes_on(run):
    source = """
    print("[E1 ProcessGroupNCCL.cpp:757] [Rank 0] Watchdog caught collective operation timeout", file=sys.stderr)
    time.sleep(2)
    hf_spawn.progress()
    """
    assert run(source, ranks=1).report["outcome"] == "succeeded"
