"""`hf_runtime.auto` under torchtitan, TRL and Lightning. Each job must end with the weights of an uninterrupted one."""

import os
import shutil

import pytest

import hf_spawn
from stacks import EVERY_STEP, HERE, Job, language_model, seeded_faults

pytestmark = pytest.mark.timeout(1500)
needs_torchtitan = pytest.mark.skipif(
    not os.environ.get("HF_TEST_TORCHTITAN"), reason="HF_TEST_TORCHTITAN is not set: run `nox -s tests`"
)
STACKS = {
    "torchtitan": language_model.torchtitan,
    "zero-2": lambda folder: [*language_model.trl(folder), "--deepspeed", folder / "zero-2.json"],
    "lora": lambda folder: [*language_model.trl(folder), "--use_cpu", "--use_peft", "--lora_dropout", 0.1],
    "lightning": lambda _: [HERE / "lightning_job.py"],
    "zero-3": lambda folder: [*language_model.trl(folder), "--deepspeed", folder / "zero-3.json"],
    "fsdp": lambda folder: [*language_model.trl(folder), "--fsdp", "full_shard"],
    "torchtitan, asynchronous": lambda folder: [
        *language_model.torchtitan(folder),
        "--checkpoint.async_mode",
        "async",
    ],
}


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return language_model.write(tmp_path_factory.mktemp("assets"))


@pytest.fixture
def new_job(tmp_path, assets):
    return lambda name="job": Job(tmp_path / name, language_model.variables(assets))


def case(stack, kinds, *marks):
    return pytest.param(
        stack,
        kinds,
        id=f"{stack}-{'+'.join(kinds)}",
        marks=[*marks, *[needs_torchtitan] * ("titan" in stack)],
    )


@pytest.mark.parametrize(
    ("stack", "kinds"),
    [
        *(case(stack, ("kill", "suspend")) for stack in ("torchtitan", "zero-2", "lora")),
        *(case(stack, ("kill", "hang", "suspend"), pytest.mark.stress) for stack in STACKS),
    ],
)
def test_a_day_of_faults_on_two_ranks(new_job, assets, stack, kinds):
    program, faults = STACKS[stack](assets), seeded_faults(stack, kinds, 2)
    job = new_job().run(*EVERY_STEP, *program, ranks=2, faults=faults, restarts=6)
    job.check_against(new_job("plain").run(*program, ranks=2), faults)
    assert job.output.count("from a snapshot in memory") >= len(kinds) - 1
    report = hf_spawn.read_report(job.folder / "logs")
    assert (report["outcome"], report["steps"], report["suspends"]) == ("succeeded", 12, 1)


def test_under_lightning_a_named_checkpoint_wins_once(new_job):
    first = new_job("first").run(*EVERY_STEP, HERE / "lightning_job.py")
    shutil.copytree(first.folder / "out", (job := new_job()).folder / "out")
    faults = [(7, "kill", 0), (9, "suspend", 0)]
    job.run(*EVERY_STEP, HERE / "lightning_job.py", "out/step=5.ckpt", faults=faults, restarts=1)
    assert ([steps[0] for steps in job.attempts], job.weights) == ([6, 7, 10], first.weights)


@needs_torchtitan
def test_torchtitan_still_takes_its_first_weights_after_a_crash_in_the_first_step(new_job, assets):
    """By itself it skips them as soon as its folder exists, and we keep files there."""
    first, program = (
        new_job("first").run(*language_model.torchtitan(assets)),
        language_model.torchtitan(assets),
    )
    program += ["--checkpoint.initial_load_path", first.folder / "out/checkpoint/step-12"]
    (job := new_job()).folder.joinpath("out/checkpoint/_snapshots").mkdir(parents=True)
    assert job.run(*EVERY_STEP, *program).weights == new_job("plain").run(*program).weights != first.weights
    assert "has finished already" in job.run(*EVERY_STEP, *program).output
    assert len(job.attempts) == 1
