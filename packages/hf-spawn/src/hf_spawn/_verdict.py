"""From what every node saw to one answer. Pure, so that all nodes of a job agree."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hf_spawn._hang import is_waiting, odd_rank
from hf_spawn._outcome import SUSPENDED, Ending, NodeResult, Snapshot


@dataclass(frozen=True)
class Verdict:
    state: Literal["succeeded", "suspended", "regrouping", "failed"]
    first_cause: Ending | None = None
    others: list[Ending] = field(default_factory=list)  # every other rank that ended badly
    snapshots: list[Snapshot] = field(default_factory=list)


def is_timeout(ending: Ending) -> bool:
    return ending.echo and bool(re.search("timed out|timeout", ending.message, re.IGNORECASE))


def judge(results: Sequence[NodeResult]) -> Verdict:
    endings = sorted((ending for result in results for ending in result.endings), key=lambda e: e.time)
    bad = [ending for ending in endings if ending.status != 0]
    snapshots = [snapshot for result in results for snapshot in result.snapshots]
    causes = [ending for ending in bad if not ending.echo and not ending.after_stop]
    echoes = [ending for ending in bad if ending.echo and not ending.after_stop]

    def failed(cause: Ending) -> Verdict:
        return Verdict("failed", cause, [e for e in bad if e.who and e.who != cause.who], snapshots)

    # An ending without a rank is timed when we noticed it, so a rank's own account comes before it.
    if cause := min(causes, key=lambda ending: ending.who is None, default=None):
        if cause.status == SUSPENDED:
            return Verdict("suspended", None, [e for e in bad if e.who and e.status != SUSPENDED])
        return failed(cause)
    if snapshots and not (echoes and all(map(is_waiting, snapshots))):
        return failed(_hang(snapshots, next(result.hang for result in results if result.hang), endings))
    if any(result.regrouping for result in results):
        return Verdict("regrouping")
    if echoes:
        return failed(_early_leaver(endings, echoes[0]) or echoes[0])
    return failed(bad[0]) if bad else Verdict("succeeded")


def _early_leaver(endings: Sequence[Ending], echo: Ending) -> Ending | None:
    for ending in endings:
        if ending.status == 0 and not ending.after_stop and not is_timeout(echo):
            return replace(ending, message="exited with status 0 while other ranks still needed it")
    return None


def _hang(snapshots: Sequence[Snapshot], reason: str, endings: Sequence[Ending]) -> Ending:
    finished = [ending for ending in endings if ending.status == 0 and not ending.after_stop]
    if finished and all(is_waiting(s) and not s.stack.stopped for s in snapshots):
        message = f"{reason}; it exited with status 0, and the others still wait in torch.distributed"
        return replace(finished[0], kind="hang", message=message)
    odd, evidence = odd_rank(snapshots)
    stack = "".join(f"  {frame}\n" for frame in odd.stack.frames) if odd else ""
    return Ending("hang", odd.who if odd else None, f"{reason}; {evidence}", time.time(), traceback=stack)
