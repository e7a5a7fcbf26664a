"""The `hf-spawn` process: attempts, one after another, until the job is over."""

import importlib.util
import os
import resource
import signal
import socket
import time
import uuid
from collections.abc import Collection
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import psutil

from hf_spawn._diagnosis import failure_report
from hf_spawn._diagnosis.first_cause import judge
from hf_spawn._errors import UsageError
from hf_spawn._forkserver.client import ForkServer, ForkServerLost
from hf_spawn._forkserver.preload import Preload, plan_preload
from hf_spawn._forkserver.server import Setup
from hf_spawn._history.cost import lost_at_end_s
from hf_spawn._history.events import AttemptTotals, HostVerdict, Incident, Started, from_json
from hf_spawn._history.ledger import merged
from hf_spawn._history.render import formatting
from hf_spawn._history.writer import HistoryWriter
from hf_spawn._launcher import blame, heartbeat, keepers, policy
from hf_spawn._launcher.attempt import Attempt, NodeContext, fork_server_lost
from hf_spawn._launcher.config import LaunchConfig, has_torch
from hf_spawn._launcher.decision import Decision, decide
from hf_spawn._launcher.device_health import Devices
from hf_spawn._launcher.notifier import Notifier
from hf_spawn._launcher.recorder import HistoryRecorder
from hf_spawn._launcher.signals import Action, Event, Signal, Stage, State, next_state
from hf_spawn._monitor.watchdog import Pace
from hf_spawn._os.loop import Loop
from hf_spawn._os.loopback import LOOPBACK_VARIABLES
from hf_spawn._os.prctl import adopt_orphans
from hf_spawn._os.process_tree import ReapDeadline, descendants, is_alive, kill_all, own_age_s, reap_children
from hf_spawn._os.signals import SignalPipe, signal_name
from hf_spawn._output.console import close_consoles, open_consoles
from hf_spawn._output.log_files import FAILURE_FILE, LogFolder, unless_stalled
from hf_spawn._protocol import contract
from hf_spawn._protocol.contract import SUSPENDED
from hf_spawn._protocol.results import NodeResult, RankExit
from hf_spawn._protocol.script import Script
from hf_spawn._rank import binding
from hf_spawn._rendezvous.base import (
    JobAlreadyOver,
    Nodes,
    NodeUnhealthy,
    RendezvousFailed,
    RendezvousResult,
    Standing,
)
from hf_spawn._rendezvous.multi_node import MultiNode
from hf_spawn._rendezvous.single_node import SingleNode

_LONGEST_IMPORT_S = 3.0


class Launcher:
    def __init__(self, config: LaunchConfig) -> None:
        self._config = config
        self._loop = Loop()
        self._signals = SignalPipe({*config.signals, signal.SIGCHLD})
        self._loop.watch(self._signals.fd, self._on_signals)
        self._consoles = open_consoles()
        self._foreign_processes = set(descendants(os.getpid()))  # a shell's background jobs, if it exec'd us
        self._attempt: Attempt | None = None
        self._server: ForkServer | None = None
        self._devices: Devices | None = None
        self._keepers = keepers.Keepers(self._loop)
        self._state = State()
        self._said: set[str] = set()
        self._restarts = 0
        # Python's own start counts too, but not what a shell did before it exec'd us.
        self._began_at = time.monotonic() - min(max(own_age_s(), 0.0), _LONGEST_IMPORT_S)
        self._pace = Pace()
        self._furthest_step: int | None = None
        self._idle_restarts = 0
        self._dummy_steps = 0
        self._paused: tuple[float, float] | None = None  # the latest back-off
        self._unreaped: set[int] = set()  # process ids
        self._name = uuid.uuid4().hex
        self._blame = blame.Blame()
        self._verdicts: list[HostVerdict] = []
        self._incident: Incident | None = None  # that ended the last attempt
        self._notifier = Notifier(self._loop, config.on_incident, self._say)
        rendezvous = config.rendezvous
        self._is_alone = rendezvous.max_nodes == 1 and rendezvous.backend in ("static", "c10d")
        self._speaks_for_job = self._is_alone

    @property
    def _interrupt(self) -> int | None:
        return self._state.interrupt

    def run(self) -> int:
        """Returns the exit status."""
        config, rendezvous = self._config, self._config.rendezvous
        nodes: Nodes
        nodes = (
            SingleNode(rendezvous, config.ranks, has_torch(), self._loop)
            if self._is_alone
            else MultiNode(self._loop, rendezvous, config.ranks, self._say)
        )
        unbound = [None] * config.ranks
        own = range(config.ranks) if config.drives_own_device else None
        hint = "Make only the job's devices visible, or give --numa-binding node if rank i drives device i."
        placements = (
            binding.plan(config.ranks, own, self._say, hint, config.exclusive_cores)
            if config.bind
            else unbound
        )
        devices = binding.device_names(range(config.ranks))
        node = NodeContext(config, self._loop, nodes, self._consoles, placements, devices, self._say_once)
        logs = LogFolder(config.logs, rendezvous.run_id)
        if logs.is_kept and config.logs.folder is None:
            self._say(f"logs are in {logs.path}")
        adopt_orphans()
        if devices[0] != "cpu":
            self._devices = Devices(self._loop, config.signals, self._say, lambda: self._interrupt)
            self._foreign_processes.add(self._devices.process)  # no sweep ends it, or waits for it
        writer = HistoryWriter(list(filter(None, (logs.named, config.history_folder))), self._say_once)
        status = 1
        try:
            status = self._run_attempts(node, logs, writer)
            nodes.leave(job_is_over=self._interrupt is None or status == SUSPENDED)
            return status
        except JobAlreadyOver:
            self._say("the job finished without needing this node")
            status = 0
            return status
        except NodeUnhealthy as error:
            self._say(str(error))
            return self._fail(str(error)) if self._is_alone else 1
        except RendezvousFailed as error:
            self._say(text := f"the nodes did not meet at {rendezvous.endpoint}: {error}")
            return self._fail(text)
        finally:
            ctrl_cs = self._state.ctrl_cs
            self._keepers.finish(status, self._say, lambda: self._state.ctrl_cs > min(ctrl_cs, 1))
            self._notifier.close()
            self._end_fork_server()
            if self._devices:
                self._devices.close()
            writer.close()
            logs.close()
            close_consoles(self._consoles, lambda: self._interrupt, lambda: self._loop.run_until(bool, 0))

    def _fail(self, why: str, cause: Incident | None = None) -> int:
        """For good."""
        if self._speaks_for_job:
            last = cause or Incident(0.0, "", "")
            self._notifier.tell(
                replace(last, time=time.time(), kind="failed", message=f"{why}\n{last.message}".strip())
            )
        return 1

    def _run_attempts(self, node: NodeContext, logs: LogFolder, writer: HistoryWriter) -> int:
        while True:
            decision = self._run_attempt(node, logs, writer)
            self._began_at = time.monotonic()
            if decision is None:  # stopped before the ranks started, so there is nothing to save
                number = self._interrupt or 0
                return SUSPENDED if number == signal.SIGUSR2 else 128 + number
            if decision.text and not (self._interrupt and decision.status == -self._interrupt):
                self._report(decision, logs)
            for verdict in decision.ruling.verdicts:
                self._say(formatting.verdict(verdict))
            if self._unreaped:
                self._say(
                    f"host {socket.gethostname()} is bad: it cannot end the processes {sorted(self._unreaped)}, "
                    "which may still hold their devices"
                )
            outcome = decision.ended.outcome
            if outcome == "stopped" and self._interrupt in (None, signal.SIGTERM, signal.SIGUSR2):
                return SUSPENDED
            if outcome in ("succeeded", "suspended"):
                return 0 if outcome == "succeeded" else SUSPENDED
            if self._interrupt:
                return 128 + self._interrupt
            if outcome != "regrouping" and (objection := self._objection(decision)):
                return self._fail(f"the job has failed for good: {objection}", decision.ended.incident)
            if self._unreaped:
                error = NodeUnhealthy("no restart on this host")
                node.nodes.retire(error, lambda: self._interrupt)
                raise error
            if outcome == "regrouping":
                self._say("restarting to let another node in")
            else:
                self._use_restart(decision)
            self._advance("next attempt")  # so that a notice to suspend ends a wait
            self._back_off(decision)
            if self._devices:
                self._devices.wait_for_memory()

    def _objection(self, decision: Decision) -> str | None:
        limits = self._config.restarts
        objection = decision.ruling.objection
        if not objection and self._restarts >= limits.most:
            return "no restart is left"
        if objection := objection or policy.objection(limits, decision.status, decision.idle_restarts) or "":
            self._say(f"no restart: {objection}")
        return objection

    def _back_off(self, decision: Decision) -> None:
        totals, began_at = decision.ended.account, time.monotonic()
        ran_s = sum(merged(totals.slices).time_s.values()) - totals.launched_s
        if decision.ended.outcome == "failed" and (left_s := policy.backoff_s(decision.idle_restarts, ran_s)):
            self._say(f"waiting {left_s:.1f} s first, since the last restart reached no new step")
            while (rest_s := began_at + left_s - time.monotonic()) > 0 and not self._interrupt:
                heartbeat.beat(0.0)
                self._loop.run_until(lambda: self._interrupt, min(rest_s, 1.0))
            self._paused = (began_at, time.monotonic())

    def _standing(self) -> Standing:
        cause, last = self._incident, self._blame.last
        variables = {
            "HF_SPAWN_BLAMED": "1" if last and last.launcher == self._name else "0",
            "HF_SPAWN_BLAMED_HOST": (cause and cause.host) or "",
            "HF_SPAWN_BLAMED_RANK": str(cause.rank) if cause and cause.rank is not None else "",
        }
        shunned = [each.launcher for each in self._blame.bad]
        return Standing(self._name, self._restarts, shunned, asdict(self._blame), variables)

    def _use_restart(self, decision: Decision) -> None:
        limits, ended = self._config.restarts, decision.ended
        self._idle_restarts = decision.idle_restarts or 0
        self._furthest_step = policy.furthest(ended.account, self._furthest_step)
        if self._idle_restarts and ended.incident and ended.incident.kind == "hang":
            self._pace = self._pace.doubled()  # it may be something slow that the job always does here
        self._restarts += 1
        self._say(f"restart {self._restarts} of {limits.most}")

    def _run_attempt(self, node: NodeContext, logs: LogFolder, writer: HistoryWriter) -> Decision | None:
        if self._server is None or self._server.lost:
            self._end_fork_server(self._keepers.pids())
            self._server = self._start_fork_server(node, logs)
        self._advance("next attempt")
        server = self._server
        self._loop.run_until(lambda: server.ready or server.lost or self._interrupt)
        try:
            fresh_interpreter = self._must_exec(server)
            rendezvous_at = time.monotonic()
            joined = (
                None
                if self._interrupt
                else node.nodes.join(server, self._standing(), lambda: self._interrupt)
            )
        except ForkServerLost:
            return self._decide([NodeResult([fork_server_lost()])], None)
        if joined is None:
            return None

        self._restarts = joined.restarts
        history = self._begin_history(node, joined, logs, writer)
        if self._paused:
            history.ledger.saw("paused", *self._paused)
        if joined.nodes > 1:
            history.ledger.saw("rendezvous", rendezvous_at, time.monotonic())
        if joined.memory:
            self._blame = from_json(blame.Blame, joined.memory)
        for verdict in blame.on_seating(self._blame, joined.kept, self._verdicts):
            self._verdicts.append(verdict)
            history.judged(verdict)
        retry = self._blame.retry
        if retry and retry.needs_spare and retry.suspect and retry.suspect.launcher in joined.kept:
            self._advance("ranks started")
            result = NodeResult([blame.untried(retry)] if joined.node_rank == 0 else [])
        else:
            result = self._run_ranks(node, joined, logs, history, fresh_interpreter)
        result = replace(
            result,
            launcher=self._name,
            host=socket.gethostname(),
            first_rank=joined.first_rank,
            ranks=self._config.ranks,
        )
        statuses = {rank_exit.status for rank_exit in result.exits}
        self._advance("ranks done" if statuses == {0} or SUSPENDED in statuses else "ranks failed")
        if self._devices and statuses - {0} and SUSPENDED not in statuses and not self._interrupt:
            result = replace(result, devices=self._devices.diagnose())
        if self._interrupt and self._state.stage is Stage.LEAVING:
            host = socket.gethostname()
            message = f"hf-spawn on host {host} was ended by {signal_name(self._interrupt)}"
            rank_exit = RankExit("signal", None, message, time.time(), -self._interrupt, host=host)
            result = replace(result, exits=[*result.exits, rank_exit])
        own: list[Decision] = []
        self._speaks_for_job = False

        def decide_for_all(results: list[NodeResult]) -> dict[str, Any]:
            own.append(self._decide(results, history))
            # Nodes that are stopped or cut off each decide alone. One speaks: node 1 if the store is lost, else node 0.
            self._speaks_for_job = len(results) == joined.nodes or joined.node_rank == len(results) - 1
            return own[-1].to_json()

        shared = node.nodes.decide(result, decide_for_all, lambda: self._state.stage is Stage.LEAVING)
        decision = Decision.from_json(shared)
        if has_decided := bool(own) and own[-1].ended == decision.ended:
            decision = own[-1]  # whose report is not cut
        self._speaks_for_job &= has_decided
        self._blame, self._incident = decision.ruling.blame, decision.ended.incident
        history.end(decision.ended, decision.ruling.verdicts, has_decided)
        if self._incident and self._speaks_for_job:
            self._notifier.tell(self._incident, lost_at_end_s(decision.ended.account))
        return decision

    def _run_ranks(
        self,
        node: NodeContext,
        joined: RendezvousResult,
        logs: LogFolder,
        history: HistoryRecorder,
        fresh_interpreter: bool,
    ) -> NodeResult:
        server, retry = self._server, self._blame.retry
        assert server
        variables = {contract.DIVERGED_STEP: str(retry.step)} if retry and retry.is_numbered else {}
        if retry and (verdict := blame.on_passing(retry)):
            history.on_trial = (retry.step, verdict)
        self._attempt = Attempt(node, joined, logs, history, self._pace, self._dummy_steps, variables)
        self._advance("ranks started")
        result = self._attempt.run(server, fresh_interpreter, lambda: self._sweep(server, node))
        self._pace, self._dummy_steps = self._attempt.monitor.pace, self._attempt.dummy_steps
        self._unreaped |= {each.who.pid for each in result.exits if each.who and each.is_unreaped}
        self._attempt = None
        return result

    def _begin_history(
        self, node: NodeContext, joined: RendezvousResult, logs: LogFolder, writer: HistoryWriter
    ) -> HistoryRecorder:
        at = time.time() - (time.monotonic() - self._began_at)
        device = node.devices[0].partition(":")[0]
        started = Started(
            at,
            joined.round_id,
            joined.restarts,
            joined.nodes,
            joined.world_size,
            self._config.program,
            device,
        )
        log_dir = str(logs.named) if logs.named else None
        return HistoryRecorder(
            writer, started, self._began_at, joined.node_rank, log_dir, self._say, self._notifier.tell
        )

    def _decide(self, results: list[NodeResult], history: HistoryRecorder | None) -> Decision:
        verdict = judge(results)
        totals = history.totals(verdict.state) if history else AttemptTotals()
        idle_restarts = None
        if not policy.got_further(totals, self._furthest_step):
            idle_restarts = self._idle_restarts + 1 if self._restarts else 0
        devices = [each for result in results for each in result.devices]
        cause = verdict.first_cause
        has_diverged = cause and cause.kind == "divergence"
        ruling = blame.Ruling(blame.having_reached(self._blame, None if has_diverged else totals.step))
        if cause and not self._interrupt:
            ruling = blame.rule(ruling.blame, cause, results, self._is_alone)
        attempt = history.attempt if history else ""
        return decide(verdict, attempt, self._restarts, totals, idle_restarts, devices, ruling)

    def _start_fork_server(self, node: NodeContext, logs: LogFolder) -> ForkServer:
        config = self._config
        # Only with timing does NCCL's record tell a device that waits in a collective from one that never got there.
        nccl = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_ENABLE_TIMING": "1"}
        environment = {**nccl, **_flight_recorder_on(node), **os.environ}
        if isinstance(node.nodes, SingleNode) and node.nodes.is_private:
            environment = {**LOOPBACK_VARIABLES, **environment}
        for name in (
            contract.HISTORY_DIR,
            contract.HEARTBEAT_FILE,
            contract.DIVERGED_STEP,
        ):  # not for a launcher inside a rank
            environment.pop(name, None)
        environment[contract.KEEPER_SOCKET] = self._keepers.name
        environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = config.signals_flag
        if threads := binding.thread_count(node.placements):
            environment.setdefault("OMP_NUM_THREADS", str(threads))
        preload = self._plan_preload()
        script = config.command if preload and isinstance(config.command, Script) else None
        setup = Setup(os.getpid(), config.signals, preload.modules if preload else (), script, logs)
        server = ForkServer(self._loop, setup, environment, lambda number: self._on_signal(number, False))
        # We hold six descriptors for each rank. The ranks keep the limit that the user set.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        return server

    def _plan_preload(self) -> Preload | None:
        """None where ranks are to be exec'd."""
        config = self._config
        if config.preload is None or not isinstance(config.command, Script):
            return None
        if config.own_devices:
            reason: str | None = "--virtual-local-rank gives each rank its own visible devices"
        elif not config.preload and importlib.util.find_spec("torch_npu"):
            reason = "torch_npu is installed, and forking is unproven on NPUs (--preload torch tries it)"
        else:
            preload = plan_preload(config.command, config.preload, has_torch())
            if (reason := preload.exec_reason) is None:
                return preload
        self._say_once(f"starting each rank in a fresh interpreter: {reason}")
        return None

    def _must_exec(self, server: ForkServer) -> bool:
        if server.ready is None:
            if server.lost:
                raise ForkServerLost
            return True
        if server.ready.failed_module in (self._config.preload or ()):
            raise UsageError(f"--preload: {server.ready.exec_reason}.")
        if server.ready.exec_reason:
            self._say_once(f"starting each rank in a fresh interpreter: {server.ready.exec_reason}")
        return not server.ready.can_fork

    def _sweep(self, server: ForkServer, node: NodeContext) -> None:
        """Kill what an attempt has left: data-loader workers hold device memory."""
        ranks = self._attempt.supervisor.ranks if self._attempt else []
        given_up = [rank.who.pid for rank in ranks if rank.rank_exit and rank.rank_exit.is_unreaped]
        ready = [pid for standby in node.standbys.values() for pid in standby.pids()]
        helpers = () if server.lost else (server.pid, node.nodes.helper_pid, *ready)
        kept = (*given_up, *self._keepers.pids(), *helpers)
        survivors = kill_all(
            lambda: [process for process in self._own_processes() if process.pid not in kept]
        )
        deadline = ReapDeadline()
        while (survivors := list(filter(is_alive, survivors))) and not (
            self._interrupt or deadline.has_passed()
        ):
            self._loop.run_until(bool, 0.1)
        self._unreaped |= {process.pid for process in survivors if not self._interrupt}

    def _own_processes(self) -> list[psutil.Process]:
        everyone = descendants(os.getpid())  # first, or a child that a foreign one starts now would be ours
        roots = self._foreign_processes | self._notifier.processes
        foreign = roots | {p for root in roots for p in descendants(root.pid)}
        return [process for process in everyone if process not in foreign]

    def _end_fork_server(self, kept: Collection[int] = ()) -> None:
        if self._server:
            kill_all(lambda: [process for process in self._own_processes() if process.pid not in kept])
            self._server.close()
            self._server = None
            reap_children()

    def _on_signals(self) -> None:
        for number in self._signals.read():
            if number == signal.SIGCHLD:
                reap_children()  # as PID 1 of a container, we are sent every orphan
            else:
                self._on_signal(number, True)

    def _on_signal(self, number: int, to_launcher: bool) -> None:
        action = self._advance(Signal(number, time.monotonic(), to_launcher))
        if self._attempt is None:
            return
        if action == "pass on":
            self._attempt.pass_on(number)
        elif action == "stop":
            if number == signal.SIGINT:
                self._say("stopping the ranks; Ctrl-C again kills them")
            self._attempt.stop(number)
        elif action == "kill":
            self._attempt.supervisor.kill()

    def _advance(self, event: Event) -> Action:
        self._state, action = next_state(self._state, event)
        return action

    def _report(self, decision: Decision, logs: LogFolder) -> None:
        text = decision.text
        if logs.is_kept and decision.report:
            try:
                for path in (logs.file(self._restarts, FAILURE_FILE), logs.root / FAILURE_FILE):
                    unless_stalled(partial(failure_report.save, decision.report, path))
                text += f"\nthis report is in {logs.root / FAILURE_FILE}"
            except OSError as error:
                text += f"\nthis report could not be saved: {error}"
        self._say(text)

    def _say(self, text: str) -> None:
        self._consoles[2].say(text)

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _flight_recorder_on(node: NodeContext) -> dict[str, str]:
    """Blame needs torch's record of collectives, which is off by default under HCCL and before torch 2.7."""
    if node.devices[0].startswith("npu"):
        return {"TORCH_HCCL_TRACE_BUFFER_SIZE": "2000"}
    if node.devices[0].startswith("cuda") and has_torch():
        from importlib.metadata import distributions  # slow

        if any(each.version.startswith("2.6.") for each in distributions(name="torch")):
            return {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
    return {}
