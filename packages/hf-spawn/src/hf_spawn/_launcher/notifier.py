"""The user's --on-incident command. Nothing waits for it, and the job's text reaches it only on its stdin."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import asdict

import psutil

from hf_spawn._history.events import Incident
from hf_spawn._history.render.formatting import printable
from hf_spawn._os.loop import Loop
from hf_spawn._os.memfd import memfd_create
from hf_spawn._protocol.channel import read_from

_LIMIT_S = 300
_LAST_WAIT_S = 2.0  # the end of a container would take the last call with it
# The launcher reaps any child, so the status comes through a pipe.
_SHELL = '/bin/sh -c "$0" >&2; echo $?'
# What the command leaves in the background would be swept up with the attempt.
_AND_WAIT = "\n\nset -- $?; wait; exit $1"


class Notifier:
    def __init__(self, loop: Loop, command: str | None, say: Callable[[str], None]) -> None:
        self._loop, self._command, self._say = loop, command, say
        self._running: dict[subprocess.Popen[bytes], psutil.Process] = {}

    @property
    def processes(self) -> set[psutil.Process]:
        return set(self._running.values())

    def tell(self, incident: Incident, lost_s: float = 0.0) -> None:
        if not self._command:
            return
        limit = [timeout, "-s", "KILL", str(_LIMIT_S)] if (timeout := shutil.which("timeout")) else []
        source, output = memfd_create("hf-spawn-incident"), memfd_create("hf-spawn-output")
        try:
            os.pwrite(
                source, json.dumps({**asdict(incident), "lost_s": round(lost_s, 4)}).encode() + b"\n", 0
            )
            child = subprocess.Popen(
                [*limit, "/bin/sh", "-c", _SHELL, self._command + _AND_WAIT],
                stdin=source,
                stdout=subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            os.close(output)
            self._say(f"--on-incident could not be started: {error}")
            return
        finally:
            os.close(source)
        assert child.stdout
        self._running[child] = psutil.Process(child.pid)
        self._loop.watch(child.stdout.fileno(), lambda: self._ended(child, output))

    def close(self) -> None:
        """What is still running goes on without us."""
        self._loop.run_until(lambda: not self._running, _LAST_WAIT_S)

    def _ended(self, child: "subprocess.Popen[bytes]", output: int) -> None:
        assert child.stdout
        with child.stdout as pipe:
            self._loop.unwatch(pipe.fileno())
            status = os.read(pipe.fileno(), 16).decode().strip()
        child.returncode = 0  # or Popen would later reap some other process of that id
        del self._running[child]
        last_line = read_from(output, max(os.fstat(output).st_size - 300, 0)).strip().rpartition(b"\n")[2]
        os.close(output)
        if status != "0":
            ending = f"exited with status {status}" if status else f"was killed, or ran for over {_LIMIT_S} s"
            self._say(printable(f"--on-incident {ending}: {last_line.decode(errors='replace')}").rstrip(": "))
