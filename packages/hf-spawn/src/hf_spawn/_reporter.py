"""The rank's side of failure reporting."""

import _thread
import contextlib
import faulthandler
import json
import logging
import os
import re
import sys
import time
import traceback
from typing import Any

from hf_spawn._channel import STACK_SIGNAL, sign, write_note

_log = logging.getLogger("hf_spawn")

_COLLECTIVE_LIBRARY = re.compile(r"gloo|nccl|hccl|c10d|Dist(Network|Store|Backend)Error", re.IGNORECASE)
_PEER_IS_GONE = re.compile(
    r"(closed|reset) by (remote )?peer|connection (was likely )?(closed|refused)|broken pipe|socket closed"
    r"|remote process exit|ncclRemoteError|communicator was aborted|failed to recv|connectFullMesh"
    r"|timed out|timeout",
    re.IGNORECASE,
)
_COLLECTIVES_KEPT = 64


def is_echo(error: BaseException) -> bool:
    """Whether this is how a collective library says that some other rank is dead or late."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return any(
        isinstance(link, RuntimeError)
        and _COLLECTIVE_LIBRARY.search(text := _summary(link))
        and _PEER_IS_GONE.search(text)
        for link in chain
    )


def _summary(error: BaseException) -> str:
    lines = traceback.format_exception_only(type(error), error)
    return "".join(line for line in lines if not line.startswith(" ")).strip()


def exit_status(request: SystemExit) -> int:
    if request.code is None:
        return 0
    return request.code & 0xFF if isinstance(request.code, int) else 1


class Reporter:
    """Sends notes to the supervisor, and makes the process give its stack on a crash or on request."""

    def __init__(self, file_fd: int, bell_fd: int, rank: int) -> None:
        self._fds: tuple[int, int] | None = (file_fd, bell_fd)
        for fd in self._fds:
            os.set_inheritable(fd, False)
        faulthandler.enable(file_fd)
        faulthandler.register(STACK_SIGNAL, file_fd)
        sign(file_fd, rank)
        os.register_at_fork(after_in_child=self._disown)

    @property
    def is_rank(self) -> bool:
        """False in a process that the rank has forked."""
        return self._fds is not None

    def _disown(self) -> None:
        # A data-loader worker's crash is not the rank's own.
        if self._fds:
            faulthandler.unregister(STACK_SIGNAL)
            faulthandler.enable(2)
            self._fds = None

    def _note(self, kind: str, **fields: object) -> None:
        if self._fds:
            write_note(*self._fds, {"kind": kind, "time": time.time(), **fields})

    def warn(self, message: str | None) -> None:
        if message:
            self._note("warning", message=message)

    def exiting(self, request: SystemExit) -> None:
        """Said at once, because the interpreter closes its connections long before it has exited."""
        text = "" if isinstance(request.code, int | None) else str(request.code)
        cause = request.__context__
        self._note("exit", status=exit_status(request), message=text, echo=bool(cause and is_echo(cause)))

    def raised(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(error))
        self._note("exception", status=1, message=_summary(error), traceback=text, echo=is_echo(error))
        if self.is_rank and isinstance(error, Exception) and not is_echo(error):
            _call_exception_hooks(error)

    def serve_collectives(self) -> None:
        """Answer questions about torch's flight recorder, from a thread that `threading` does not list."""
        if self._fds:
            _thread.start_new_thread(self._answer_questions, (self._fds[1],))

    def _answer_questions(self, bell_fd: int) -> None:
        with contextlib.suppress(OSError):
            while os.read(bell_fd, 1):
                self._note("collectives", entries=_recent_collectives())


def _call_exception_hooks(error: Exception) -> None:
    from importlib.metadata import entry_points  # slow, and only a failing rank needs it

    for entry in entry_points(group="hf_spawn.exception_hooks"):
        try:
            entry.load()(error)
        except Exception:  # noqa: BLE001  # a broken hook must not replace the rank's own error
            _log.exception("the exception hook %s failed", entry.value)


def _recent_collectives() -> list[dict[str, Any]]:
    """The last collectives of each group that this rank has entered, where torch records them."""
    c10d = sys.modules.get("torch._C._distributed_c10d")
    groups: dict[str, list[dict[str, Any]]] = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):  # private, and changes
            for entry in json.loads(getattr(c10d, name)()).get("entries", []):
                if not entry["is_p2p"]:
                    group = entry["process_group"][0]
                    groups.setdefault(group, []).append(
                        {
                            "group": group,
                            "number": entry["collective_seq_id"],
                            "name": entry["profiling_name"].partition(":")[2],
                            "inputs": f"{entry['input_dtypes']} {entry['input_sizes']}".replace("'", ""),
                            "finished": entry["retired"],
                        }
                    )
    return [entry for entries in groups.values() for entry in entries[-_COLLECTIVES_KEPT:]]
