"""Cleaning up after the Python functions, without touching the host program's own processes.

A library may not adopt orphans or kill "all my children". So each rank marks itself in two ways that
descendants inherit: an open file, which survives fork, and a variable, which survives exec. The orphan
killer is a small process that kills whatever bears the mark if the host program dies.
"""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Sequence

import psutil

from hf_spawn._os.memfd import memfd_create
from hf_spawn._os.process_tree import kill_all, open_exit_fd
from hf_spawn._protocol import contract


def new_mark() -> str:
    return contract.JOB_MARK_PREFIX + os.urandom(8).hex()


def mark_process(mark: str) -> None:
    os.environ[mark] = "1"
    memfd_create(mark, 0)


def kill_marked(mark: str, ranks: Sequence[psutil.Process] = ()) -> None:
    kill_all(lambda: [*ranks, *(process for process in psutil.process_iter() if _bears(process, mark))])


def _bears(process: psutil.Process, mark: str) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if process.uids().real != os.getuid():
            return False
        if mark in process.environ():
            return True
        for entry in os.scandir(f"/proc/{process.pid}/fd"):
            with contextlib.suppress(OSError):
                if mark in os.readlink(entry.path):
                    return True
    return False


def start(mark: str, rank_pids: Sequence[int]) -> "subprocess.Popen[bytes]":
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; import {__name__} as killer; killer.main()"
    )
    command = [sys.executable, "-c", code, mark, *map(str, (os.getpid(), *rank_pids))]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(command, stdin=quiet, stdout=quiet, start_new_session=True)


def main() -> None:
    mark, host, *rank_pids = sys.argv[1:]
    ranks = []
    for pid in rank_pids:  # a rank that is still importing bears no mark yet
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks.append(psutil.Process(int(pid)))
    select.select([open_exit_fd(int(host))], [], [])
    kill_marked(mark, ranks)
