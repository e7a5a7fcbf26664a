"""A job that takes snapshots and checks what it gets back."""

import re
import socket
import sys
import textwrap

import psutil

from runtime_harness import is_alive

SPAWN = [sys.executable, "-m", "hf_spawn"]
JOB = """
import glob, os, signal, sys, time, torch, torch.distributed as dist, hf_runtime
folder, attempt = sys.argv[1], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store, rank, ranks = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(str(attempt), store), rank=rank, world_size=ranks)
checkpointer = hf_runtime.Checkpointer(folder)

def at(step):
    draw = lambda seed, count: torch.rand(count, generator=torch.Generator().manual_seed(seed))
    return {"shared": draw(step, 2**21), "own": draw(1000 * step + rank + 1, 2**16), "step": step}

def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())

def resume(**options):
    step = checkpointer.restore(state := at(0), **options) or 0
    assert all(torch.equal(state[key], at(step)[key]) for key in ("shared", "own")) and state["step"] == step
    if rank == 0:
        say("resumed", step)
    return step

def train(*steps):
    for step in steps:
        checkpointer.snapshot(step, at(step))
        dist.barrier()
        hf_runtime.should_suspend()

def has_steps():
    return bool(glob.glob(f"{folder}/step-*"))

def memory_of(pid):
    paths = (f"/proc/{pid}/fd/{each}" for each in os.listdir(f"/proc/{pid}/fd"))
    return [each for each in paths if os.path.realpath(each).startswith("/dev/shm/#")]

def keeper():
    return checkpointer._store.writer._keeper

def kill_keeper():
    import contextlib, psutil
    ours = os.fstat(keeper().descriptor)
    for each in psutil.Process().parent().parent().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # some other child has just ended
            if "memory.server.main" in " ".join(each.cmdline()) and any(os.path.samestat(os.stat(f), ours) for f in memory_of(each.pid)):
                each.kill()
                while each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

def flip(step, of=None):
    # One bit of this node's copy of a rank's own values, once the keeper has its digests. False if it has none.
    of = rank if of is None else of
    marks = [mark for mark, held in keeper().calls.hold_all("test").held.items() if mark.step == step and of in held]
    for mark in marks:
        offset, size = keeper().sealed("test", (of, mark)).extents[-1]
        keeper().arena.view(offset, size)[size // 2] ^= 1
    keeper().calls.release("test")
    return bool(marks)

def die():
    dist.barrier()
    signal.raise_signal(signal.SIGKILL) if rank == ranks - 1 else time.sleep(600)
"""


def write_job(folder, code):
    (folder / "job.py").write_text(JOB + textwrap.dedent(code))
    return [folder / "job.py", folder / "saved"]


def two_nodes():
    """Two launchers on loopback stand for them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meet = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return [[*SPAWN, *meet, "--node-rank", node] for node in range(2)]


def resumes(output):
    return list(map(int, re.findall(r"resumed (\d+)", output)))


def on_disk(folder):
    return sorted(path.name for path in (folder / "saved").iterdir())


def processes_of(folder):
    """Those that were started with `TMPDIR=folder`. Without one, no snapshot's memory is left."""
    everyone = psutil.process_iter(["environ"])
    return [p for p in everyone if (p.info["environ"] or {}).get("TMPDIR") == str(folder) and is_alive(p.pid)]
