"""The static and c10d backends, in torch's TCP or file store.

torch's own handlers for these would not do: one counts arrivals, so that a launcher that comes twice wrecks the
job. The other lets a spare take a healthy node's place, and forgets every node after a pause.
"""

import json
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from hf_spawn._rendezvous.backends.base import PROTOCOL, Unfit, open_ranks_store
from hf_spawn._rendezvous.backends.wait_list import Outcome, WaitList, close, first_open, outcome_of, within
from hf_spawn._rendezvous.base import (
    JobAlreadyOver,
    RendezvousConfig,
    RendezvousFailed,
    RendezvousResult,
    Standing,
)
from hf_spawn._rendezvous.clock import LAST_READER_WAIT_S, TICK_S, AwakeClock, StallGuard, looks
from hf_spawn._rendezvous.round_store import RoundStore
from hf_spawn._rendezvous.spares import Candidate

_C10D_PORT = 29400  # torch's
_REMINDER_S = 15.0
_HEALTH_KEEPS_S = 300.0


class C10dBackend:
    """`is_fit(again)` asks the launcher for a new health check, or whether that has ended. It may raise Unfit."""

    def __init__(
        self,
        config: RendezvousConfig,
        ranks: int,
        guard: StallGuard,
        say: Callable[[str], None],
        is_fit: Callable[[bool], bool],
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._guard = guard
        self._say = say
        self._is_fit = is_fit
        self._static = config.backend == "static"
        self._port = _C10D_PORT if config.port is None else config.port
        self._clock = AwakeClock()
        self._store: Any = None
        self._ranks_store: Any = None
        self._hosts_store = False
        self._address = ""  # for the ranks, if we become node 0
        self._last_place: tuple[int, int] | None = None  # the wait list's number, and our node rank
        self._waited_s = 0.0
        self._reminded = False

    @property
    def must_stay(self) -> bool:
        return self._hosts_store and not self._static  # a static job's new node 0 needs the port

    def open(self) -> None:
        from torch.distributed import FileStore
        from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname

        config = self._config
        self._address = (config.host if self._static else config.local_addr) or socket.getfqdn()
        if config.has_file_store:
            self._use(FileStore(config.endpoint, -1))
            return
        is_host = config.node_rank == 0 if self._static else config.is_host
        if is_host or (is_host is None and _matches_machine_hostname(config.host or "")):
            try:
                self._use_tcp_store(is_master=True)
                self._hosts_store = True
            except RuntimeError:
                if is_host:  # else we only guessed, and another launcher on this machine came first
                    raise

    def join(self, standing: Standing) -> tuple[RendezvousResult, RoundStore]:
        from torch.distributed import DistError

        self._waited_s, self._reminded = 0.0, False
        while True:
            if self._store is None:
                self._connect()
            try:
                return self._wait_for_place(standing)
            except DistError:
                if not self._static or self._hosts_store:
                    raise
                self._store = self._last_place = None  # node 0 may be started again

    def tick(self, round_store: RoundStore) -> None:
        self._store.add("pulse", 1)

    def end_job(self, round_store: RoundStore) -> None:
        assert self._last_place
        number = self._last_place[0] + 1
        close(self._store, number, Outcome())
        self._store.add("over", 1)
        tickets = sum(self._store.add(f"lobby/{each}/tickets", 0) for each in (number - 1, number))
        if self._hosts_store and tickets > round_store.nodes:
            time.sleep(3 * TICK_S)  # for the spares to hear of it

    def serve_others(self) -> None:
        pulse, pulse_at = self._store.add("pulse", 0), 0.0
        for now in looks(float("inf")):
            if self._store.add("over", 0):
                time.sleep(LAST_READER_WAIT_S)
                break
            if (newest := self._store.add("pulse", 0)) != pulse:
                pulse, pulse_at = newest, now
            elif now - pulse_at > (self._config.lost_after_s if pulse else self._config.timeout_s):
                break

    def _use(self, store: Any) -> None:
        self._store = within(store, f"{PROTOCOL}/{self._config.run_id}")

    def _use_tcp_store(self, is_master: bool) -> None:
        from torch.distributed import TCPStore

        timeout = timedelta(seconds=self._config.read_timeout_s)
        host = self._config.host or ""
        self._use(TCPStore(host, self._port, is_master=is_master, timeout=timeout, wait_for_workers=False))

    def _connect(self) -> None:
        """torch's client would sleep for longer and longer between its tries."""
        config = self._config
        limit_s = config.timeout_s if self._static else min(config.timeout_s, config.read_timeout_s)
        while True:
            began = time.monotonic()
            try:
                socket.create_connection((config.host, self._port), 10 * TICK_S).close()
                return self._use_tcp_store(is_master=False)
            except (OSError, RuntimeError) as error:
                problem = f"no store answers there ({str(error).splitlines()[0]})"
            time.sleep(TICK_S / 2)
            self._count_wait(min(time.monotonic() - began, 11 * TICK_S), limit_s, problem)

    def _count_wait(self, seconds: float, limit_s: float, problem: str) -> None:
        self._waited_s += seconds
        if self._waited_s > limit_s:
            raise RendezvousFailed(f"after {limit_s:g} s, {problem}")
        if self._waited_s > _REMINDER_S and not self._reminded:
            self._reminded = True
            config = self._config
            self._say(f"still waiting for {config.min_nodes} nodes to meet at {config.endpoint}: {problem}")

    def _wait_for_place(self, standing: Standing) -> tuple[RendezvousResult, RoundStore]:
        config = self._config
        with self._guard.limit(config.lost_after_s):
            number = self._last_place[0] + 1 if self._last_place else first_open(self._store)
        passed_over = False
        while True:
            last = self._last_place[1] if self._last_place and self._last_place[0] == number - 1 else None
            fixed = config.node_rank if self._static else None
            me = Candidate(
                0,
                socket.gethostname(),
                self._ranks,
                standing.restarts,
                self._hosts_store,
                fixed,
                last,
                standing.name,
                list(standing.shunned),
                standing.memory,
            )
            with self._guard.limit(config.lost_after_s):
                wait_list = WaitList(self._store, number, me, config, self._clock)
                is_spare = self._knock(wait_list) or passed_over
            outcome = self._wait_in(wait_list, number, is_spare)
            if not outcome.nodes:
                if self._hosts_store:  # the others have yet to read the last verdict
                    time.sleep(LAST_READER_WAIT_S)
                raise (
                    RendezvousFailed("another node has ended the job") if last is not None else JobAlreadyOver
                )
            with self._guard.limit(2 * config.lost_after_s):
                if found := self._take_place(number, outcome, wait_list.me.ticket):
                    return found
            number, passed_over = number + 1, True

    def _wait_in(self, wait_list: WaitList, number: int, is_spare: bool) -> Outcome:
        config, answered, heard = self._config, "", ""
        checked_at = -_HEALTH_KEEPS_S if is_spare else self._clock()
        while True:
            began = self._clock()
            with self._guard.limit(config.lost_after_s):
                lease = wait_list.look(answered)
                self._store.add("pulse", 1)
                if outcome := outcome_of(self._store, number):
                    return outcome
                if self._static and not is_spare and (host := wait_list.duplicate_rank()):
                    wait_list.leave()
                    raise RendezvousFailed(
                        f"two launchers have --node-rank {config.node_rank}, and the one on host {host} came "
                        "first. Give each node its own."
                    )
                again = lease.roll_call not in ("", heard) and began - checked_at >= _HEALTH_KEEPS_S
                heard, checked_at = lease.roll_call or heard, began if again else checked_at
                try:
                    if self._is_fit(again) and answered != heard:
                        answered = heard
                        continue
                except Unfit:
                    wait_list.leave()
                    raise
            time.sleep(TICK_S if lease.blocked else min(0.05 + config.max_nodes / 1000, TICK_S))
            if lease.problem:
                self._count_wait(self._clock() - began, config.timeout_s, lease.problem)

    def _knock(self, wait_list: WaitList) -> bool:
        """If a round is running without us, ask to be let in, or say that we wait. True in both cases."""
        before, config = wait_list.before, self._config
        keys = within(self._store, before.round_id)
        if not before.nodes or wait_list.me.last_node_rank is not None or keys.check(["verdict"]):
            return False
        if before.nodes < config.max_nodes:
            RoundStore(keys, before.nodes, before.nodes, config.lost_after_s).announce("regroup")
        elif self._static:
            self._say(f"waiting as a spare: the job already has a node with --node-rank {config.node_rank}")
        else:
            self._say(f"waiting as a spare: the job already has its {before.nodes} nodes")
        return True

    def _take_place(
        self, number: int, outcome: Outcome, ticket: int
    ) -> tuple[RendezvousResult, RoundStore] | None:
        """None where there is no place for us, or node 0 was lost before it could open the ranks' store."""
        config, keys = self._config, within(self._store, outcome.round_id)
        if not keys.check([f"place/{ticket}"]):
            return None
        node, first_rank = json.loads(keys.get(f"place/{ticket}"))
        self._last_place, self._ranks_store = (number, node), None
        if node == 0:
            if not self._static or number:
                self._ranks_store = open_ranks_store()
            port = self._port if self._ranks_store is None else self._ranks_store.port
            keys.set("master", json.dumps([self._address, port]))
        if not any(keys.check(["master"]) for _ in looks(config.lost_after_s)):
            return None
        address, port = json.loads(keys.get("master"))
        sizes = (outcome.nodes, first_rank, outcome.world_size)
        place = RendezvousResult(
            node,
            *sizes,
            outcome.restarts,
            address,
            port,
            outcome.round_id,
            memory=outcome.memory,
            kept=outcome.kept,
        )
        return place, RoundStore(keys, node, outcome.nodes, config.lost_after_s)
