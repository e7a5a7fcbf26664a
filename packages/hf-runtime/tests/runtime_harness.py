"""Runs code in fresh processes, since a backend is chosen once and signal handlers last."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
import types

import pytest

CLUSTER_VARIABLES = ("MARSV2_", "HF_RUNTIME_", "HFAI_", "SIMULATE_", "SLURM", "KUBERNETES_", "HF_WATCHDOG")
PATIENCE_S = 120
PRELUDE = """\
import os, signal, sys, threading, time
import hf_runtime
from hf_runtime import *
def until(done):
    while not done():
        time.sleep(0.005)
"""
CLI = [sys.executable, "-m", "hf_runtime"]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root to act as another user")


def environment(**extra):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(CLUSTER_VARIABLES)}
    return clean | {name: str(value) for name, value in extra.items()}


def python(code):
    return [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]


def run(command, status=0, **env):
    command = list(map(str, command))
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def started(command, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(list(map(str, command)), env=environment(**env), **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()  # lets a manager clear up
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)
            process.kill()


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()


def until(done):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := done()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def unshare(*flags):
    prefix = ["unshare", "--user", "--map-root-user", *flags]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("user namespaces are not available")
    return prefix


def recording_launcher():
    """A module in hf_spawn's place, and what it is told: each step, with the phase round it."""
    inside, told = [None], []

    @contextlib.contextmanager
    def phase(name):
        inside.append(name)
        yield
        inside.pop()

    calls = {
        "progress": lambda step=None, loss=None: told.append((inside[-1], step)),
        "finished": lambda _: None,
    }
    return types.SimpleNamespace(__version__="0.3.0", phase=phase, **calls), told


def torch_context():
    """Forks from a server that has imported torch once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.checkpoint.state_dict", "torch._dynamo", "pytest"])
    return context


def join_world(rank, size, store, env):
    import torch

    os.environ.clear()
    os.environ.update(env, RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)


def _rank_main(function, arguments, pipe, *world):
    try:
        join_world(*world)
        pipe.send((function(world[0], *arguments), None))
    except BaseException:  # noqa: BLE001 - the test process shows it
        pipe.send((None, traceback.format_exc()))
    time.sleep(2 * PATIENCE_S)  # its peers may still need it; the test process ends it


def on_ranks(size, function, *arguments, **env):
    """The results of `function(rank, *arguments)` in a gloo world."""
    context = torch_context()
    pipes = [context.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        world = (size, f"{folder}/store", environment(**env))
        ranks = [
            context.Process(target=_rank_main, args=(function, arguments, pipes[rank][1], rank, *world))
            for rank in range(size)
        ]
        for rank, (_, write_end) in zip(ranks, pipes, strict=True):
            rank.start()
            write_end.close()
        try:
            results = []
            for read_end, _ in pipes:
                assert read_end.poll(2 * PATIENCE_S), "a rank hangs"
                result, error = read_end.recv()
                assert error is None, error
                results.append(result)
            return results
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
