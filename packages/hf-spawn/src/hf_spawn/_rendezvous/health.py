"""The user's --health-check command."""

import os
import signal
import socket
from collections.abc import Callable, Mapping
from functools import partial

import psutil

from hf_spawn._forkserver.client import ForkServer, ForkServerLost
from hf_spawn._forkserver.server import StartHelper
from hf_spawn._os.loop import Loop
from hf_spawn._os.process_tree import descendants, kill_all
from hf_spawn._os.signals import signal_name
from hf_spawn._output.relay import Relay
from hf_spawn._rendezvous.base import NodeUnhealthy, RendezvousConfig, Standing
from hf_spawn._rendezvous.clock import TICK_S, AwakeClock


def check_health(
    loop: Loop,
    server: ForkServer,
    config: RendezvousConfig,
    standing: Standing,
    cancelled: Callable[[], object],
) -> None:
    """Raises NodeUnhealthy. The fork server starts the command, so that it ends with the job as a rank does."""
    if config.health_check is None or cancelled():
        return
    statuses: list[int] = []
    earlier = set(descendants(server.pid))
    relay = Relay(loop, None, b"", [], lambda data: None)

    def started_since() -> list[psutil.Process]:
        return [process for process in descendants(server.pid) if process not in earlier]

    try:
        request = StartHelper(partial(_run, config.health_check, {**os.environ, **standing.check_variables}))
        server.start(request, [relay.rank_fd], statuses.append)
        clock = AwakeClock()
        while not (statuses or server.lost or cancelled()) and clock() < config.health_check_timeout_s:
            loop.run_until(lambda: statuses or server.lost or cancelled(), TICK_S)
    finally:
        kill_all(started_since)
        os.close(relay.rank_fd)
        relay.close()
    if server.lost:
        raise ForkServerLost
    if cancelled() or statuses == [0]:
        return
    if not statuses:
        limit_s = config.health_check_timeout_s
        ending = f"did not end in {limit_s} s (--rdzv-conf health_check_timeout=SECONDS gives it longer)"
    elif statuses[0] < 0:
        ending = f"was killed by {signal_name(-statuses[0])}"
    else:
        ending = f"exited with status {statuses[0]}"
    text = f"host {socket.gethostname()} failed its health check: `{config.health_check}` {ending}"
    output = "".join(f"\n  {line}" for line in relay.last_lines())
    raise NodeUnhealthy(f"{text}\nThe end of its output:{output}" if output else text)


def _run(command: str, environment: Mapping[str, str], output_fd: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    # Slurm sends its warning to every process, and that is no fault of the node.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execve("/bin/sh", ["sh", "-c", command], environment)
