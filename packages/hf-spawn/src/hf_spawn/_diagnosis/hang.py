"""Picking the rank that the others of a hung job are waiting for."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from hf_spawn._diagnosis.stacks import name_all
from hf_spawn._protocol.results import Snapshot

_WAITING_FRAME = re.compile(r"/torch(_npu)?/(distributed/|autograd/|nn/parallel/)|in synchronize$")
# Other collectives may rightly take inputs of a different size on each rank.
_SAME_INPUTS = ("all_reduce", "broadcast", "reduce")


def odd_rank(snapshots: Sequence[Snapshot]) -> tuple[Snapshot | None, str]:
    """The rank to blame and the evidence, or None where nothing sets one apart."""
    behind, mismatched = _compare_collectives(snapshots)
    sharers = Counter(snapshot.stack.frames for snapshot in snapshots)

    def suspicion(snapshot: Snapshot) -> tuple[bool, bool, bool, bool, int]:
        rank = snapshot.who.rank
        stack = snapshot.stack
        return (
            stack.stopped,
            rank in mismatched,
            not is_waiting(snapshot),
            rank in behind,
            -sharers[stack.frames],
        )

    highest = max(map(suspicion, snapshots))
    suspects = sorted((s for s in snapshots if suspicion(s) == highest), key=lambda s: s.who.rank)
    odd = suspects[0]
    rank = odd.who.rank
    if len(suspects) == len(snapshots) > 1 and not odd.stack.stopped:
        return None, mismatched.get(rank, "no rank stands out from the others")
    if odd.stack.stopped:
        evidence = "it was stopped by a signal or a debugger"
    elif rank in mismatched or rank in behind:
        evidence = mismatched.get(rank) or behind[rank]
    elif len(snapshots) == 1:
        evidence = "it is the only rank still running"
    elif not is_waiting(odd) and any(map(is_waiting, snapshots)):
        evidence = "others wait in torch.distributed and it does not"
    else:
        evidence = "its stack is the rarest"
    if len(suspects) > 1:
        evidence += f" (as suspect: {name_all(s.who.rank for s in suspects[1:])})"
    return odd, evidence


def is_waiting(snapshot: Snapshot) -> bool:
    if snapshot.stack.frames and _WAITING_FRAME.search(snapshot.stack.frames[-1]):
        return True
    return any(not entry["finished"] for entry in snapshot.collectives or ())


def _describe(entry: dict[str, Any]) -> str:
    return f"{entry['name']} of {entry['inputs']}" if entry["name"] in _SAME_INPUTS else str(entry["name"])


def _compare_collectives(snapshots: Sequence[Snapshot]) -> tuple[dict[int, str], dict[int, str]]:
    """From the flight recorder: the ranks that lag in some group, and those that made another call."""
    calls: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))
    for snapshot in snapshots:
        for entry in snapshot.collectives or ():
            calls[entry["group"]][entry["number"]][snapshot.who.rank] = _describe(entry)

    behind: dict[int, str] = {}
    mismatched: dict[int, str] = {}
    for group, by_number in calls.items():
        newest = max(by_number)
        entered = by_number[newest]
        for rank in {rank for callers in by_number.values() for rank in callers} - set(entered):
            call = next(iter(entered.values()))
            behind[rank] = (
                f"it has not joined {name_all(entered)} in collective {newest} of group {group}, {call}"
            )
        for number, callers in sorted(by_number.items()):
            tally = Counter(callers.values()).most_common()
            if len(tally) == 1:
                continue
            sides = " but ".join(
                f"{name_all(rank for rank in callers if callers[rank] == call)} called {call}"
                for call, _ in reversed(tally)
            )
            tied = tally[0][1] == tally[1][1]
            for rank, call in callers.items():
                if tied or call != tally[0][0]:
                    mismatched[rank] = f"at collective {number} of group {group}, {sides}"
            break
    return behind, mismatched
