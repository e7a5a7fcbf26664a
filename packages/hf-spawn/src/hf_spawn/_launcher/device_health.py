"""This node's devices: their health after a failure, and their memory before a restart.

A process of its own asks them, since a driver can crash its caller or keep it from exiting.
It runs from the start of the job, since NVML tells an Xid only to one who was listening.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict

import psutil

import hf_numa
from hf_spawn._os.loop import Loop
from hf_spawn._os.process_tree import descendants
from hf_spawn._protocol.results import DeviceHealth
from hf_spawn._protocol.script import python_command

_ANSWER_WAIT_S = 7.0  # the asking process allows a driver 5
_MEMORY_WAIT_S = 30.0
_MEMORY_POLL_S = 0.5
_MEMORY_SLACK_BYTES = 512 << 20  # as ft_launcher's
_MOST_SHOWN = 10
_PLURALS = {"gpu": "GPU(s)", "npu": "NPU(s)", "nic": "adapter(s)"}


class Devices:
    def __init__(
        self,
        loop: Loop,
        signals: Collection[int],
        say: Callable[[str], None],
        cancelled: Callable[[], object],
    ) -> None:
        self._loop, self._say, self._cancelled = loop, say, cancelled
        self._socket, theirs = socket.socketpair()
        # It keeps them blocked, since Slurm signals every process of a job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        with theirs:
            self._child = subprocess.Popen(
                python_command(__name__, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # were it stuck, it would hold the job's output open
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.process = psutil.Process(self._child.pid)
        self._unread = b""
        self._unanswered = 0
        self._is_silent = self._has_ended = False
        self._latest: list[DeviceHealth] = []
        self._idle_bytes: dict[str, int] = {}  # the driver, and other jobs, hold memory too
        loop.watch(self._socket.fileno(), self._on_readable)
        self._request()

    def ask(self) -> list[DeviceHealth]:
        if not self._is_silent:
            self._request()
            self._loop.run_until(
                lambda: not self._unanswered or self._has_ended or self._cancelled(), _ANSWER_WAIT_S
            )
        self._is_silent = bool(self._unanswered)
        if self._is_silent:
            fault = "the process that asks them has " + ("died" if self._has_ended else "not answered")
            return (
                [] if self._cancelled() else [DeviceHealth(socket.gethostname(), "node", "devices", [fault])]
            )
        return self._latest

    def diagnose(self) -> list[DeviceHealth]:
        answers = self.ask()
        if all(each.kind == "nic" for each in answers) and not self._cancelled():
            self._say("the GPUs' health is unknown: NVML lists none. Is nvidia-ml-py installed?")
        return answers

    def wait_for_memory(self) -> None:
        """A driver frees a dead process's memory late, and new ranks would run out of it."""
        if not (held := self._held()):
            return
        self._say(f"waiting up to {_MEMORY_WAIT_S:g} s for the devices' memory to be free: {held}")
        deadline = time.monotonic() + _MEMORY_WAIT_S
        while held and not self._loop.run_until(self._cancelled, _MEMORY_POLL_S):
            if (held := self._held()) and time.monotonic() >= deadline:
                self._say(f"restarting though the devices' memory is not free: {held}")
                return

    def close(self) -> None:
        """Does not wait, for the process may be stuck in a driver."""
        for process in (*descendants(self.process.pid), self.process) if self.process.is_running() else ():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._loop.unwatch(self._socket.fileno())
        self._socket.close()

    def _held(self) -> str:
        return ", ".join(
            f"{each.device} holds {extra >> 20} MiB more than before the job"
            for each in self.ask()
            if each.used_bytes is not None
            and (extra := each.used_bytes - self._idle_bytes[each.device]) > _MEMORY_SLACK_BYTES
        )

    def _request(self) -> None:
        self._unanswered += 1
        with contextlib.suppress(OSError):  # the reader sees that it has gone
            self._socket.send(b"?")

    def _on_readable(self) -> None:
        try:
            data = self._socket.recv(1 << 16)
        except OSError:
            data = b""
        if not data:
            self._has_ended = True
            self._loop.unwatch(self._socket.fileno())
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._unanswered -= 1
            self._is_silent = False
            self._latest = [DeviceHealth(socket.gethostname(), **each) for each in json.loads(line)]
            for each in self._latest:
                if each.used_bytes is not None:
                    idle = self._idle_bytes.get(each.device, each.used_bytes)
                    self._idle_bytes[each.device] = min(idle, each.used_bytes)


def to_lines(devices: Sequence[DeviceHealth]) -> list[str]:
    """For the failure report."""
    faulty = [each for each in devices if each.faults]
    lines = [f"host {each.host}, {each.device}: {'; '.join(each.faults)}" for each in faulty[:_MOST_SHOWN]]
    if len(faulty) > _MOST_SHOWN:
        lines.append(f"{len(faulty) - _MOST_SHOWN} more have faults, which failure.json lists")
    if sound := Counter(each.kind for each in devices if not each.faults):
        counts = " and ".join(f"{count} {_PLURALS[kind]}" for kind, count in sound.items())
        lines.append(f"no fault on {counts}")
    return [f"device health: {line}" for line in lines]


def main() -> None:
    watch = hf_numa.HealthWatch()
    try:
        with socket.socket(fileno=int(sys.argv[1])) as launcher:
            while launcher.recv(1):
                launcher.sendall(json.dumps(list(map(asdict, watch.read()))).encode() + b"\n")
    finally:
        os._exit(0)  # a library's exit handlers may wait for the driver
