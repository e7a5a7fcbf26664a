"""Two jobs in one folder are never taken for one, and reading a folder takes nothing from it."""

import json
import logging
import random
import re
import shutil

import pytest

from hf_runtime import Checkpointer
from hf_runtime._checkpoint.storage.history import History, Point, heads
from runtime_checkpoint_kit import needs_fsdp_on_cpu, nn, refusal, warnings_logged
from runtime_harness import CLI, on_ranks, python, run, started, until


class Job(Checkpointer):
    """As if each were a process of its own."""

    def __init__(self, folder, **options):
        from hf_runtime._checkpoint.memory.rank.writer import SnapshotWriter
        from hf_runtime._checkpoint.tiered import TieredStore

        class Apart(TieredStore):
            writer = None

        super().__init__(folder, **options)
        self._store = Apart(self._storage, self._retention)
        self._store.writer = SnapshotWriter(self._storage.resolved())

    def saves(self, owner, *steps):
        for step in steps:
            self.save(step, {"owner": owner})
        return self

    def resumes(self, **options):
        return self.restore(state := {}, **options), state.get("owner")


def steps_in(folder):
    return sorted(path.name[5:].lstrip("0") for path in folder.glob("step-*"))


def test_each_later_run_continues_the_folder_and_prunes_it(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hf_runtime")
    for number in range(4):
        step = (job := Job(tmp_path, keep=2)).resumes()[0] or 0
        job.saves("a", step + 1, step + 2)
        assert step == 2 * number
    assert steps_in(tmp_path) == ["7", "8"]
    assert [record.levelname for record in caplog.records] == ["INFO"] * 4
    assert caplog.messages[-1] == f"Restored step 6 from the checkpoint {tmp_path}/step-00000006 on disk."


@pytest.mark.parametrize("from_a_common_step", [False, True])
def test_parted_histories_are_kept_and_refused_by_name_until_one_is_chosen(tmp_path, from_a_common_step):
    first, second = Job(tmp_path, keep=1), Job(tmp_path, keep=1)
    if from_a_common_step:
        Job(tmp_path).saves("both", 5)
        assert first.resumes() == second.resumes() == (5, "both")
    first.saves("a", 9)
    with warnings_logged() as warnings:
        second.saves("b", 9, 1000)
    assert "also holds step 9 (process" in warnings[0]
    assert steps_in(tmp_path) == ["1000", "9"]
    names = [
        re.escape(f"step {n} ({job._store.writer.history.job})") for n, job in ((9, first), (1000, second))
    ]
    for options in ({}, {"partial": True}):
        assert re.search(" and ".join(names), refusal(Job(tmp_path).resumes, **options))
    with warnings_logged() as warnings:
        assert (first.resumes(), second.resumes()) == ((9, "a"), (1000, "b"))
    assert "Passing over step 1000" in warnings[0]
    assert "different jobs" in refusal(Job(tmp_path).resumes), "going on with one's own settles nothing"

    third = Job(tmp_path, keep=1)
    assert third.resumes(step=9) == (9, "a")
    third.saves("c", 10)
    assert Job(tmp_path).resumes() == (10, "c")


def test_one_step_of_two_jobs_is_no_choice_and_the_commands_say_so(tmp_path):
    for owner in "ab":
        Job(tmp_path).saves(owner, 7)
    assert "Move the other's checkpoints away" in refusal(Job(tmp_path).resumes, step=7)
    listed = json.loads(run([*CLI, "checkpoints", tmp_path, "--json"]).stdout)
    assert listed["resumes_from"] is None
    assert {each["job"] for each in listed["parted"]} == {each["job"] for each in listed["checkpoints"]}
    assert len(listed["parted"]) == 2
    pytest.importorskip("safetensors")
    assert "different jobs" in run([*CLI, "export", tmp_path, "--output", tmp_path / "w"], status=2).stderr


def test_a_run_continues_checkpoints_that_record_no_history(place):
    Job(place).saves("old", 1, 2)
    for path in place.glob("*/manifest.json"):
        manifest = json.loads(path.read_text())
        path.write_text(
            json.dumps({key: manifest[key] for key in manifest if key not in ("job", "continues")})
        )
    job = Job(place, keep=2)
    assert job.resumes() == (2, "old")
    job.saves("new", 3)
    assert (Job(place).resumes(), steps_in(place)) == ((3, "new"), ["2", "3"])


def test_an_old_step_that_is_copied_back_parts_nothing(tmp_path):
    Job(folder := tmp_path / "saved").saves("a", 1)
    shutil.copytree(folder / "step-00000001", tmp_path / "archived")
    for step in (2, 3):
        (job := Job(folder, keep=1)).resumes()
        job.saves("a", step)
    shutil.copytree(tmp_path / "archived", folder / "step-00000001")
    assert Job(folder).resumes() == (3, "a")


@pytest.mark.parametrize("seed", range(30))
def test_the_heads_are_the_jobs_that_no_later_one_has_seen_to_their_end(seed):
    dice, points, running, unseen = random.Random(seed), [], [], set()
    for step in range(25):
        if not running or dice.random() < 0.3:
            has_restored = dice.random() < 0.7
            running.append(
                (
                    History(f"job {step}", {}).after(points * has_restored),
                    set(points and range(step)) if has_restored else set(),
                )
            )
        history, seen = dice.choice(running)
        points.append(Point(history, step))
        unseen = {each for each in unseen - seen if points[each].history != history} | {step}
        assert {each.step for each in heads(points, points)} == unseen


def exporting_job(rank, folder):
    from torch.distributed.fsdp import fully_shard

    model, keeps_all = fully_shard(nn.Linear(4, 4)), Checkpointer(folder, keep=None)
    for step in range(1, 7):
        keeps_all.save(step, {"model": model})
    keeps_all.snapshot(7, {"model": model})
    before, whole = steps_in(folder), nn.Linear(4, 4)
    assert Checkpointer(folder).restore({"model": whole}, partial=True) == 7
    assert whole.weight.equal(model.weight.full_tensor())
    if rank == 0:
        assert (steps_in(folder), list(folder.glob(".incomplete*"))) == (before, [])
    assert Checkpointer(folder).restore({"model": model}) == 7


@needs_fsdp_on_cpu
def test_reading_with_another_keep_deletes_nothing_then_or_when_the_job_fails(place):
    on_ranks(2, exporting_job, place)
    until(
        lambda: {each.name for each in place.glob(".*")} <= {".created"}
    )  # the ranks were killed, so their keeper writes
    assert steps_in(place) == list("1234567")


def test_a_last_snapshot_is_written_whatever_the_folder_holds(place):
    fails = python(f"import torch; Checkpointer('{place}').snapshot(9, {{'owner': 'a'}}); os._exit(3)")
    Job(place).saves("b", 9, 1000)
    assert f"saved as {place}/step-00000009.1" in run(fails, status=3).stderr
    with started(python(f"(kept := Checkpointer('{place}')).save(2000, {{}}); print(); input()")) as healthy:
        healthy.stdout.readline()
        said = run(fails, status=3).stderr
    (aside,) = re.findall(r"saved as (\S+)/step-00000009, apart .* another job \(process", said)
    assert Checkpointer(aside).restore(state := {}) == 9
    assert (state, steps_in(place)) == ({"owner": "a"}, ["1000", "2000", "9", "9.1"])
