"""One attempt's processes and their output."""

import contextlib
import fcntl
import functools
import math
import os
import resource
import signal
import subprocess
import termios
import threading
import time
import tty
from collections.abc import Mapping, Sequence

from hf_runtime._checkpoint.memory.protocol import KEEPER_MODULE
from hf_runtime._errors import ClusterError
from hf_runtime._manager import on_kill, processes, stacks
from hf_runtime._manager.lifecycle import LONGEST_SAVE_S
from hf_runtime._manager.output import OutputStream

_LEAST_BYTES_PER_S = 256 << 10  # more than logs and metrics take
_LULL_S = 5.0


class Child:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        file_limits: tuple[int, int],
        streams: list[OutputStream],
    ) -> None:
        def prepare() -> None:
            processes.terminate_with_parent()  # a notice, so the job saves if the manager is killed
            resource.setrlimit(resource.RLIMIT_NOFILE, file_limits)

        self._streams, self._on_kill = streams, contextlib.ExitStack()
        read_ends, write_ends = zip(*map(self._channel, streams), strict=True)
        # After `sidecar & exec hf-runtime run`, the manager has children that are not the job's.
        self._foreign_processes = set(processes.descendants())
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdout=write_ends[0],
                stderr=write_ends[-1],
                pass_fds=read_ends,  # else a print would end the job unsaved, once the manager is killed
                start_new_session=True,  # Ctrl-C reaches only the manager, which makes it a suspend
                preexec_fn=prepare,
            )
        except OSError as error:
            self._on_kill.close()
            fix = "Put `python` before it." if command[0].endswith(".py") else "Check its path and mode."
            raise ClusterError(f"Cannot run {command[0]!r}: {error.strerror}. {fix}") from None
        finally:
            for descriptor in write_ends:
                os.close(descriptor)
        self.bytes_heard = 0
        self.is_stuck = False
        """Some process of it cannot be ended."""
        self._killed_at = math.inf
        self._written, self._counted_at, self._wrote_at = 0, -math.inf, -math.inf
        self._blocked: set[OutputStream] = set()
        self._signalled = False
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in zip(read_ends, streams, strict=True)
        ]
        for relay in self._relays:
            relay.start()

    @property
    def waits_for_reader(self) -> bool:
        return bool(self._blocked)

    def poll(self) -> int | None:
        """The command's return code once it has ended. Reaps every orphan too, as PID 1 must."""
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._process.pid:
                    self._process.returncode = os.waitstatus_to_exitcode(ended[1])
        if self._process.returncode is None and time.monotonic() - self._killed_at > processes.REAP_WAIT_S:
            self._process.returncode, self.is_stuck = -signal.SIGKILL, True
        return self._process.returncode

    def is_writing(self) -> bool:
        """At the rate of a save, in the last few seconds. It knows only while it is asked often."""
        now = time.monotonic()
        if (elapsed_s := now - self._counted_at) >= 1:
            printed = 2 * self.bytes_heard  # a launcher writes its ranks' output again
            written = processes.written_bytes(self._pids()) - printed
            if written - self._written >= _LEAST_BYTES_PER_S * elapsed_s:
                self._wrote_at = now
            self._written, self._counted_at = written, now
        return now - self._wrote_at < _LULL_S

    def _pids(self) -> list[int]:
        return [pid for pid in processes.descendants(self._foreign_processes) if not _is_keeper(pid)]

    @property
    def is_handling_signal(self) -> bool:
        """Whether a process that `signal` reached is still there."""
        try:
            os.killpg(self._process.pid, 0)
        except OSError:
            return False
        return self._signalled

    def signal(self, number: int) -> None:
        self._signalled = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)

    def show_stacks(self) -> None:
        stacks.show(self._process.pid, self._pids())

    def kill(self) -> None:
        self._killed_at = min(self._killed_at, time.monotonic())
        processes.kill_all(self._pids)

    def close(self) -> None:
        """Ends what the command left behind, which would hold devices, and passes on the last output."""
        self.kill()
        # A keeper of snapshots ends by itself, once it has written the last one to disk.
        everyone = functools.partial(processes.descendants, self._foreign_processes)
        processes.send(everyone(), signal.SIGCONT)  # a launcher's guard may have died as it froze the job
        processes.wait_until(lambda: not any(map(_is_keeper, everyone())), LONGEST_SAVE_S)
        self.is_stuck |= not processes.kill_all(everyone)
        self.poll()
        for relay in self._relays:
            heard = None
            # A process that is not ours to kill may hold the pipe open.
            while relay.is_alive() and (self._blocked or heard != self.bytes_heard):
                heard = self.bytes_heard
                relay.join(1)
        self._on_kill.close()

    def _channel(self, stream: OutputStream) -> tuple[int, int]:
        """A terminal for a terminal: behind a pipe, a launcher holds back a debugger's unfinished line."""
        if stream.is_terminal:
            with contextlib.suppress(OSError):
                read_end, write_end = os.openpty()
                tty.setraw(write_end)  # the real terminal translates line ends
                _copy_size(stream.descriptor, read_end)
                # A terminal holds only a few lines, so the job could not save with nobody to read them.
                self._on_kill.enter_context(
                    on_kill.if_killed("cat <&2 2>&-", {}, stream.descriptor, read_end)
                )
                return read_end, write_end
        read_end, write_end = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 1 << 20)
        return read_end, write_end

    def _relay(self, source: int, stream: OutputStream) -> None:
        # A terminal ends in EIO.
        with open(source, "rb", buffering=0) as channel, contextlib.suppress(OSError):
            while data := channel.read(1 << 16):
                self._blocked.add(stream)
                self.bytes_heard += len(data)
                if stream.is_terminal:
                    _copy_size(stream.descriptor, source)
                stream.relay(data)
                self._blocked.discard(stream)


def _is_keeper(pid: int) -> bool:
    return KEEPER_MODULE in processes.command_of(pid).split()


def _copy_size(terminal: int, to: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(to, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))
