"""The store process: it meets the other nodes, and then carries messages between launcher and store."""

import contextlib
import json
import os
import time
from multiprocessing.connection import Connection
from typing import Any

from hf_spawn._rendezvous.backends.base import RendezvousBackend, Unfit
from hf_spawn._rendezvous.backends.c10d import C10dBackend
from hf_spawn._rendezvous.backends.torch_handler import TorchHandlerBackend
from hf_spawn._rendezvous.base import (
    JobAlreadyOver,
    RendezvousConfig,
    RendezvousFailed,
    RendezvousResult,
    Standing,
)
from hf_spawn._rendezvous.clock import FIRST_LOOK_S, LAST_READER_WAIT_S, TICK_S, StallGuard, looks
from hf_spawn._rendezvous.outbox import Outbox
from hf_spawn._rendezvous.round_store import RoundStore
from hf_spawn._rendezvous.stages import Reply, Request, Stage, next_state


def serve(rendezvous: RendezvousConfig, ranks: int, launcher_fd: int) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    with open(os.devnull, "wb") as nowhere:  # a lost store makes torch print C++ stacks; we report it
        if "TORCH_DISTRIBUTED_DEBUG" not in os.environ:
            os.dup2(nowhere.fileno(), 2)
    # The launcher takes our exit for the loss of the store, and reports that.
    with Connection(launcher_fd) as launcher, contextlib.suppress(EOFError, OSError, RuntimeError):
        _StoreProcess(rendezvous, ranks, launcher).run()


class _StoreProcess:
    def __init__(self, rendezvous: RendezvousConfig, ranks: int, launcher: Connection) -> None:
        self._rendezvous = rendezvous
        self._launcher = launcher
        self._outbox = Outbox(launcher)
        self._guard = StallGuard()
        self._backend: RendezvousBackend = (
            C10dBackend(rendezvous, ranks, self._guard, lambda text: self._send("say", text), self._is_fit)
            if rendezvous.backend in ("static", "c10d")
            else TorchHandlerBackend(rendezvous, ranks)
        )
        self._round: RoundStore | None = None
        self._tick_at = 0.0
        self._look_s = TICK_S
        self._stage = Stage.JOINING

    def run(self) -> None:
        failure = self._try_to_open()  # at once, so that others can connect during this node's health check
        while True:
            wait_s = min(self._look_s, max(self._tick_at - time.monotonic(), 0)) if self._round else None
            kind, value = self._receive(wait_s)
            if kind == "unhealthy":
                return self._retire()
            if kind == "join":
                reply = failure or self._try_to_join(value)
                if isinstance(reply, Unfit):
                    return self._retire()
                self._send("joined", reply)
            elif self._round and kind == "leave":
                with self._guard.limit(self._rendezvous.lost_after_s + 2 * LAST_READER_WAIT_S):
                    return self._leave(self._round, job_is_over=value)
            elif self._round:
                with self._guard.limit(self._rendezvous.lost_after_s):
                    self._serve(self._round, kind, value)

    def _receive(self, wait_s: float | None = 0) -> tuple[Request | None, Any]:
        if not self._launcher.poll(wait_s):
            return None, None
        kind, value = self._launcher.recv()
        self._stage = next_state(self._stage, kind)
        return kind, value

    def _send(self, kind: Reply, value: object = None) -> None:
        self._stage = next_state(self._stage, kind)
        self._outbox.send(kind, value)

    def _serve(self, store: RoundStore, kind: Request | None, value: Any) -> None:
        self._look_s = min(1.3 * self._look_s, TICK_S)
        if kind == "announce":
            store.announce(value)
        elif kind == "share" and store.node:
            store.share(json.loads(value))
        elif kind == "publish":
            store.publish(json.loads(value))
        elif kind == "result":
            store.hand_in(value)
            self._look_s = FIRST_LOOK_S
        elif kind == "judged":
            store.give_verdict(value)
        if time.monotonic() >= self._tick_at:
            self._tick_at = time.monotonic() + TICK_S
            self._tick(store)
        if self._stage in (Stage.DECIDING, Stage.JUDGING) and (verdict := store.verdict()) is not None:
            self._send("verdict", verdict)
        elif self._stage is Stage.DECIDING and (results := store.results_to_judge()):
            self._send("results", results)

    def _tick(self, store: RoundStore) -> None:
        store.beat()
        self._backend.tick(store)
        if store.node == 0:
            self._send("summaries", store.summaries())
        elif (view := store.new_view()) is not None:
            self._send("view", view)
        for event in store.events():
            self._send("event", event)

    def _leave(self, store: RoundStore, job_is_over: bool) -> None:
        if self._stage is not Stage.DECIDED or not job_is_over:
            store.give_up(store.node, "left the job")
            return
        store.sign_off()
        self._backend.end_job(store)
        # The store may be ours, and must stay until the others have read the verdict.
        any(store.all_signed_off() for _ in looks(LAST_READER_WAIT_S))

    def _retire(self) -> None:
        if self._round:
            with self._guard.limit(self._rendezvous.lost_after_s):
                self._round.give_up(self._round.node, "failed its health check")
        if self._backend.must_stay:
            self._send("stays")
            self._backend.serve_others()

    def _is_fit(self, again: bool) -> bool:
        if again and self._rendezvous.health_check and self._stage is Stage.JOINING:
            self._send("check")
        while kind := self._receive()[0]:
            if kind == "unhealthy":
                raise Unfit
        return self._stage is not Stage.CHECKING

    def _try_to_open(self) -> RendezvousFailed | None:
        try:
            self._backend.open()
        except Exception as error:  # noqa: BLE001  # each backend has errors of its own
            return _as_failure(error)
        return None

    def _try_to_join(self, standing: Standing) -> RendezvousResult | Exception:
        self._round = None
        try:
            place, self._round = self._backend.join(standing)
        except (JobAlreadyOver, RendezvousFailed, Unfit) as error:
            return error
        except Exception as error:  # noqa: BLE001
            return _as_failure(error)
        return place


def _as_failure(error: Exception) -> RendezvousFailed:
    reason = str(error.__cause__ or error).partition("\n")[0]
    return RendezvousFailed(f"{type(error).__name__}: {reason}".rstrip(": "))
