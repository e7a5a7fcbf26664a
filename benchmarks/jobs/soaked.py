"""examples/train.py as the soak runs it: on one node under a manager, or on two nodes with a spare."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
PATIENCE_S = 180
RESTARTS = ["--max-restarts", 10_000]
_JOB_RECORDS = ("state.json", "lock", "events.jsonl", "live.json")


class SoakError(Exception):
    pass


def module(name: str, *words: object) -> list[str]:
    return [sys.executable, "-m", name, *map(str, words)]


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def processes_with(temporary: Path) -> list[psutil.Process]:
    """Those whose TMPDIR is this folder, or one inside it."""
    everyone = psutil.process_iter(["environ"])
    return [
        p for p in everyone if Path((p.info["environ"] or {}).get("TMPDIR", "")).is_relative_to(temporary)
    ]


class Job:
    """It has a folder and a TMPDIR of its own."""

    def __init__(self, folder: Path, size: int, script: list[object]) -> None:
        """`script` is what follows the launcher's flags for nodes, ranks and restarts."""
        self.folder, self.size = folder, size
        self.checkpoints, self.temporary, self.log = folder / "checkpoints", folder / "tmp", folder / "log"
        self.temporary.mkdir(parents=True)
        self.checkpoints.mkdir()
        self.script = [*RESTARTS, *script, "--checkpoints", self.checkpoints, f"@{folder}/steps"]
        self.end_after(10**9)
        self.commands: list[subprocess.Popen] = []
        self._pids: set[int] = set()
        self._shared_files: set[str] = set()

    def end_after(self, steps: int) -> None:
        """For ranks that start from now on."""
        self.steps = steps
        (draft := self.folder / "steps.new").write_text(f"--steps={steps}")
        draft.rename(self.folder / "steps")

    def _run(self, command: list[str], temporary: Path) -> None:
        # torch makes its compiler's cache in TMPDIR on import, and means it to stay.
        private = {"TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache")}
        environment = os.environ | private | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with self.log.open("ab") as log:
            self.commands.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        self._pids.add(self.commands[-1].pid)

    def wait_for(self, what: str, find: Callable, pause_s: float = 0.02):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := find()):
            statuses = [command.poll() for command in self.commands]
            if set(statuses) != {None} or time.monotonic() > deadline:
                raise SoakError(f"no sign of {what}; the exit statuses are {statuses}")
            time.sleep(pause_s)
        return found

    def _below(self) -> list[psutil.Process]:
        return [p for command in self.commands for p in psutil.Process(command.pid).children(recursive=True)]

    def ranks(self) -> list[psutil.Process]:
        """All of them once they train, which is when they map their snapshots. Else none."""
        found = []
        for process in self._below():
            self._pids.add(process.pid)
            with contextlib.suppress(OSError, psutil.Error):
                if process.name().startswith("hf-rank-"):
                    maps = Path(f"/proc/{process.pid}/maps").read_text()
                    self._shared_files.update(re.findall(r"/dev/shm/\S+", maps))
                    found += [process] * ("/dev/shm/#" in maps)
        return found if len(found) == self.size else []

    def keepers(self) -> list[psutil.Process]:
        found = []
        for process in self._below():
            with contextlib.suppress(psutil.Error):
                found += [process] * ("memory.server.main" in " ".join(process.cmdline()))
        return found

    def wait_for_new_ranks(self, old: list[psutil.Process]) -> list[psutil.Process]:
        return self.wait_for("new ranks", lambda: not set(now := self.ranks()) & set(old) and now, 0.1)

    def last_save(self) -> str:
        return max((name for name in os.listdir(self.checkpoints) if name.startswith("step-")), default="")

    def wait_for_save(self) -> float:
        """Returns how long that took."""
        began, last = time.monotonic(), self.last_save()
        self.wait_for("a save", lambda: self.last_save() > last)
        return time.monotonic() - began

    def is_saving(self) -> bool:
        return any(name.startswith(".incomplete-") for name in os.listdir(self.checkpoints))

    def resumes(self) -> list[int]:
        return list(map(int, re.findall(r"(?m)^resumed after step (\d+)$", self.log.read_text())))

    def losses(self) -> set[tuple[int, str]]:
        """Waits for the end. A step that was done twice counts once, if its loss was the same."""
        for command in self.commands:
            if status := command.wait(PATIENCE_S + self.steps):
                raise SoakError(f"the job ended with status {status}")
        lines = re.findall(r"(?m)^step (\d+) loss (\S+)$", self.log.read_text())
        return {(int(step), loss) for step, loss in lines}

    def leftovers(self) -> list[str]:
        """Snapshots are among these, since they need a process. So does a socket that is no file in TMPDIR."""
        segments = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        files = [*self._temporary_files(), *self.checkpoints.glob(".*"), *map(Path, self._shared_files)]
        files += [path for path in self.folder.glob("job/*") if path.name not in _JOB_RECORDS]
        return [
            *(f"process {process.pid}" for process in processes_with(self.temporary)),
            *(f"segment {fields[1]}" for fields in segments if int(fields[4]) in self._pids),
            *(f"file {path}" for path in files if path.exists()),
        ]

    def _temporary_files(self) -> list[Path]:
        return list(self.temporary.iterdir())

    def close(self) -> None:
        for command in self.commands:
            command.terminate()  # It takes its socket and segments with it.
        for command in self.commands:
            with contextlib.suppress(subprocess.TimeoutExpired):
                command.wait(30)
        send(processes_with(self.temporary), signal.SIGKILL)


class OneNode(Job):
    def start(self) -> None:
        manager = module("hf_runtime", "run", "--state-dir", self.folder / "job", *RESTARTS, "--")
        launcher = module("hf_spawn", "--standalone", "--nproc-per-node", self.size, *self.script)
        self._run(manager + launcher, self.temporary)


class TwoNodes(Job):
    """A node is a launcher with all that it starts. Its snapshots go with those processes."""

    def start(self) -> None:
        from torch.distributed import TCPStore

        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
        self._flags = ["--nnodes", 2, "--nproc-per-node", self.size // 2, "--local-addr", "127.0.0.1"]
        self._flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "soak"]
        self._flags += ["--rdzv-conf", "is_host=0,keep_alive_interval=1,keep_alive_max_attempt=4"]
        for _ in range(3):
            self._add_node()

    def _add_node(self) -> None:
        (temporary := self.temporary / os.urandom(4).hex()).mkdir()
        self._run(module("hf_spawn", *self._flags, *self.script), temporary)

    def replace_node_of(self, rank: psutil.Process) -> None:
        above, temporary = {parent.pid for parent in rank.parents()}, Path(rank.environ()["TMPDIR"])
        launcher = next(command for command in self.commands if command.pid in above)
        send(processes_with(temporary), signal.SIGSTOP)  # so that none has time for a last word
        while left := processes_with(temporary):
            send(left, signal.SIGKILL)
        launcher.wait()
        self.commands.remove(launcher)
        shutil.rmtree(temporary)
        self._add_node()

    def losses(self) -> set[tuple[int, str]]:
        """A spare that arrives after the end would wait for the next job."""
        deadline = time.monotonic() + PATIENCE_S + self.steps
        while len(running := [each for each in self.commands if each.poll() is None]) > 1:
            if time.monotonic() > deadline:
                raise SoakError("the job did not end")
            time.sleep(0.05)
        for last in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                last.wait(10)
            if last.poll() is None:
                last.terminate()
                last.wait()
                self.commands.remove(last)
        return super().losses()

    def _temporary_files(self) -> list[Path]:
        return list(self.temporary.glob("*/*"))
