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


@pytest.fixture
def run(tmp_path):
    simdev.build()

    def run(*arguments, options=(), folder=tmp_path, **variables):
        command = [sys.executable, "-m", "hf_spawn", *options, JOBS, *arguments]
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
        done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_a_background_snapshot_returns_before_the_device_and_holds_the_state_of_its_call(run):
    assert "void" not in (said := run("as_at_the_call")) and "pinned" not in said


def test_a_failed_pin_only_slows_the_copy(run):
    assert run("as_at_the_call", "no").count("cannot be pinned (NPU error 107000)") == 1


@pytest.mark.parametrize("kind", ["one element", "negated", "undone"])
def test_an_early_write_through_data_voids_one_snapshot_and_no_later_one(run, kind):
    said = run("early_write", kind)
    assert said.count("is void") == 1 and "step 2 is void: model.weight changed" in said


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
