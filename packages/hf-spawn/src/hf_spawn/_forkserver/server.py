"""The fork server: it imports torch once, touches no device, and forks every process of the job.

It also adopts the job's orphans, and kills them all if the launcher goes away. The launcher does the same
for it, so the job does not outlive either.
"""

import gc
import importlib
import os
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import hf_numa
from hf_spawn._forkserver import fork_safety
from hf_spawn._os.devices import initialised_device
from hf_spawn._os.prctl import adopt_orphans, die_with, outlive_parent
from hf_spawn._os.process_tree import descendants, kill_all, reap_children
from hf_spawn._os.signals import SignalPipe
from hf_spawn._output.log_files import LogFolder
from hf_spawn._protocol.progress_page import open_page
from hf_spawn._protocol.script import Script
from hf_spawn._rank import binding, standby
from hf_spawn._rank import main as rank
from hf_spawn._rank.client import RankClient

# With these, a module that calls is_available() as it is imported does not start the device runtime.
_GENTLE_CHECKS = ("PYTORCH_NVML_BASED_CUDA_CHECK", "PYTORCH_HAL_BASED_NPU_CHECK")


@dataclass(frozen=True)
class Setup:
    """The launcher's first message."""

    launcher_pid: int
    signals: frozenset[int]
    modules: tuple[str, ...]
    script: Script | None  # None where ranks will be exec'd in any case
    logs: LogFolder


@dataclass(frozen=True)
class Ready:
    can_fork: bool
    exec_reason: str | None = None  # why ranks had better not be forks of this fork server
    failed_module: str | None = None


@dataclass(frozen=True)
class StartRank:
    """Comes with descriptors: stdout, stderr, the events file, its doorbell, the record of imports and the page.

    A standby gets a socket in place of the third and fourth, and the record that it is to repeat.
    """

    command: Script | tuple[str, ...]
    environment: Mapping[str, str]
    placement: hf_numa.Placement | None
    fresh_interpreter: bool
    is_standby: bool = False


@dataclass(frozen=True)
class StartHelper:
    """Comes with one descriptor, the function's argument. Helpers run the torch code that we need."""

    function: Callable[[int], None]
    serves: bool = False


def main() -> None:
    work = _serve(int(sys.argv[1]))  # returns only in a forked child
    work()


def _serve(fd: int) -> Callable[[], None]:
    os.set_inheritable(fd, False)
    launcher = Connection(fd)
    setup: Setup = launcher.recv()
    die_with(setup.launcher_pid)  # for the time of the imports, when we are not listening
    adopt_orphans()
    signals = SignalPipe({*setup.signals, signal.SIGCHLD})
    ready = _preload(setup)
    outlive_parent()
    try:
        launcher.send(ready)
        while True:
            readable, _, _ = select.select([fd, signals.fd], [], [])
            for number in set(signals.read()) - {signal.SIGCHLD}:
                launcher.send(("signal", number))
            for pid, status in reap_children():
                launcher.send(("exited", pid, status))
            if fd in readable and (work := _fork(launcher, signals)):
                return work
    except (EOFError, ConnectionError):
        kill_all(lambda: descendants(os.getpid()))
        reap_children()
        setup.logs.close()
        os._exit(0)


def _preload(setup: Setup) -> Ready:
    added = [name for name in _GENTLE_CHECKS if name not in os.environ]
    os.environ.update(dict.fromkeys(added, "1"))
    path = list(sys.path)
    gc.disable()
    try:
        for module in setup.modules:
            if setup.script and module.partition(".")[0] != "torch" and setup.script.folder not in sys.path:
                sys.path.insert(0, setup.script.folder)
            try:
                with fork_safety.rank_variables_read() as read:
                    importlib.import_module(module)
                if read and module.partition(".")[0] != "torch":
                    return Ready(False, f"importing {module} reads {read[0]}, which differs between ranks")
            except Exception as error:  # noqa: BLE001
                return Ready(False, f"importing {module} failed ({type(error).__name__}: {error})", module)
    finally:
        # Frozen objects are never visited by the collector, so ranks go on sharing their pages.
        gc.freeze()
        gc.enable()
        if setup.script and setup.script.folder in sys.path and setup.script.folder not in path:
            sys.path.remove(setup.script.folder)
        for name in added:
            del os.environ[name]
    reason = _why_not_fork(setup.script) if setup.script else None
    return Ready(setup.script is not None and reason is None, reason)


def _why_not_fork(script: Script) -> str | None:
    if runtime := initialised_device():
        return f"a preloaded module initialised {runtime}"
    if thread := fork_safety.unsafe_thread():
        return f"a preloaded module started a thread ({thread}) that a fork would lose"
    if name := fork_safety.shadowed_module(script.folder, own=os.path.basename(script.target)):
        return f"{name} beside the script hides a module of the same name"
    return None


def _fork(launcher: Connection, signals: SignalPipe) -> Callable[[], None] | None:
    """Serve one request. Returns its work in the child."""
    request: StartRank | StartHelper = launcher.recv()
    with socket.socket(fileno=os.dup(launcher.fileno())) as raw:
        raw.setblocking(True)
        _, fds, _, _ = socket.recv_fds(raw, 1, 6)
    if not fds:
        raise EOFError
    server = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    # Until the child has its own handlers, a signal for it would be taken for ours.
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.numbers)
    if pid := os.fork():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.numbers)
        for fd in fds:
            os.close(fd)
        launcher.send(("started", pid))
        return None
    os.setsid()
    die_with(server)
    launcher.close()
    signals.close()
    if isinstance(request, StartHelper):  # its signals stay blocked: Slurm sends them to every process
        return partial(_be_helper, request, fds[0])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.numbers)
    return partial(_be_standby if request.is_standby else _be_rank, request, fds)


def _be_helper(request: StartHelper, fd: int) -> NoReturn:
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a store has no use for torch_npu
    if request.serves:  # so that idle connections cannot use up a store's descriptors
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    request.function(fd)
    os._exit(0)


def _be_rank(request: StartRank, fds: Sequence[int]) -> None:
    stdout, stderr, file_fd, bell_fd, record_fd, page_fd = fds
    rank.take_streams(stdout, stderr)
    os.environ.update(request.environment)
    client = RankClient(file_fd, bell_fd, int(os.environ["RANK"]))
    client.warn(binding.apply(request.placement))
    command = request.command
    for fd in (record_fd, page_fd):
        os.set_inheritable(fd, False)
    open_page(page_fd).rank_pid = os.getpid()
    if not isinstance(command, Script):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
            signal.signal(number, signal.SIG_DFL)
        rank.exec_program(command, (), os.environ)
    if request.fresh_interpreter:
        rank.exec_script(command, fds[2:], os.environ)
    rank.reseed()
    rank.prepare(page_fd)
    rank.run_script(command, client, record_fd, page_fd)


def _be_standby(request: StartRank, fds: Sequence[int]) -> None:
    assert isinstance(request.command, Script)
    rank.take_streams(*fds[:2])
    os.environ.update(request.environment)
    binding.apply(request.placement)  # the rank has warned already
    open_page(fds[-1]).rank_pid = os.getpid()
    if request.fresh_interpreter:
        rank.exec_program(standby.command(request.command, fds[2:]), fds[2:], os.environ)
    rank.reseed()
    standby.Standby(request.command, *fds[2:]).run()
