"""The store process: it meets the other nodes, and then carries messages between launcher and store."""

import contextlib
import json
import os
import time
from multiprocessing.connection import Connection
from typing import Any

from hf_spawn._rendezvous.backends.base import Meeting, Unfit
from hf_spawn._rendezvous.backends.c10d import C10dMeeting
from hf_spawn._rendezvous.backends.torch_handler import PluginMeeting
from hf_spawn._rendezvous.base import JobAlreadyOver, RendezvousConfig, RendezvousFailed, RendezvousResult
from hf_spawn._rendezvous.clock import FIRST_LOOK_S, LAST_READER_WAIT_S, TICK_S, StallGuard, looks
from hf_spawn._rendezvous.outbox import Outbox
from hf_spawn._rendezvous.round_store import Board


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
        self._meeting: Meeting = (
            C10dMeeting(
                rendezvous, ranks, self._guard, lambda text: self._outbox.send("say", text), self._is_fit
            )
            if rendezvous.backend in ("static", "c10d")
            else PluginMeeting(rendezvous, ranks)
        )
        self._board: Board | None = None
        self._is_checking = False
        self._tick_at = 0.0
        self._look_s = TICK_S
        self._stage = "running"  # then "deciding", on one node "judging", and "decided"

    def run(self) -> None:
        failure = self._try_to_open()  # at once, so that others can connect during this node's health check
        while True:
            wait_s = min(self._look_s, max(self._tick_at - time.monotonic(), 0)) if self._board else None
            request: tuple[str, Any] = self._launcher.recv() if self._launcher.poll(wait_s) else ("", None)
            kind, value = request
            if kind == "unhealthy":
                return self._retire()
            if kind == "join":
                reply = failure or self._try_to_join(value)
                if isinstance(reply, Unfit):
                    return self._retire()
                self._outbox.send("joined", reply)
            elif self._board and kind == "leave":
                with self._guard.limit(self._rendezvous.lost_after_s + 2 * LAST_READER_WAIT_S):
                    return self._leave(self._board, job_is_over=value)
            elif self._board:
                with self._guard.limit(self._rendezvous.lost_after_s):
                    self._serve(self._board, kind, value)

    def _serve(self, board: Board, kind: str, value: Any) -> None:
        self._look_s = min(1.3 * self._look_s, TICK_S)
        if kind == "announce":
            board.announce(value)
        elif kind == "share" and board.node:
            board.share(json.loads(value))
        elif kind == "publish":
            board.publish(json.loads(value))
        elif kind == "result":
            board.hand_in(value)
            self._stage, self._look_s = "deciding", FIRST_LOOK_S
        elif kind == "verdict":
            board.give_verdict(value)
        if time.monotonic() >= self._tick_at:
            self._tick_at = time.monotonic() + TICK_S
            self._tick(board)
        if self._stage in ("deciding", "judging") and (verdict := board.verdict()) is not None:
            self._stage = "decided"
            self._outbox.send("verdict", verdict)
        elif self._stage == "deciding" and (results := board.results_to_judge()):
            self._stage = "judging"
            self._outbox.send("results", results)

    def _tick(self, board: Board) -> None:
        board.beat()
        self._meeting.tick(board)
        if board.node == 0:
            self._outbox.send("summaries", board.summaries(), latest_wins=True)
        elif (view := board.new_view()) is not None:
            self._outbox.send("view", view, latest_wins=True)
        for event in board.news():
            self._outbox.send("news", event)

    def _leave(self, board: Board, job_is_over: bool) -> None:
        if self._stage != "decided" or not job_is_over:
            board.give_up(board.node, "left the job")
            return
        board.sign_off()
        self._meeting.end_job(board)
        # The store may be ours, and must stay until the others have read the verdict.
        any(board.all_signed_off() for _ in looks(LAST_READER_WAIT_S))

    def _retire(self) -> None:
        if self._board:
            with self._guard.limit(self._rendezvous.lost_after_s):
                self._board.give_up(self._board.node, "failed its health check")
        if self._meeting.must_stay:
            self._outbox.send("stays")
            self._meeting.serve_others()

    def _is_fit(self, again: bool) -> bool:
        if again and self._rendezvous.health_check and not self._is_checking:
            self._is_checking = True
            self._outbox.send("check", True)
        while self._launcher.poll():
            kind, _ = self._launcher.recv()
            if kind == "unhealthy":
                raise Unfit
            self._is_checking &= kind != "healthy"
        return not self._is_checking

    def _try_to_open(self) -> RendezvousFailed | None:
        try:
            self._meeting.open()
        except Exception as error:  # noqa: BLE001  # each backend has errors of its own
            return _as_failure(error)
        return None

    def _try_to_join(self, restarts: int) -> RendezvousResult | Exception:
        self._board, self._stage = None, "running"
        try:
            place, self._board = self._meeting.join(restarts)
        except (JobAlreadyOver, RendezvousFailed, Unfit) as error:
            return error
        except Exception as error:  # noqa: BLE001
            return _as_failure(error)
        return place


def _as_failure(error: Exception) -> RendezvousFailed:
    reason = str(error.__cause__ or error).partition("\n")[0]
    return RendezvousFailed(f"{type(error).__name__}: {reason}".rstrip(": "))
