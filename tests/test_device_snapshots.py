"""Snapshots on a device that runs behind its host."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import simdev

JOBS = Path(__file__).with_name("device_snapshot_jobs.py")
HELPERS = Path(__file__).parents[1] / "packages/hf-runtime/tests"


@pytest.fixture
def run(tmp_path):
    simdev.build()

    def run(*arguments, options=(), folder=tmp_path, **variables):
        command = [sys.executable, "-m", "hf_spawn", *options, JOBS, *arguments]
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HELPERS), env.get("PYTHONPATH")]))
        done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_background_snapshot_returns_before_the_device_and_holds_the_state_of_its_call(run):
    assert "void" not in (said := run("as_at_the_call")) and "pinned" not in said


def test_all_ranks_space_their_snapshots_by_what_one_holds_the_slowest_device_up(run):
    assert "goes on without" not in run("paced_by_the_slowest_device", options=["--nproc-per-node", 2])


def test_a_failed_pin_only_slows_the_copy(run):
    assert run("as_at_the_call", "no").count("cannot be pinned (NPU error 107000)") == 1


@pytest.mark.parametrize("kind", ["one element", "negated", "undone"])
def test_an_early_write_through_data_voids_one_snapshot_and_no_later_one(run, kind):
    said = run("early_write", kind)
    assert said.count("is void") == 1 and "step 2 is void: model.weight changed" in said


def test_a_first_background_snapshot_allocates_and_pins_beside_the_step(run):
    assert "void" not in run("first_in_the_background")


def test_the_second_copy_is_pinned_ahead_by_a_thread_and_then_used(run):
    assert "Restored step 4 from a snapshot" in run("second_copy_ahead")


def test_a_lack_of_room_in_the_background_is_raised_with_its_cause_and_holds_no_step_back(run):
    assert "Step 1 has no snapshot: the job's memory limit of 1024 MiB" in run("room_goes_after_the_call")


def test_a_tensor_in_a_private_format_is_copied_whole(run):
    assert run("private_format").count("from a snapshot in memory") == 2


def test_the_inner_tensors_of_an_fp8_weight_are_copied_beside_the_step(run):
    assert "step 1 is void: model.0.codes changed" in run("fp8")


def test_ranks_keep_equal_chunks_once(run):
    assert "Restored step 1 from a snapshot" in run("replicas", options=["--nproc-per-node", 2])


@pytest.mark.parametrize(
    "kills", [5, pytest.param(200, marks=[pytest.mark.stress, pytest.mark.timeout(1800)])]
)
def test_each_kill_resumes_from_memory_exactly_and_at_most_two_steps_back(run, tmp_path, kills):
    said = run("train", kills, options=["--max-restarts", kills])
    steps = set(re.findall(r"Restored step (\d+) from a snapshot in memory", said))  # a report quotes them
    assert len(steps) == kills and "void" not in said
    lines = [line.split() for line in (tmp_path / "steps").read_text().splitlines()]
    (whole := tmp_path / "whole").mkdir()
    run("train", 0, folder=whole, UNTIL=lines[-1][1])
    expected = dict(line.split()[1:] for line in (whole / "steps").read_text().splitlines())
    assert [digest for _, _, digest in lines] == [expected[step] for _, step, _ in lines]
    lost = [int(last[1]) - int(line[1]) for last, line in itertools.pairwise(lines) if line[0] == "resumed"]
    assert len(lost) == kills and max(lost) <= 2
