"""Functions for the tests of spawn and fork. Fresh interpreters import this, so it stays light."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import time


def record(i, folder, word):
    (folder / str(i)).write_text(f"{word} {random.random()}")


def fail(i, how):
    if i != 1:
        time.sleep(999)
    if how == "raise":
        raise ValueError("x" * 1_000_000)
    if how == "segfault":
        ctypes.string_at(0)
    os.kill(os.getpid(), 9) if how == "kill" else sys.exit(how)


def raise_at_length(i):
    raise ValueError("x" * 1_000_000)


def wait_for(i, path):
    while not path.exists():
        time.sleep(0.01)


def suspend(i, folder):
    time.sleep(i * 0.5)
    (folder / str(i)).touch()
    sys.exit(75)


def await_notice(i, folder, status):
    notices = {signal.SIGTERM, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, notices)
    (folder / f"ready-{i}").touch()
    (folder / f"saved-{i}").write_text(signal.sigwait(notices).name)
    sys.exit(status)


def leave_orphans(i, folder, then_die):
    execd = subprocess.Popen(["sleep", "999"], start_new_session=True).pid
    if (forked := os.fork()) == 0:
        os.setsid()
        time.sleep(999)
    (folder / "new").write_text(f"{os.getpid()} {execd} {forked}")
    (folder / "new").rename(folder / "pids")
    os.kill(os.getpid(), 9) if then_die else time.sleep(999)


def fill(i, tensor):
    import torch

    tensor[i] = torch.rand(1, dtype=torch.double)
