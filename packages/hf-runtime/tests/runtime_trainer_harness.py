"""Runs attempts of a training job as real processes, forked from a server that has imported the trainers."""

import contextlib
import gc
import importlib.util
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from runtime_harness import PATIENCE_S, environment

PRELOADED = (
    "transformers.trainer",
    "accelerate",
    "lightning",
    "torchdata.stateful_dataloader",
    "peft",
    "datasets",
)
JOB_MODULES = (
    "runtime_trainer_jobs",
    "runtime_trainer_loops",
    "runtime_trainer_data",
    "runtime_trainer_models",
)


@dataclass
class Attempt:
    statuses: list
    results: list
    output: str


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.stress)


@contextlib.contextmanager
def server(*modules):
    """Yields `attempt(job, folder, ranks=1, **options)`, where `job` names a function of `JOB_MODULES`."""
    command = [sys.executable, __file__, *modules]
    env = environment(
        HF_RUNTIME_BACKEND="signals", OMP_NUM_THREADS=1, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1
    )
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def attempt(job, folder, ranks=1, **options):
            pickle.dump((job, str(folder), ranks, options), process.stdin)
            process.stdin.flush()
            return Attempt(*pickle.load(process.stdout))

        yield attempt


@pytest.fixture(scope="module")
def attempt():
    """`attempt(status, job, folder, ranks=1, **options)` runs one, and checks its exit status."""
    for name in PRELOADED:
        if not importlib.util.find_spec(name.partition(".")[0]):
            pytest.skip(f"needs {name}")
    with server(*PRELOADED) as start:

        def checked(status, job, folder, ranks=1, **options):
            done = start(job, folder, ranks, **options)
            assert done.statuses[-1] == status, done.output
            assert status < 0 or done.statuses == [status] * ranks, done.output
            return done

        yield checked


@pytest.fixture
def keeping():
    """The environment of a launcher that lets snapshots outlive an attempt. Their keeper ends with the test."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as launcher:
        launcher.bind(f"\0{(name := os.urandom(8).hex())}")
        launcher.listen()
        yield {"HF_SPAWN_KEEPER_SOCKET": name}


def _rank_main(job, folder, options, scratch, rank, ranks, port):
    log = os.open(scratch / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if ranks > 1:
        world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in world.items()})
    os.environ.update(options.pop("env", {}))
    if getattr(sys.modules.get("transformers"), "__version__", "").startswith("5.3."):
        # On several CPU ranks it loads its optimiser onto "cpu:0", which torch does not know.
        restore = lambda storage, place: storage if place == "cpu:0" else None  # noqa: E731
        sys.modules["torch"].serialization.register_package(11, lambda _: None, restore)
    module = next(sys.modules[name] for name in JOB_MODULES if hasattr(sys.modules[name], job))
    result = getattr(module, job)(folder, **options)
    (scratch / str(rank)).write_bytes(pickle.dumps(result))


def _run(job, folder, ranks, options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as name:
        scratch, fork = Path(name), multiprocessing.get_context("fork")
        processes = [
            fork.Process(target=_rank_main, args=(job, folder, options, scratch, rank, ranks, port))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        running = {process.sentinel: process for process in processes}
        while running and (ended := wait(list(running), PATIENCE_S)):
            for process in map(running.pop, ended):
                process.join()
            if any(process.exitcode not in (None, 0, 75) for process in processes):
                break  # as a launcher does when a rank fails
        for process in processes:
            process.kill()
            process.join()
        files = [scratch / str(rank) for rank in range(ranks)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return [process.exitcode for process in processes], results, (scratch / "output").read_text()


if __name__ == "__main__":
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for module in (*sys.argv[1:], "torch._dynamo", *JOB_MODULES):
        importlib.import_module(module)
    if importlib.util.find_spec("deepspeed"):
        importlib.import_module("deepspeed")  # or Accelerate imports it in every attempt
    gc.freeze()  # or each of the trainers' collections copies the whole heap of the fork
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(_run(*pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
