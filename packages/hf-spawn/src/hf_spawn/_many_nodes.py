"""The launcher's side of a job on several nodes. The agent process talks to torch's store for it."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from hf_spawn import _agent
from hf_spawn._forker import Forker
from hf_spawn._loop import Loop
from hf_spawn._meeting import Meeting
from hf_spawn._nodes import JobAlreadyOver, MeetingFailed, News, Round
from hf_spawn._outcome import Ending, NodeResult
from hf_spawn._template import StartHelper

_LEAVE_WAIT_S = 10.0


class ManyNodes:
    def __init__(self, loop: Loop, meeting: Meeting, ranks: int) -> None:
        self.helper_pid: int | None = None
        self._loop = loop
        self._meeting = meeting
        self._ranks = ranks
        self._agent: Connection | None = None
        self._reply: Round | Exception | None = None
        self._results: dict[int, NodeResult] = {}
        self._on_news: Callable[[News], None] | None = None
        self._early_news: list[News] = []

    def join(self, forker: Forker, restarts: int, cancelled: Callable[[], object]) -> Round | None:
        if self._agent is None:
            self._agent, theirs = Pipe()
            with theirs:
                request = StartHelper(partial(_agent.serve, self._meeting, self._ranks))
                self.helper_pid = forker.start(request, [theirs.fileno()], lambda status: None)
            self._loop.watch(self._agent.fileno(), self._on_readable)
        self._reply = None
        self._send("join", restarts)
        self._loop.run_until(lambda: self._reply or self._agent is None or cancelled())
        if cancelled():
            return None
        if isinstance(self._reply, Round):
            return self._reply
        raise self._reply or MeetingFailed("the connection was lost")

    def listen(self, on_news: Callable[[News], None] | None) -> None:
        self._on_news = on_news
        while on_news and self._early_news:
            on_news(self._early_news.pop(0))

    def announce(self, news: News) -> None:
        self._send("post", {"news": news})

    def exchange(self, result: NodeResult, cancelled: Callable[[], object]) -> list[NodeResult]:
        self._send("post", {"result": result.to_json()})
        nodes = self._reply.nodes if isinstance(self._reply, Round) else 0
        self._loop.run_until(lambda: len(self._results) == nodes or self._agent is None or cancelled())
        results = [self._results[node] for node in sorted(self._results)]
        if len(results) == nodes:
            return results
        if self._agent is None:
            message = f"lost contact with the node that hosts the rendezvous at {self._meeting.endpoint}"
            results.append(NodeResult([Ending("lost", None, message, time.time(), host=self._meeting.host)]))
        own = self._reply.node_rank if isinstance(self._reply, Round) else None
        return results if own in self._results else [result, *results]

    def leave(self, job_is_over: bool) -> None:
        if isinstance(self._reply, Round):
            self._send("leave", job_is_over)
            self._loop.run_until(lambda: self._agent is None, _LEAVE_WAIT_S)
        self._drop_agent()

    def _send(self, *message: object) -> None:
        if self._agent is not None:
            with contextlib.suppress(OSError):  # we are about to read the end of its pipe
                self._agent.send(message)

    def _drop_agent(self) -> None:
        if self._agent is not None:
            self._loop.unwatch(self._agent.fileno())
            self._agent.close()
        self._agent = self.helper_pid = None

    def _on_readable(self) -> None:
        try:
            message = self._agent.recv() if self._agent else None
        except (EOFError, OSError):
            self._drop_agent()
            self._tell("failed")
            return
        if isinstance(message, Round | MeetingFailed | JobAlreadyOver):
            self._reply = message
            self._results.clear()
            self._early_news.clear()
        elif message:
            self._on_post(message)

    def _on_post(self, post: dict[str, Any]) -> None:
        if "news" in post:
            self._tell(post["news"])
        elif (
            post["node"] not in self._results
        ):  # of a node's own result and news of its loss, the first holds
            result = self._results[post["node"]] = NodeResult.from_json(post["result"])
            if any(ending.who is None for ending in result.endings):
                self._tell("failed")

    def _tell(self, news: News) -> None:
        if self._on_news:
            self._on_news(news)
        elif news != "output":
            self._early_news.append(news)
