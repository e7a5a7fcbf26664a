"""Starting real jobs from tests, and waiting for what they say."""

import importlib.util
import json
import os
import queue
import socket
import subprocess
import sys
import textwrap
import threading
import time
import uuid

import psutil
import pytest

HF_SPAWN = [sys.executable, "-m", "hf_spawn"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE_S = 120
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="torch is not installed")

PRELUDE = """\
import os, signal, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)

def meet(name="met"):
    Path(f"{name}-{attempt}-{rank}").touch()
    for other in range(int(os.environ["WORLD_SIZE"])):
        wait_for(f"{name}-{attempt}-{other}")
"""
JOIN = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=PATIENCE_S):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def clean_environment():
    ours = ("SLURM_", "MARSV2_", "PET_", "TORCHELASTIC_", "OMP_NUM_THREADS", "MASTER_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


class Job:
    """One launcher. Its output is in `lines`, with stderr merged in."""

    def __init__(self, command, folder, env=None, **popen):
        self.folder = folder
        self.lines = []
        self._tag = f"TEST_JOB_{uuid.uuid4().hex}"
        self._incoming = queue.Queue()
        popen = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, **popen}
        environment = {**clean_environment(), self._tag: "1", **(env or {})}
        self.process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, **popen)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        if self.process.stdout:
            with self.process.stdout as stream:
                for line in stream:
                    self._incoming.put(line.decode(errors="replace").removesuffix("\n"))
        self._incoming.put(None)

    def _take(self):
        try:
            line = self._incoming.get(timeout=PATIENCE_S)
        except queue.Empty:
            pytest.fail(f"the job is silent after:\n{self.output}")
        if line is None:
            self._incoming.put(None)
        else:
            self.lines.append(line)
        return line

    @property
    def output(self):
        return "\n".join(self.lines)

    def starting(self, prefix):
        return sorted(line for line in self.lines if line.startswith(prefix))

    def expect(self, prefix, count=1):
        while len(self.starting(prefix)) < count:
            assert self._take() is not None, f"no {prefix!r} in:\n{self.output}"
        return self.starting(prefix)

    def wait(self, status=0):
        while self._take() is not None:
            pass
        assert self.process.wait(PATIENCE_S) == status, self.output
        return self

    def failure(self, log_dir="logs"):
        return json.loads((self.folder / log_dir / "failure.json").read_text())

    def alive(self):
        """Every living process that the launcher started, however far it has strayed."""
        found = psutil.process_iter(["environ", "status"])
        return [p for p in found if self._tag in (p.info["environ"] or {}) and p.info["status"] != "zombie"]

    def close(self):
        self.process.kill()
        self.process.wait()
        if not wait_until(lambda: not self.alive(), 5):
            for process in self.alive():
                process.kill()


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def write(self, source, name="train.py", prelude=PRELUDE):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(source))
        return name

    def command(self, *command, **options):
        self.started.append(Job(command, self.folder, **options))
        return self.started[-1]

    def launch(self, *args, torch=False, under=(), **options):
        """Unless a test needs torch, the job is kept from seeing it, and starts ten times sooner."""
        if not torch:
            options["env"] = {**self.hide_torch(), **options.get("env", {})}
        return self.command(*under, *HF_SPAWN, *args, **options)

    def hide_torch(self):
        self.write("import sys\nsys.modules['torch'] = None", "no_torch/sitecustomize.py", prelude="")
        return {"PYTHONPATH": str(self.folder / "no_torch")}

    def run(self, source, *flags, ranks=2, torch=False, **options):
        script = self.write(source, prelude=PRELUDE + (JOIN if torch == "joined" else ""))
        return self.launch(
            "--nproc-per-node", ranks, "--log-dir", "logs", *flags, script, torch=torch, **options
        )


@pytest.fixture
def jobs(tmp_path):
    runner = Jobs(tmp_path)
    yield runner
    for job in runner.started:
        job.close()
