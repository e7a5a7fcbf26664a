"""`hf_runtime.auto` under Megatron-LM's own loop. Each job must end with the weights of an uninterrupted one."""

import contextlib
import shutil
import socket
import time

import psutil
import pytest

import hf_spawn
from megatron_bed import environment, needs_megatron
from stacks import AUTO, EVERY_STEP, HERE, SPAWN, TORCHRUN, Job, seeded_faults
from stacks.megatron_flags import LAYOUTS, PLAIN, SCRIPT

pytestmark = [needs_megatron, pytest.mark.timeout(1500)]
STEPS = ["--train-iters", 12]
ALONE = [*SCRIPT, *PLAIN, *STEPS]
OUT = ["--save", "out"]
ALL_KINDS = ("kill", "hang", "suspend")


@pytest.fixture
def new_job(tmp_path):
    return lambda name="job": Job(tmp_path / name, environment())


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """On one rank, without us."""
    return Job(tmp_path_factory.mktemp("megatron") / "job", environment()).run(*ALONE, *OUT)


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """Its folder has the checkpoints of steps 3 and 6, and the snapshot of step 8."""
    job = Job(tmp_path_factory.mktemp("megatron") / "job", environment())
    job.run(*EVERY_STEP, *ALONE, *OUT, "--save-interval", 3, faults=[(9, "kill", 0)], status=1)
    assert (job.folder / "out/_snapshots/step-00000008").is_dir()
    return job.folder / "out"


@pytest.mark.parametrize(
    ("layout", "kinds"),
    [
        ("interleaved", ALL_KINDS),
        ("experts in fp16", ("kill", "suspend")),
        *(pytest.param(name, ALL_KINDS, marks=pytest.mark.stress) for name in list(LAYOUTS)[1:]),
    ],
    ids=lambda each: each if isinstance(each, str) else "+".join(each),
)
def test_a_day_of_faults_on_four_ranks(new_job, layout, kinds):
    program, faults = [*SCRIPT, *LAYOUTS[layout], *STEPS, *OUT], seeded_faults(layout, kinds, 4)
    job = new_job().run(*EVERY_STEP, *program, ranks=4, faults=faults, restarts=6)
    job.check_against(new_job("plain").run(*program, ranks=4), faults)
    assert job.output.count("from a snapshot in memory") >= len(kinds) - 1
    report = hf_spawn.read_report(job.folder / "logs")
    assert (report["outcome"], report["steps"], report["suspends"]) == ("succeeded", 12, 1)
    assert report["program"] == str(SCRIPT[0])
    assert report["saves"] == len(list(job.folder.glob("out/iter_*")))


def test_under_torchrun_a_suspend_writes_a_checkpoint_that_megatron_loads_without_us(new_job, uninterrupted):
    job, faults = new_job(), [(2, "kill", 0), (5, "suspend", 0)]
    job.variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = (
        "1"  # or a restart reads the last attempt's addresses
    )
    program = [*EVERY_STEP, *ALONE, *OUT, "--exit-signal-handler"]
    job.run(*program, faults=faults, restarts=1, status=1, launcher=TORCHRUN)
    job.run(*ALONE, *OUT, "--load", "out").check_against(uninterrupted, faults)
    assert [steps[0] for steps in job.attempts] == [1, 2, 6]


def test_a_loop_of_its_own_as_in_mindspeed_llm(new_job, uninterrupted):
    faults = [(4, "kill", 0), (7, "suspend", 0)]
    job = new_job().run(*EVERY_STEP, HERE / "own_loop_job.py", *ALONE[1:], *OUT, faults=faults, restarts=1)
    job.check_against(uninterrupted, faults)
    assert (job.folder / "out/iter_0000005/hf_runtime_0_of_1.pt").exists()


@pytest.mark.parametrize("way", ["flag", "tracker"])
def test_a_step_that_the_user_names_wins_once(new_job, uninterrupted, failed, way):
    job, named = new_job(), ["--load", "out", "--ckpt-step", 3] * (way == "flag")
    shutil.copytree(failed, job.folder / "out")
    if way == "tracker":
        (job.folder / "out/latest_checkpointed_iteration.txt").write_text("3\r\n")
    job.run(*EVERY_STEP, *ALONE, *OUT, *named, faults=[(5, "kill", 0), (8, "suspend", 0)], restarts=1)
    assert [steps[0] for steps in job.attempts] == [4, 5, 9]
    assert job.weights == uninterrupted.weights
    assert list(job.folder.glob("out/_snapshots/passed-over-*/step-00000008"))


def test_a_folder_to_load_means_its_newest_state_where_that_is_ahead(new_job, uninterrupted, failed):
    shutil.copytree(failed / "iter_0000003", (job := new_job()).folder / "out/iter_0000003")
    (job.folder / "out/latest_checkpointed_iteration.txt").write_text("3")
    job.run(*EVERY_STEP, *ALONE, *OUT, "--load", failed, faults=[(11, "kill", 0)], restarts=1)
    assert ([steps[0] for steps in job.attempts], job.weights) == ([9, 11], uninterrupted.weights)
    assert (failed / "_snapshots/step-00000008").is_dir()


def test_a_fine_tuning_job_goes_on_from_its_own_progress_beside_its_first_weights(new_job, uninterrupted):
    program = [*ALONE, *OUT, "--load", "out", "--finetune", "--no-load-optim", "--no-load-rng"]
    for job in (jobs := [new_job(), new_job("plain")]):
        shutil.copytree(uninterrupted.folder / "out", job.folder / "out")
    faults = [(3, "kill", 0), (6, "suspend", 0)]
    jobs[0].run(*EVERY_STEP, *program, faults=faults, restarts=1).check_against(jobs[1].run(*program), faults)
    assert jobs[0].weights != uninterrupted.weights


def test_a_snapshot_of_another_layout_is_kept_and_the_checkpoint_is_resumed(new_job, failed):
    shutil.copytree(failed, (job := new_job()).folder / "out")
    job.run(*EVERY_STEP, *ALONE, *OUT, ranks=2)
    assert job.attempts[0][0] == 7
    assert "Passing over the snapshot of step 8: --world-size was 1" in job.output
    assert list(job.folder.glob("out/_snapshots/passed-over-*/step-00000008"))


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([*OUT, "--no-save-optim"], "`--no-save-optim` cannot be resumed"),
        ([*OUT, "--load", "out", "--ckpt-step", 4], "iter_0000004 to resume from"),
    ],
)
def test_what_could_not_resume_is_refused_before_the_first_step(new_job, flags, said):
    job = new_job().run(*AUTO, *ALONE, *flags, status=1)
    assert said in job.output
    assert "Traceback" not in job.output
    assert not list(job.folder.glob("rank-*"))


def test_a_killed_node_costs_at_most_two_steps_and_no_read_from_disk(new_job):
    program = [*SCRIPT, *PLAIN, *STEPS, *OUT]
    job, plain = new_job(), new_job("plain").run(*program, ranks=2)
    job.variables["STEP_S"] = "1"  # a round of replicas is to fit in a step, on a busy machine too
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meet = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{probe.getsockname()[1]}"]
    flags = ["--nnodes", 2, *meet, "--local-addr", "127.0.0.1", "--max-restarts", 3]
    with contextlib.ExitStack() as stack:
        log, nodes, faults = stack.enter_context((job.folder / "output").open("a")), [], [(8, "hang", 1)]
        for is_host in (1, 0, 0):
            command = [*SPAWN, *flags, "--rdzv-conf", f"is_host={is_host}", *EVERY_STEP, *program]
            nodes.append(stack.enter_context(job.start(command, faults, stdout=log)))
            stack.callback(nodes[-1].kill)
        while not ((mark := job.folder / "hang-at-8").exists() and mark.read_text()):
            assert all(each.poll() is None for each in nodes), (job.folder / "output").read_text()
            time.sleep(0.05)
        lineage = {each.pid for each in psutil.Process(int(mark.read_text())).parents()}
        (lost,) = (each for each in nodes if each.pid in lineage)
        lost.kill()
        assert [each.wait(900) for each in nodes if each is not lost] == [0, 0], (
            job.folder / "output"
        ).read_text()
    job.check_against(plain, faults)
    assert (job.folder / "output").read_text().count("from a snapshot in memory.") == len(job.attempts) - 1
    assert [each.name for each in job.folder.glob("out/**/*_000*") if each.is_dir()] == ["iter_0000012"]
    assert not list(job.folder.glob("out/_snapshots/step-*"))
