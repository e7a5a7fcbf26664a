"""Which nodes are taken for bad, from one failure to the next. Pure, and plain JSON, since all nodes share it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from hf_spawn._history.events import HostVerdict, without_particulars
from hf_spawn._protocol.results import NodeResult, RankExit

_STRIKES = 2
_MOST_BAD = 16
_SCRIPTS_FAULTS = {f"Xid {number}" for number in (13, 31, 43, 45)}  # as after an illegal address
_LONGEST_SIGNATURE = 200


@dataclass(frozen=True)
class Suspect:
    launcher: str  # its name; several may share a host
    host: str
    reason: str = ""
    signature: str = ""  # of its failure. Empty where its device has reported a fault
    strikes: int = 0


@dataclass(frozen=True)
class Retry:
    """A step whose loss was not finite, and that the job has yet to pass."""

    step: int
    is_numbered: bool
    rank: int | None
    suspect: Suspect | None
    needs_spare: bool = False


@dataclass(frozen=True)
class Blame:
    last: Suspect | None = None  # the first cause of the latest failure
    bad: list[Suspect] = field(default_factory=list)  # they get a place only if nobody else can take it
    script_fault: str = ""  # the signature of one that has come on several nodes
    retry: Retry | None = None


@dataclass(frozen=True)
class Ruling:
    blame: Blame
    verdicts: list[HostVerdict] = field(default_factory=list)
    objection: str = ""  # to another restart


def having_reached(blame: Blame, step: int | None) -> Blame:
    """After an attempt that took this step without diverging."""
    return replace(blame, retry=None) if blame.retry and (step or 0) > blame.retry.step else blame


def rule(blame: Blame, cause: RankExit, results: Sequence[NodeResult], is_alone: bool) -> Ruling:
    """After a failure. A job that `is_alone` can have no spare."""
    node, signature, retry = _node_of(cause, results), _signature(cause), blame.retry
    last, bad, verdicts = None, list(blame.bad), []
    script_fault = signature if signature == blame.script_fault else ""
    if node:
        is_again = blame.last and blame.last.launcher == node.launcher
        strikes = blame.last.strikes + 1 if blame.last and is_again else 1
        last = Suspect(node.launcher, node.host, "was the first cause twice running", signature, strikes)
        if cleared := [
            each for each in bad if each.signature == signature and each.launcher != node.launcher
        ]:
            script_fault, bad = signature, [each for each in bad if each not in cleared]
            why = f"the same fault has come on host {node.host}, so it is the script's or the data's"
            verdicts += [HostVerdict(each.host, "cleared", f"is cleared: {why}") for each in cleared]
    found = [each for result in results if (each := _device_fault(result))]
    objection = ""
    if cause.kind == "divergence":
        retry, objection = _retry(blame.retry, cause, last, is_alone)
        if retry.needs_spare and last:
            found.append(replace(last, reason=f"had a loss that was not finite at step {retry.step}, twice"))
    if last and last.strikes >= _STRIKES and not (script_fault or is_alone):
        found.append(last)
    for each in found:
        if all(each.launcher != other.launcher for other in bad):
            bad.append(each)
            verdicts.append(HostVerdict(each.host, "bad", f"is taken for bad: it {each.reason}"))
    return Ruling(Blame(last, bad[-_MOST_BAD:], script_fault, retry), verdicts, objection)


def _retry(earlier: Retry | None, cause: RankExit, now: Suspect | None, is_alone: bool) -> tuple[Retry, str]:
    step, rank = cause.step or 0, cause.who.rank if cause.who else None
    retry = Retry(step, cause.is_numbered, rank, now)
    if earlier and earlier.needs_spare and cause.step is None:  # see `untried`
        return earlier, _undecided(earlier)
    if not earlier or (earlier.step, earlier.rank) != (step, rank):
        return retry, ""
    if now and earlier.suspect and now.launcher != earlier.suspect.launcher:
        hosts = f"on host {earlier.suspect.host} and then on host {now.host}"
        return retry, f"the loss was not finite at step {step} {hosts}, so the cause is the data or the model"
    if is_alone or not now or earlier.needs_spare:
        return retry, _undecided(retry)
    return replace(retry, needs_spare=True), ""


def untried(retry: Retry) -> RankExit:
    """The end of an attempt that starts no ranks, since no spare has come for the step."""
    host = retry.suspect.host if retry.suspect else None
    return RankExit(
        "divergence", None, f"step {retry.step} needs a spare for rank {retry.rank}", time.time(), host=host
    )


def _undecided(retry: Retry) -> str:
    where = f"host {retry.suspect.host}" if retry.suspect else "a host"
    lacking = "no spare can try it" if retry.suspect else "no one rank had it first"
    return (
        f"the loss was not finite at step {retry.step} twice, and {lacking}. "
        f"The cause is either the hardware of {where}, or the data or the model. "
        f"If step {retry.step - 1} left a weight far too large, go back to an earlier checkpoint"
    )


def on_seating(blame: Blame, kept: Sequence[str], told: Sequence[HostVerdict]) -> list[HostVerdict]:
    """What has become of the bad nodes, of which those that are `kept` have a place. Nothing is `told` twice."""
    verdicts = [
        HostVerdict(each.host, "kept", f"{each.reason}, and no spare can take its place: replace it")
        if each.launcher in kept
        else HostVerdict(each.host, "replaced", f"{each.reason}, and has given its place to a spare")
        for each in blame.bad
    ]
    return [each for each in verdicts if each not in told]


def on_passing(retry: Retry) -> HostVerdict | None:
    """What it means if the step is fine this time."""
    if retry.needs_spare or not retry.suspect:
        return None
    message = f"is a suspect: its loss was not finite at step {retry.step}, and that step was then fine"
    return HostVerdict(retry.suspect.host, "suspect", message)


def _node_of(cause: RankExit, results: Sequence[NodeResult]) -> NodeResult | None:
    """A node that is lost has left by itself."""
    if cause.who:
        rank = cause.who.rank
        return next(
            (each for each in results if each.first_rank <= rank < each.first_rank + each.ranks), None
        )
    on_host = [each for each in results if each.host == cause.host and cause.kind != "lost"]
    return on_host[0] if len(on_host) == 1 else None


def _device_fault(result: NodeResult) -> Suspect | None:
    for each in result.devices:
        faults = [fault for fault in each.faults if fault not in _SCRIPTS_FAULTS]
        if faults and each.kind in ("gpu", "npu"):
            return Suspect(result.launcher, result.host, f"has a fault on {each.device} ({faults[0]})")
    return None


def _signature(cause: RankExit) -> str:
    if cause.kind in ("hang", "divergence"):
        return f"{cause.kind} {cause.step}"
    return without_particulars(cause.message.partition("\n")[0])[:_LONGEST_SIGNATURE]
