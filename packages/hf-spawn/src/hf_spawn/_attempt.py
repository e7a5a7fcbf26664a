"""One attempt on this node: start the ranks, relay their output, and watch them to the end."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from string import Template

import hf_numa
from hf_spawn._agent import TICK_S
from hf_spawn._channel import Channel
from hf_spawn._console import Console
from hf_spawn._forker import Forker, TemplateLost
from hf_spawn._job import Job
from hf_spawn._logs import STREAM_NAMES, LineFilter, LogFile, LogFolder
from hf_spawn._loop import Loop, Timer
from hf_spawn._nodes import News, Nodes, Round
from hf_spawn._outcome import Ending, Identity, NodeResult
from hf_spawn._rank import Script
from hf_spawn._relay import Relay
from hf_spawn._supervisor import Rank, Supervisor
from hf_spawn._template import StartRank

_STRAGGLER_WAIT_S = 1.0  # for a `tee` or the like that is still passing on a finished rank's output


@dataclass(frozen=True)
class Site:
    """What all attempts on this node share."""

    job: Job
    loop: Loop
    nodes: Nodes
    consoles: Mapping[int, Console]
    placements: Sequence[hf_numa.Placement | None]
    devices: Sequence[str]
    say: Callable[[str], None]


def rank_environment(job: Job, round_: Round, local_rank: int, logs: LogFolder) -> dict[str, str]:
    """torchrun's variables."""
    rank = round_.first_rank + local_rank
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": round_.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": job.role,
        "WORLD_SIZE": round_.world_size,
        "LOCAL_WORLD_SIZE": job.ranks,
        "GROUP_WORLD_SIZE": round_.nodes,
        "ROLE_WORLD_SIZE": round_.world_size,
        "MASTER_ADDR": round_.master_addr,
        "MASTER_PORT": round_.master_port,
        "TORCHELASTIC_RESTART_COUNT": round_.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_RUN_ID": job.meeting.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": round_.hosts_store,
        "TORCHELASTIC_ERROR_FILE": logs.error_file(round_.restarts, local_rank),
        **(job.own_devices[local_rank] if job.own_devices else {}),
    }
    return {name: str(value) for name, value in values.items()}


def _for_rank(command: Script | tuple[str, ...], local_rank: int) -> Script | tuple[str, ...]:
    """Fill in torchrun's one macro."""

    def fill(words: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(word.replace("${local_rank}", str(local_rank)) for word in words)

    return replace(command, args=fill(command.args)) if isinstance(command, Script) else fill(command)


class Attempt:
    def __init__(self, site: Site, round_: Round, logs: LogFolder) -> None:
        self.supervisor = Supervisor(site.loop, site.job.grace, site.say, site.nodes.announce)
        self._site = site
        self._round = round_
        self._logs = logs
        self._open = contextlib.ExitStack()
        self._relays: list[Relay] = []
        self._regrouping = False
        self._output_at = time.monotonic()
        self._announced_at = 0.0
        self._hang_timer: Timer | None = None

    def run(self, forker: Forker, fresh_interpreter: bool, sweep: Callable[[], None]) -> NodeResult:
        site, supervisor = self._site, self.supervisor
        with self._open:
            with contextlib.suppress(TemplateLost):
                for local_rank in range(site.job.ranks):
                    self._start(forker, local_rank, fresh_interpreter)
            self._output_at = time.monotonic()
            self._check_silence()
            site.nodes.listen(self._on_news)
            site.loop.run_until(lambda: supervisor.done or forker.lost)
            site.nodes.listen(None)
            site.loop.cancel(self._hang_timer)
            if supervisor.running and not forker.lost:
                site.loop.run_until(lambda: all(relay.ended for relay in self._relays), _STRAGGLER_WAIT_S)
            unfinished = not supervisor.done or len(supervisor.ranks) < site.job.ranks
            sweep()
            result = replace(supervisor.finish(), regrouping=self._regrouping)
        return replace(result, endings=[*result.endings, template_lost()]) if unfinished else result

    def _start(self, forker: Forker, local_rank: int, fresh_interpreter: bool) -> None:
        site, job = self._site, self._site.job
        stdout, stderr = (self._open_relay(local_rank, stream) for stream in STREAM_NAMES)
        channel = Channel()
        request = StartRank(
            _for_rank(job.command, local_rank),
            rank_environment(job, self._round, local_rank, self._logs),
            site.placements[local_rank],
            fresh_interpreter,
            serves_collectives=job.hang_timeout_s is not None,
        )
        fds = [stdout.rank_fd, stderr.rank_fd, channel.file_fd, channel.rank_bell.fileno()]
        try:
            pid = forker.start(request, fds, partial(self._on_exit, local_rank))
        except TemplateLost:
            channel.close()
            raise
        finally:
            os.close(stdout.rank_fd)
            os.close(stderr.rank_fd)
        rank = self._round.first_rank + local_rank
        who = Identity(rank, local_rank, socket.gethostname(), site.devices[local_rank], pid)
        # A shell script does not pass signals on to the program that it has started.
        leads_group = not isinstance(job.command, Script)
        stop_mark = None
        if "SLURM_JOB_ID" in os.environ:  # only there can a rank that misreads our SIGTERM requeue the job
            stop_mark = self._logs.stop_mark(self._round.restarts, local_rank)
            self._open.callback(stop_mark.unlink, missing_ok=True)
        self.supervisor.add(Rank(who, channel, stderr.last_words, leads_group, stop_mark))

    def _on_exit(self, local_rank: int, status: int) -> None:
        self.supervisor.exited(self.supervisor.ranks[local_rank], status)

    def _open_relay(self, local_rank: int, stream: int) -> Relay:
        site, options = self._site, self._site.job.logs
        tee = bool(options.tee[local_rank] & stream)
        redirected = bool(options.redirects[local_rank] & stream) and not tee
        shown = local_rank in options.shown_ranks and not redirected
        names = {
            "role_name": site.job.role,
            "hostname": socket.gethostname(),
            "local_rank": local_rank,
            "rank": self._round.first_rank + local_rank,
        }
        prefix = os.fsencode(Template(options.prefix).safe_substitute(names)) if tee else b""
        copies = []
        if tee or redirected:
            copies.append(self._open_log(f"{local_rank}/{STREAM_NAMES[stream]}.log").write)
        if tee and shown and options.filters[stream]:
            file = self._open_log(f"filtered_{STREAM_NAMES[stream]}.log")
            copies.append(LineFilter(file, prefix, options.filters[stream]).write)
        relay = Relay(site.loop, site.consoles[stream] if shown else None, prefix, copies, self._on_output)
        self._relays.append(relay)
        self._open.callback(relay.close)
        return relay

    def _open_log(self, name: str) -> LogFile:
        file = LogFile(self._logs.file(self._round.restarts, name), self._site.say)
        self._open.callback(file.close)
        return file

    def _on_output(self) -> None:
        self._output_at = time.monotonic()
        if self._site.job.hang_timeout_s and self._output_at - self._announced_at > TICK_S:
            self._announced_at = self._output_at
            self._site.nodes.announce("output")

    def _check_silence(self) -> None:
        if (timeout_s := self._site.job.hang_timeout_s) is None:
            return
        news_delay_s = 3 * TICK_S if self._round.nodes > 1 else 0  # often only rank 0 prints
        left_s = self._output_at + timeout_s + news_delay_s - time.monotonic()
        if left_s > 0:
            self._hang_timer = self._site.loop.call_later(left_s, self._check_silence)
        else:
            self._site.nodes.announce("hung")
            self.supervisor.stop_hung(f"no output for {timeout_s:g} s")

    def _on_news(self, news: News) -> None:
        if news == "output":
            self._output_at = time.monotonic()
        elif news == "failed":
            self.supervisor.stop()
        elif news == "suspended":
            self.supervisor.suspend()
        elif news == "hung":
            timeout_s = self._site.job.hang_timeout_s
            silent = timeout_s and time.monotonic() - self._output_at >= timeout_s
            self.supervisor.stop_hung(
                f"no output for {timeout_s:g} s" if silent else "a collective timed out"
            )
        elif self.supervisor.running and not self.supervisor.done:
            self._regrouping = True
            self.supervisor.stop(self._site.job.grace.after_signal_s)


def template_lost() -> Ending:
    host = socket.gethostname()
    message = f"the template process on host {host} died, and its ranks with it"
    return Ending("lost", None, message, time.time(), host=host)
