"""One attempt on this node: start the ranks, relay their output, and watch them to the end."""

import contextlib
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from string import Template

import hf_numa
from hf_spawn._diagnosis.first_cause import TIMED_OUT
from hf_spawn._diagnosis.peer_errors import WATCHDOG_TIMEOUT
from hf_spawn._forkserver.client import ForkServer, ForkServerLost
from hf_spawn._forkserver.server import StartRank
from hf_spawn._history.render import formatting
from hf_spawn._launcher.config import LaunchConfig
from hf_spawn._launcher.job_monitor import JobMonitor
from hf_spawn._launcher.recorder import HistoryRecorder
from hf_spawn._launcher.signals import ENDING_SIGNALS, SAME_SIGNAL_S
from hf_spawn._launcher.standbys import StandbyProcess
from hf_spawn._monitor.meter import Meter
from hf_spawn._monitor.pages import RankPage
from hf_spawn._monitor.supervisor import Rank, Supervisor
from hf_spawn._monitor.watchdog import SAVE_AFTER_NOTICE_S, STEPS_AFTER_NOTICE, Pace
from hf_spawn._os.loop import Loop, Timer
from hf_spawn._os.memfd import memfd_create
from hf_spawn._os.signals import signal_name
from hf_spawn._output.console import Console
from hf_spawn._output.log_files import STREAM_NAMES, LineFilter, LogFile, LogFolder, unless_stalled
from hf_spawn._output.relay import Relay
from hf_spawn._protocol import progress_page
from hf_spawn._protocol.channel import Channel
from hf_spawn._protocol.events import NodeEvent
from hf_spawn._protocol.results import Identity, NodeResult, RankExit
from hf_spawn._protocol.script import Script
from hf_spawn._rendezvous.base import Nodes, RendezvousResult

_LAST_OUTPUT_WAIT_S = 1.0  # for a `tee` or the like that is still passing on a finished rank's output
_RECORD_LOOK_S = 0.5
_QUIET_LOOKS = 6


@dataclass(frozen=True)
class NodeContext:
    """What all attempts on this node share."""

    config: LaunchConfig
    loop: Loop
    nodes: Nodes
    consoles: Mapping[int, Console]
    placements: Sequence[hf_numa.Placement | None]
    devices: Sequence[str]
    say: Callable[[str], None]
    standbys: dict[int, StandbyProcess] = field(default_factory=dict)  # by local rank


def rank_environment(
    config: LaunchConfig, joined: RendezvousResult, local_rank: int, logs: LogFolder
) -> dict[str, str]:
    """torchrun's variables."""
    rank = joined.first_rank + local_rank
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": joined.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": config.role,
        "WORLD_SIZE": joined.world_size,
        "LOCAL_WORLD_SIZE": config.ranks,
        "GROUP_WORLD_SIZE": joined.nodes,
        "ROLE_WORLD_SIZE": joined.world_size,
        "MASTER_ADDR": joined.master_addr,
        "MASTER_PORT": joined.master_port,
        "TORCHELASTIC_RESTART_COUNT": joined.restarts,
        "TORCHELASTIC_MAX_RESTARTS": config.restarts.most,
        "TORCHELASTIC_RUN_ID": config.rendezvous.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": joined.hosts_store,
        "TORCHELASTIC_ERROR_FILE": logs.error_file(joined.restarts, local_rank),
        **(config.own_devices[local_rank] if config.own_devices else {}),
    }
    return {name: str(value) for name, value in values.items()}


def _for_rank(command: Script | tuple[str, ...], local_rank: int) -> Script | tuple[str, ...]:
    """Fill in torchrun's one macro."""

    def fill(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(word.replace("${local_rank}", str(local_rank)) for word in words)

    return replace(command, args=fill(command.args)) if isinstance(command, Script) else fill(command)


class Attempt:
    def __init__(
        self,
        node: NodeContext,
        joined: RendezvousResult,
        logs: LogFolder,
        history: HistoryRecorder,
        pace: Pace,
        dummy_steps: int,
        variables: Mapping[str, str],
    ) -> None:
        self._variables = variables
        self.dummy_steps = dummy_steps
        config, dumps = node.config, logs.attempt_folder(joined.restarts)
        self.supervisor = Supervisor(node.loop, config.grace, node.say, node.nodes.announce, dumps)
        self.monitor = JobMonitor(
            node.loop, node.nodes, joined, self.supervisor, history, config.limits, pace, self._on_hang
        )
        self._node = node
        self._joined = joined
        self._logs = logs
        self._open = contextlib.ExitStack()
        self._relays: list[Relay] = []
        self._regrouping = False
        may_restart = joined.restarts < config.restarts.most
        self._wants_standbys = may_restart and config.standby and isinstance(config.command, Script)
        self._records: list[tuple[StartRank, int]] = []  # each rank's request, and its record of imports
        self._timer: Timer | None = None
        # For each signal: when it came, and each rank's steps by then.
        self._passed_on: dict[int, tuple[float, list[int]]] = {}

    def _progress(self) -> tuple[float, list[int]]:
        return time.time(), [page.page.calls for page in self.monitor.pages]

    def stop(self, number: int) -> None:
        self._passed_on.setdefault(number, self._progress())
        self.supervisor.interrupt(number)

    def pass_on(self, number: int) -> None:
        self._passed_on[number] = self._progress()
        if number == signal.SIGUSR2:
            self.monitor.watchdog.noticed()
        self.supervisor.send(number)

    def _stopped_by(self) -> str:
        """What may have made a rank end before its work was done."""
        for number, (at, steps) in self._passed_on.items():
            for rank, page, before in zip(self.supervisor.ranks, self.monitor.pages, steps, strict=False):
                if not rank.rank_exit or rank.rank_exit.time < at - SAME_SIGNAL_S or page.page.is_finished:
                    continue
                # Other signals may ask for anything. A loop that ends right after one was cut short.
                is_soon = rank.rank_exit.time - at < SAVE_AFTER_NOTICE_S
                if number in ENDING_SIGNALS or (
                    is_soon and 0 < page.page.calls <= before + STEPS_AFTER_NOTICE
                ):
                    return signal_name(number)
        return "a request to suspend" if any(page.page.is_unfinished for page in self.monitor.pages) else ""

    def run(self, server: ForkServer, fresh_interpreter: bool, sweep: Callable[[], None]) -> NodeResult:
        node, supervisor = self._node, self.supervisor
        with self._open:
            with contextlib.suppress(ForkServerLost):
                for local_rank in range(node.config.ranks):
                    self._start(server, local_rank, fresh_interpreter)
            self.monitor.start()
            if self._wants_standbys:
                self._start_standbys(server, deque(maxlen=_QUIET_LOOKS))
            node.nodes.listen(self._on_node_event)
            node.loop.run_until(lambda: supervisor.done or server.lost)
            node.nodes.listen(None)
            node.loop.cancel(self._timer)
            self.monitor.stop()
            if supervisor.running and not server.lost:
                node.loop.run_until(lambda: all(relay.ended for relay in self._relays), _LAST_OUTPUT_WAIT_S)
            unfinished = not supervisor.done or len(supervisor.ranks) < node.config.ranks
            sweep()
            for page in self.monitor.pages:
                self.dummy_steps = max(self.dummy_steps, page.page.dummy_steps)
                if page.page.build_lock:
                    with contextlib.suppress(OSError):
                        unless_stalled(page.remove_build_lock)
            result = replace(supervisor.finish(), regrouping=self._regrouping, stopped_by=self._stopped_by())
            exits = [*result.exits, *self._divergences(), *([fork_server_lost()] if unfinished else [])]
        return replace(result, exits=exits)

    def _divergences(self) -> Iterator[RankExit]:
        for rank, each in zip(self.supervisor.ranks, self.monitor.pages, strict=False):
            if (page := each.page).halts_at_divergence and page.diverged_step >= 0:
                step, message = page.diverged_step, formatting.divergence(page.diverged_step, page.loss)
                yield RankExit(
                    "divergence", rank.who, message, time.time(), step=step, is_numbered=page.is_numbered
                )

    def _start(self, server: ForkServer, local_rank: int, fresh_interpreter: bool) -> None:
        node, config = self._node, self._node.config
        stdout, stderr = (self._open_relay(local_rank, stream) for stream in STREAM_NAMES)
        channel = Channel()

        def reported_bytes() -> int:
            return stdout.relayed_bytes + stderr.relayed_bytes + os.fstat(channel.file_fd).st_size

        variables = rank_environment(config, self._joined, local_rank, self._logs) | dict(self._variables)
        command = _for_rank(config.command, local_rank)
        request = StartRank(command, variables, node.placements[local_rank], fresh_interpreter)
        record_fd = memfd_create("hf-spawn-imports")
        self._open.callback(os.close, record_fd)
        self._records.append((request, record_fd))
        fds = [stdout.rank_fd, stderr.rank_fd, channel.file_fd, channel.rank_bell.fileno(), record_fd]
        try:
            pid, page = self._launch(server, local_rank, request, fds, reported_bytes)
        except ForkServerLost:
            channel.close()
            raise
        finally:
            os.close(stdout.rank_fd)
            os.close(stderr.rank_fd)
        rank = self._joined.first_rank + local_rank
        who = Identity(rank, local_rank, socket.gethostname(), node.devices[local_rank], pid)
        # A shell script does not pass signals on to the program that it has started.
        leads_group = not isinstance(config.command, Script)
        stop_mark = None
        if "SLURM_JOB_ID" in os.environ:  # only there can a rank that misreads our SIGTERM requeue the job
            stop_mark = self._logs.stop_mark(self._joined.restarts, local_rank)
            self._open.callback(stop_mark.unlink, missing_ok=True)
        self.monitor.pages.append(page)
        self.supervisor.add(
            Rank(
                who,
                channel,
                stderr.stderr_tail,
                leads_group,
                stop_mark,
                stderr.recent_text,
                page.is_saving,
                Meter(reported_bytes),
            )
        )

    def _launch(
        self,
        server: ForkServer,
        local_rank: int,
        request: StartRank,
        fds: Sequence[int],
        reported_bytes: Callable[[], int],
    ) -> tuple[int, RankPage]:
        """Has the rank's standby take over, or else starts a process."""

        def own(made: tuple[int, progress_page.Page]) -> RankPage:
            made[1].dummy_steps, made[1].records_imports = self.dummy_steps, self._wants_standbys
            made[1].halts_at_divergence = self._node.config.restarts_at_divergence
            page = RankPage(reported_bytes, made)
            self._open.callback(page.close)
            return page

        on_exit = partial(self._on_exit, local_rank)
        if standby := self._node.standbys.pop(local_rank, None):
            page = own(standby.page)
            if standby.suits(server, request.environment) and standby.begin(
                request.environment, fds, on_exit
            ):
                return standby.pid, page
            if error := standby.last_words():
                self._node.say(
                    f"a restart has to import everything: ahead of the script, an import raised {error}"
                )
            standby.drop()
        page = own(progress_page.create())
        return server.start(request, [*fds, page.fd], on_exit), page

    def _start_standbys(self, server: ForkServer, sizes: deque[int]) -> None:
        """Once the ranks have taken a step or have stopped importing, so that their own start comes first."""
        if any(page.page.is_importing for page in self.monitor.pages):
            sizes.clear()
        sizes.append(sum(os.fstat(fd).st_size for _, fd in self._records))
        has_stepped = any(page.page.calls for page in self.monitor.pages)
        if not (sizes[-1] and (has_stepped or sizes.count(sizes[-1]) == _QUIET_LOOKS)):
            self._timer = self._node.loop.call_later(
                _RECORD_LOOK_S, partial(self._start_standbys, server, sizes)
            )
        elif self.supervisor.running:
            with contextlib.suppress(ForkServerLost):
                for local_rank, (request, fd) in enumerate(self._records):
                    self._node.standbys[local_rank] = StandbyProcess(server, request, fd)

    def _on_exit(self, local_rank: int, status: int) -> None:
        self.supervisor.exited(self.supervisor.ranks[local_rank], status)

    def _open_relay(self, local_rank: int, stream: int) -> Relay:
        node, options = self._node, self._node.config.logs
        tee = bool(options.tee[local_rank] & stream)
        redirected = bool(options.redirects[local_rank] & stream) and not tee
        shown = local_rank in options.shown_ranks and not redirected
        names = {
            "role_name": node.config.role,
            "hostname": socket.gethostname(),
            "local_rank": local_rank,
            "rank": self._joined.first_rank + local_rank,
        }
        prefix = os.fsencode(Template(options.prefix).safe_substitute(names)) if tee else b""
        copies = []
        if tee or redirected:
            copies.append(self._open_log(f"{local_rank}/{STREAM_NAMES[stream]}.log").write)
        if tee and shown and options.filters[stream]:
            file = self._open_log(f"filtered_{STREAM_NAMES[stream]}.log")
            copies.append(LineFilter(file, prefix, options.filters[stream]).write)
        relay = Relay(node.loop, node.consoles[stream] if shown else None, prefix, copies, self._on_output)
        self._relays.append(relay)
        self._open.callback(relay.close)
        return relay

    def _on_output(self, data: bytes) -> None:
        self.monitor.saw_output()
        if WATCHDOG_TIMEOUT.search(data):
            self.supervisor.expect_abort()

    def _open_log(self, name: str) -> LogFile:
        file = LogFile(self._logs.file(self._joined.restarts, name), self._node.say)
        self._open.callback(file.close)
        return file

    def _on_hang(self, reason: str) -> None:
        self._node.nodes.announce("hung")
        self.supervisor.stop_hung(reason)

    def _on_node_event(self, event: NodeEvent) -> None:
        if event == "failed":
            self.supervisor.stop()
        elif event == "suspended":
            self.supervisor.suspend()
        elif event == "hung":
            self.supervisor.stop_hung(TIMED_OUT)
        elif self.supervisor.running and not self.supervisor.done:
            self._regrouping = True
            self.supervisor.stop(self._node.config.grace.after_signal_s)


def fork_server_lost() -> RankExit:
    host = socket.gethostname()
    message = f"the fork server on host {host} died, and its ranks with it"
    return RankExit("lost", None, message, time.time(), host=host)
