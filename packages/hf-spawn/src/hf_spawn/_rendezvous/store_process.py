"""The store process: it meets the other nodes, and then carries messages between launcher and store."""

import contextlib
import json
import os
import socket
import time
import uuid
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

from hf_spawn._rendezvous.base import JobAlreadyOver, RendezvousConfig, RendezvousFailed, RendezvousResult
from hf_spawn._rendezvous.board import Board, pack, unpack
from hf_spawn._rendezvous.outbox import Outbox
from hf_spawn._rendezvous.waiting import FIRST_LOOK_S, StallGuard, looks
from hf_spawn._rendezvous.waiting import TICK_S as TICK_S

_PROTOCOL = "hf-spawn/2"  # in every key, so that launchers that would misread each other never meet
_JOIN_TIMEOUT_S = 900  # torchrun's
_LAST_READER_WAIT_S = 3.0


def serve(rendezvous: RendezvousConfig, ranks: int, launcher_fd: int) -> None:
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # the ranks get a fresh store in each round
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
        self._ranks = ranks
        self._launcher = launcher
        self._handler: Any = None
        self._ranks_store: Any = None
        self._board: Board | None = None
        self._outbox = Outbox(launcher)
        self._guard = StallGuard()
        self._tick_at = 0.0
        self._look_s = TICK_S
        self._stage = "running"  # then "deciding", on one node "judging", and "decided"

    def run(self) -> None:
        while True:
            wait_s = min(self._look_s, max(self._tick_at - time.monotonic(), 0)) if self._board else None
            request: tuple[str, Any] = self._launcher.recv() if self._launcher.poll(wait_s) else ("", None)
            kind, value = request
            if kind == "join":
                self._stage = "running"
                self._outbox.send("joined", self._try_to_join(value))
            elif self._board and kind == "leave":
                with self._guard.limit(self._rendezvous.lost_after_s + _LAST_READER_WAIT_S):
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
        if board.node == 0:
            if board.nodes < self._rendezvous.max_nodes and self._handler.num_nodes_waiting():
                board.announce("regroup")
            self._outbox.send("summaries", board.summaries(), latest_wins=True)
        elif (view := board.new_view()) is not None:
            self._outbox.send("view", view, latest_wins=True)
        for event in board.news():
            self._outbox.send("news", event)

    def _leave(self, board: Board, job_is_over: bool) -> None:
        if self._stage != "decided":
            board.give_up(board.node, "left the job")
        elif job_is_over:
            if board.node == 0:
                self._handler.shutdown()
            board.sign_off()
            # The store may be ours, and must stay until the others have read the verdict.
            any(board.all_signed_off() for _ in looks(_LAST_READER_WAIT_S))

    def _try_to_join(self, restarts: int) -> RendezvousResult | Exception:
        from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

        self._board = None
        try:
            return self._join(restarts)
        except RendezvousGracefulExitError:
            return JobAlreadyOver()
        except Exception as error:  # noqa: BLE001  # each backend has errors of its own
            reason = str(error.__cause__ or error).partition("\n")[0]
            return RendezvousFailed(f"{type(error).__name__}: {reason}".rstrip(": "))

    def _join(self, restarts: int) -> RendezvousResult:
        from torch.distributed import PrefixStore, TCPStore

        rendezvous = self._rendezvous
        timeout_s = int(
            rendezvous.settings.get("timeout", rendezvous.settings.get("join_timeout", _JOIN_TIMEOUT_S))
        )
        self._handler = self._handler or self._make_handler(timeout_s)
        found = self._handler.next_rendezvous()
        node, nodes, address = found.rank, found.world_size, found.bootstrap_store_info
        static = rendezvous.backend == "static"
        # The static backend has no rounds: every node's arrival is counted to tell them apart.
        number = (found.store.add(f"{_PROTOCOL}/arrivals", 1) - 1) // nodes if static else 0
        store: Any = PrefixStore(f"{_PROTOCOL}/{number}", found.store)

        member = {"host": socket.gethostname(), "ranks": self._ranks, "restarts": restarts}
        if node == 0 and static and number == 0:
            member["port"] = address.master_port
        elif node == 0:  # keys left by the last attempt would send ranks to dead addresses
            self._ranks_store = TCPStore(address.master_addr, 0, is_master=True, wait_for_workers=False)
            member["port"] = self._ranks_store.port
        if store.add(f"claim/{node}", 1) > 1:
            raise ValueError(f"two launchers have --node-rank {node}")
        store.set(f"member/{node}", pack(member))
        if node == 0:
            keys = [f"member/{each}" for each in range(nodes)]
            store.wait(keys, timedelta(seconds=timeout_s))
            members = [unpack(data) for data in store.multi_get(keys)]
            counts = [each["ranks"] for each in members]
            restarts = max(each["restarts"] for each in members)
            common = [sum(counts), restarts, address.master_addr, member["port"], uuid.uuid4().hex]
            for each in range(nodes):
                store.set(f"place/{each}", pack([each, nodes, sum(counts[:each]), *common]))
        store.wait([f"place/{node}"], timedelta(seconds=timeout_s))
        self._board = Board(store, node, nodes, rendezvous.lost_after_s)
        return RendezvousResult(*unpack(store.get(f"place/{node}")))

    def _make_handler(self, timeout_s: int) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousParameters
        from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

        rendezvous = self._rendezvous
        settings = {"timeout": timeout_s, **rendezvous.settings, "rank": rendezvous.node_rank}
        return get_rendezvous_handler(
            RendezvousParameters(
                rendezvous.backend,
                rendezvous.endpoint,
                rendezvous.run_id,
                rendezvous.min_nodes,
                rendezvous.max_nodes,
                rendezvous.local_addr,
                **settings,
            )
        )
