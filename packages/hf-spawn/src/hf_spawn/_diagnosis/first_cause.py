"""From what every node saw to one answer. Pure, so that all nodes of a job agree."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from hf_spawn._diagnosis.hang import Finding, examine, is_waiting
from hf_spawn._diagnosis.peer_errors import complaint
from hf_spawn._diagnosis.stacks import name_all
from hf_spawn._protocol.contract import SUSPENDED
from hf_spawn._protocol.results import NodeResult, RankExit, StackSample

# Why stack samples are taken after a peer error. A node that only hears of it gives the first.
TIMED_OUT = "a collective timed out"
LOST_CONTACT = "ranks lost contact with each other"

_CLOCK_SKEW_S = 1.0


@dataclass(frozen=True)
class Verdict:
    state: Literal["succeeded", "stopped", "suspended", "regrouping", "failed"]
    first_cause: RankExit | None = None
    others: list[RankExit] = field(default_factory=list)  # every other rank that ended badly
    samples: list[StackSample] = field(default_factory=list)
    suspects: list[int] = field(default_factory=list)  # where no rank is blamed
    stopped_by: str = ""  # the signal or request after which all ranks exited 0


def judge(results: Sequence[NodeResult]) -> Verdict:
    exits = sorted((rank_exit for result in results for rank_exit in result.exits), key=lambda e: e.time)
    bad = [rank_exit for rank_exit in exits if rank_exit.status != 0]
    samples = [sample for result in results for sample in result.snapshots]
    causes = [rank_exit for rank_exit in bad if not rank_exit.echo and not rank_exit.after_stop]
    echoes = [rank_exit for rank_exit in bad if rank_exit.echo and not rank_exit.after_stop]

    def failed(cause: RankExit, suspects: Sequence[StackSample] = ()) -> Verdict:
        others = [e for e in bad if e.who and e.who != cause.who]
        shown = [s for s in samples if s.stack.frames or not s.activity.victim]
        is_stuck = cause.kind == "hang" or cause not in exits
        return Verdict("failed", cause, others, shown if is_stuck else [], [s.who.rank for s in suspects])

    if diverged := [each for each in exits if each.kind == "divergence"]:
        step = min(each.step or 0 for each in diverged)
        earliest = [each for each in diverged if (each.step or 0) == step]
        bad = [each for each in bad if each.kind != "divergence"]
        if len(earliest) > 1:  # as where the loss is a mean over the ranks
            names = name_all(each.who.rank for each in earliest if each.who)
            return failed(replace(earliest[0], who=None, message=f"{names} {earliest[0].message}"))
        return failed(earliest[0])
    # An exit without a rank is timed when we noticed it, so a rank's own account comes before it.
    if cause := min(causes, key=lambda rank_exit: rank_exit.who is None, default=None):
        if cause.status == SUSPENDED:
            return Verdict("suspended", None, [e for e in bad if e.who and e.status != SUSPENDED])
        return failed(cause)
    reasons = [result.hang for result in results if result.hang]
    stall = next((reason for reason in reasons if reason not in (TIMED_OUT, LOST_CONTACT)), "")
    reason = stall or next(iter(reasons), "")
    if stall:  # the node that saw it first has stopped its ranks, and that is what the others' ranks met
        echoes = []
    if not (reason and samples) and any(result.regrouping for result in results):
        return Verdict("regrouping")
    if not (reason and samples) and not echoes:
        if bad:
            return failed(bad[0])
        stopped_by = next((result.stopped_by for result in results if result.stopped_by), "")
        return Verdict("stopped" if stopped_by else "succeeded", stopped_by=stopped_by)

    finding = examine(samples)
    finished = [rank_exit for rank_exit in exits if rank_exit.status == 0 and not rank_exit.after_stop]
    timed_out = any(complaint(echo.message) == "timeout" for echo in echoes)
    if echoes and not timed_out and not finding.mismatch:
        if cause := _broken_connection(results, echoes, finished, samples):
            return failed(cause)
        first = echoes[0]
        message = f"{LOST_CONTACT}, and none is known to be at fault: {first.message}"
        return failed(replace(first, who=None, message=message, echo=False), finding.suspects)
    if timed_out:
        reason = TIMED_OUT
    elif echoes:
        reason = "a collective failed"
    if finished and not finding.mismatch and all(is_waiting(s) and not s.stack.stopped for s in samples):
        if len(finished) == 1 and not finding.culprit:
            message = f"{reason}; it exited with status 0, and the others still wait in torch.distributed"
            return failed(replace(finished[0], kind="hang", message=message))
        if not finding.culprit:
            gone = name_all(rank_exit.who.rank for rank_exit in finished if rank_exit.who)
            finding = Finding(None, f"{gone} exited with status 0, and the others still wait")
    return failed(_hang(finding, reason, samples), finding.suspects)


def _broken_connection(
    results: Sequence[NodeResult],
    echoes: Sequence[RankExit],
    finished: Sequence[RankExit],
    samples: Sequence[StackSample],
) -> RankExit | None:
    """Who closed a connection, where no rank has failed of its own."""
    if len(finished) == 1:
        return replace(finished[0], message="exited with status 0 while other ranks still needed it")
    if finished:
        return echoes[0] if len(echoes) == 1 and len(samples) <= 1 else None  # it alone went on
    if len(gone := [s for s in samples if s.activity.left and not s.activity.victim]) == 1:
        return _hang(Finding(gone[0], "it has destroyed its process group"), "a collective failed", samples)
    if gone:
        return None
    if len(results) > 1 and (cause := _cut_off_node(results, echoes)):
        return cause
    # Had the peer been at fault, it would have died or left.
    return (
        echoes[0]
        if len(echoes) == 1 and not any(s.activity.victim for s in samples if s.who != echoes[0].who)
        else None
    )


def _cut_off_node(results: Sequence[NodeResult], echoes: Sequence[RankExit]) -> RankExit | None:
    """The one node whose ranks all lost their peers, where the others only found those ranks gone."""
    found = []
    for own in (result.exits for result in results if result.exits):
        if not all(rank_exit.echo and not rank_exit.after_stop for rank_exit in own):
            continue
        ranks = {rank_exit.who.rank for rank_exit in own if rank_exit.who}
        first = min(own, key=lambda rank_exit: rank_exit.time)
        by_network = any(complaint(rank_exit.message) == "network" for rank_exit in own)
        if all(
            echo.time > first.time + _CLOCK_SKEW_S or (by_network and complaint(echo.message) == "gone")
            for echo in echoes
            if echo.who and echo.who.rank not in ranks
        ):
            message = f"{first.message}\nevery rank of this node ({name_all(ranks)}) lost its peers: check its network"
            found.append(replace(first, message=message, host=first.who.host if first.who else None))
    return found[0] if len(found) == 1 else None


def _hang(finding: Finding, reason: str, samples: Sequence[StackSample]) -> RankExit:
    message = f"{reason}; {finding.evidence}"
    if (odd := finding.culprit) and odd.activity.error:
        message = f"{odd.activity.error}\nit had not finished cleaning up: {message}"
        return RankExit("exception", odd.who, message, time.time(), traceback=odd.activity.traceback)
    shown = [odd] if odd else finding.suspects[:1]
    stack = "".join(f"  {frame}\n" for sample in shown for frame in sample.stack.frames)
    hosts = {sample.who.host for sample in finding.suspects}
    host = None
    if len(hosts) == 1 and sum(s.who.host in hosts for s in samples) == len(finding.suspects) < len(samples):
        host = hosts.pop()
        message += f", which is every rank of host {host}"
    return RankExit("hang", odd.who if odd else None, message, time.time(), traceback=stack, host=host)
