"""Picking the rank that the others of a hung job are waiting for."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from hf_spawn._diagnosis.mismatch import Group, Groups, describe, find_mismatch, pending_calls
from hf_spawn._diagnosis.stacks import name_all
from hf_spawn._protocol import contract
from hf_spawn._protocol.results import ANY_PEER, StackSample, Transfer

_WAITS = re.compile(
    r"/torch(_npu)?/distributed/(distributed_c10d|rendezvous|_functional_collectives|elastic/utils/store)\.py"
    r"|/torch_hooks/waits\.py|in post_transfer$"
)
# A rank may wait for its peers here, or be stuck in its own work.
_MAY_WAIT = re.compile(r"/torch(_npu)?/(distributed/|autograd/|nn/parallel/|futures/)|in synchronize$")
_BLOCKING_LIBRARY = re.compile(
    r"/python[\d.]+t?/(socket|selectors|threading|queue|concurrent/futures/_base)\.py"
)
_OPPOSITE = {"send": "recv", "recv": "send"}


@dataclass(frozen=True)
class Finding:
    culprit: StackSample | None
    evidence: str
    suspects: tuple[StackSample, ...] = ()  # where there is no culprit
    mismatch: bool = False  # the collectives themselves show it


@dataclass(frozen=True)
class _Wait:
    """Some ranks wait for others. Ranks in the same collective share one of these."""

    absent: frozenset[int]
    group: Group | None = None
    number: int = 0
    transfer: Transfer | None = None


def odd_rank(samples: Sequence[StackSample]) -> tuple[StackSample | None, str]:
    """The rank to blame and the evidence, or None where nothing proves it."""
    finding = examine(samples)
    return finding.culprit, finding.evidence


def examine(samples: Sequence[StackSample]) -> Finding:
    by_rank = {s.who.rank: s for s in sorted(samples, key=lambda s: s.who.rank)}

    def blame(ranks: Sequence[int], evidence: str, mismatch: bool = False) -> Finding:
        others = f" (so too {name_all(ranks[1:])})" if len(ranks) > 1 else ""
        return Finding(by_rank[ranks[0]], evidence + others, mismatch=mismatch)

    def suspect(ranks: Sequence[int], evidence: str, mismatch: bool = False) -> Finding:
        listed = f"; suspects: {name_all(ranks)}" if ranks else ""
        return Finding(None, evidence + listed, tuple(by_rank[rank] for rank in ranks), mismatch)

    if stopped := [rank for rank, s in by_rank.items() if s.stack.stopped]:
        if len(stopped) == len(by_rank) > 1:
            return suspect([], "every rank was stopped by a signal or a debugger")
        return blame(stopped, "it was stopped by a signal or a debugger")

    groups = Groups(samples)
    failing = [rank for rank, s in by_rank.items() if s.activity.error]
    overrun = {rank for rank, s in by_rank.items() if s.activity.victim == "size" and not s.collectives}
    if found := find_mismatch(groups, overrun):
        ranks, clear, evidence = found
        if not clear and len(both := [rank for rank in ranks if rank in failing]) == 1:
            ranks, clear = both, True
        return (blame if clear else suspect)(ranks, evidence, mismatch=True)

    waits = _waits(by_rank, groups)
    waiting = {rank for rank, s in by_rank.items() if waits[rank] or is_waiting(s)}
    if not waiting:
        if len(by_rank) == 1:
            return blame(list(by_rank), "it is the only rank still running")
        sharers = Counter(s.stack.frames for s in samples)
        rare = [rank for rank, s in by_rank.items() if sharers[s.stack.frames] < max(sharers.values())]
        return suspect(rare, "no rank is seen to wait for another")

    if stuck := _stuck_devices(by_rank):
        if len(ranks := sorted({*stuck, *(by_rank.keys() - waiting)})) > 1:
            return suspect(ranks, "several ranks or their devices keep the others waiting")
        return blame(
            ranks, f"its device never reached {_first_queued(by_rank[ranks[0]])}, which its host has queued"
        )

    needed = frozenset[int]().union(*{wait.absent for each in waits.values() for wait in each})
    all_known = all(waits[rank] for rank in waiting)
    busy = [rank for rank in by_rank if rank not in waiting and (rank in needed or not all_known)]
    # A rank in the backward pass with all its collectives done is in its own work.
    busy = busy or [
        rank
        for rank, s in by_rank.items()
        if rank in needed
        and s.collectives
        and not (pending_calls(s) or s.activity.transfers or s.activity.victim or _in_wait(s))
    ]
    if len(busy) == 1:
        return blame(busy, _why_needed(busy[0], waits))
    if busy:
        return suspect(busy, "several ranks keep the others waiting")

    if len(failing) == 1:
        return blame(failing, "it waits for the others in the clean-up after its own error")
    if astray := _wrong_peer(by_rank, waits) or _wrong_group(waits):
        ranks, evidence = sorted(astray), "; ".join(astray[rank] for rank in sorted(astray))
        return blame(ranks, evidence) if len(ranks) == 1 else suspect(ranks, evidence)
    if circle := _deadlocked(waits):
        return suspect(circle, "the ranks wait for each other")
    return suspect(sorted(needed & by_rank.keys()), "no rank stands out from the others")


def is_waiting(sample: StackSample) -> bool:
    """Whether the rank waits for other ranks, or did until that failed."""
    frames, activity = sample.stack.frames, sample.activity
    if activity.victim or activity.transfers or _in_wait(sample) or (frames and _MAY_WAIT.search(frames[-1])):
        return True
    return any(not entry["finished"] for entry in sample.collectives or ())


def _stuck_devices(by_rank: dict[int, StackSample]) -> list[int]:
    """Ranks whose device has begun none of its queued calls. Only another's start shows that starts are recorded."""
    if not any(sample.activity.device == "started" for sample in by_rank.values()):
        return []
    return [rank for rank, sample in by_rank.items() if sample.activity.device == "scheduled"]


def _first_queued(sample: StackSample) -> str:
    call = next((call for call in pending_calls(sample) if call["backend"] != "gloo"), None)
    if call and not sample.activity.transfers:
        return f"collective {call['number']} of group {call['group']}, {describe(call)}"
    return "the transfers and collectives" if call else "the transfers"


def _in_wait(sample: StackSample) -> bool:
    callers = [frame for frame in sample.stack.frames if not _BLOCKING_LIBRARY.search(frame)]
    return bool(callers and (_WAITS.search(callers[-1]) or contract.is_declared_wait(callers[-1])))


def _waits(by_rank: dict[int, StackSample], groups: Groups) -> dict[int, list[_Wait]]:
    """For each rank, whom it is known to wait for."""

    @cache
    def wait_in(group: Group, number: int) -> _Wait:
        return _Wait(group.absent(number), group, number)

    waits: dict[int, list[_Wait]] = {}
    for rank, sample in by_rank.items():
        activity, pending = sample.activity, pending_calls(sample)
        first = {groups.of(rank, call): call["number"] for call in reversed(pending)}
        waits[rank] = [wait for group, number in first.items() if (wait := wait_in(group, number)).absent]
        waits[rank] += [
            _Wait(frozenset({t.peer}), transfer=t) for t in activity.transfers if t.peer != ANY_PEER
        ]
    return waits


def _in_words(rank: int, transfer: Transfer) -> str:
    return f"rank {rank} waits to {'send to' if transfer.operation == 'send' else 'receive from'} rank {transfer.peer}"


def _why_needed(needed: int, waits: dict[int, list[_Wait]]) -> str:
    for rank, wait in (
        (rank, wait) for rank, each in waits.items() for wait in each if needed in wait.absent
    ):
        if wait.transfer:
            return f"{_in_words(rank, wait.transfer)}, which waits for no one"
        if wait.group:
            entered = wait.group.calls[wait.number]
            where = f"collective {wait.number} of group {wait.group.name}, {describe(entered[rank])}"
            return f"it has not joined {name_all(entered)} in {where}"
    return "others wait in torch.distributed and it does not"


def _wrong_peer(by_rank: dict[int, StackSample], waits: dict[int, list[_Wait]]) -> dict[int, str]:
    """Ranks that wait on one peer while another offers them just that, and who break their habit most."""

    def count(rank: int, operation: str, peer: int) -> int:
        return by_rank[rank].activity.posted.get(f"{operation} {peer}", 0) if rank in by_rank else 0

    offers: dict[tuple[int, str], list[int]] = {}  # who has posted the other half of a rank's send or recv
    for rank, sample in by_rank.items():
        for call, number in sample.activity.posted.items():
            operation, peer = _OPPOSITE[call.split()[0]], int(call.split()[1])
            if number > count(peer, operation, rank) and not count(peer, operation, ANY_PEER):
                offers.setdefault((peer, operation), []).append(rank)

    astray: dict[int, dict[int, str]] = {}
    for rank, transfer in ((rank, w.transfer) for rank, each in waits.items() for w in each if w.transfer):
        others = offers.get((rank, transfer.operation), [])
        unanswered = rank in offers.get((transfer.peer, _OPPOSITE[transfer.operation]), [])
        if others and unanswered and transfer.novelty:
            offer = "a send to it" if transfer.operation == "recv" else "a receive from it"
            evidence = f"{_in_words(rank, transfer)}, while {name_all(others)} posted {offer}"
            astray.setdefault(transfer.novelty, {})[rank] = evidence
    return astray[max(astray)] if astray else {}


def _wrong_group(waits: dict[int, list[_Wait]]) -> dict[int, str]:
    """A rank alone in a collective, whose fellow members all wait for it, and it only, in another."""
    astray = {}
    for rank, wait in ((rank, wait) for rank, each in waits.items() for wait in each):
        alone = wait.group and len(wait.absent) == len(wait.group.members) - 1 > 1
        if (
            wait.group
            and alone
            and all(
                any(other.group and other.absent == {rank} for other in waits.get(member, ()))
                for member in wait.absent
            )
        ):
            astray[rank] = (
                f"rank {rank} is alone in collective {wait.number} of group {wait.group.name}, "
                f"while {name_all(wait.absent)} wait for it in another group"
            )
    return astray


def _deadlocked(waits: dict[int, list[_Wait]]) -> list[int]:
    """The ranks that are left once those for whom nobody waits are taken away, again and again."""
    left = {rank for rank, each in waits.items() if each}
    waiters = Counter(wait.absent for rank in left for wait in waits[rank])
    needs = Counter(rank for absent in waiters for rank in absent)
    free = [rank for rank in left if not needs[rank]]
    while free:
        left.remove(rank := free.pop())
        for wait in waits[rank]:
            waiters[wait.absent] -= 1
            if not waiters[wait.absent]:
                needs.subtract(wait.absent)
                free += [each for each in wait.absent if each in left and not needs[each]]
    return sorted(left)
