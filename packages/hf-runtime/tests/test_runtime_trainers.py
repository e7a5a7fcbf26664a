import importlib.util
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hf_runtime
from hf_runtime._trainers import resume
from runtime_harness import run

JOB = [sys.executable, Path(__file__).with_name("runtime_trainer_jobs.py")]
NEEDS = {"transformers": ("torch", "transformers", "accelerate"), "lightning": ("lightning",)}


def launch(ranks, name, folder):
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()

    def rank_main(rank):
        world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        env = world | {"MASTER_ADDR": "127.0.0.1"} if ranks > 1 else {}
        return run([*JOB, name, folder, *ports], HF_RUNTIME_BACKEND="signals", OMP_NUM_THREADS=1, **env)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(rank_main, range(ranks)))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.stress)])
@pytest.mark.parametrize(
    ("name", "saved"), [("transformers", "checkpoint-{}"), ("lightning", "suspended-{}.ckpt")]
)
def test_one_line_saves_on_sigterm_and_resumes_to_the_same_weights(tmp_path, name, saved, ranks):
    if not all(map(importlib.util.find_spec, NEEDS[name])):
        pytest.skip(f"needs {' and '.join(NEEDS[name])}")
    for done in launch(ranks, name, tmp_path):
        weights, *rest = re.findall("^RESULT (.*)", done.stdout, re.MULTILINE)
        assert rest == ["0", "75", weights, "0"], done.stderr
    assert (tmp_path / "cut" / saved.format(3 if ranks == 1 else 4)).exists()


def test_a_torn_checkpoint_is_skipped_and_only_torn_ones_are_an_error(tmp_path):
    def choose():
        return resume.newest_whole(resume.numbered(tmp_path, r"c-([0-9]+)"), resume.is_whole_json)

    assert choose() is None
    (tmp_path / "c-11").write_text("{")
    with pytest.raises(hf_runtime.CheckpointError, match="move them away"):
        choose()
    for step in (9, 10):
        (tmp_path / f"c-{step}").write_text("{}")
    assert choose() == str(tmp_path / "c-10")


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="transformers or Lightning"):
        hf_runtime.attach(object())
