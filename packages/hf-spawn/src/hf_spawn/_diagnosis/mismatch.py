"""Comparing the collectives that the ranks of each group have entered."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hf_spawn._diagnosis.flight_recorder import unpack_ranks
from hf_spawn._diagnosis.stacks import name_all
from hf_spawn._protocol.results import StackSample

# Other collectives may rightly take inputs of a different size on each rank.
_SAME_INPUTS = ("all_reduce", "broadcast", "reduce")

Call = dict[str, Any]


@dataclass(eq=False)
class Group:
    name: str
    members: set[int]
    calls: dict[int, dict[int, Call]] = field(default_factory=lambda: defaultdict(dict))  # by number and rank
    newest: dict[int, int] = field(default_factory=dict)  # each rank's last number
    is_stuck: bool = False  # some rank waits in it, or has failed in it

    def absent(self, number: int) -> frozenset[int]:
        """The members that are not known to have entered this collective."""
        return frozenset(rank for rank in self.members if self.newest.get(rank, -1) < number)


class Groups:
    def __init__(self, samples: Sequence[StackSample]) -> None:
        self._groups: dict[tuple[str, str], dict[str | None, Group]] = defaultdict(dict)
        calls = [(s.who.rank, call) for s in samples for call in s.collectives or ()]
        # A rank that has destroyed its groups no longer knows their members, so the others come first.
        for rank, call in sorted(calls, key=lambda each: not each[1]["members"]):
            group = self.of(rank, call)
            group.members.add(rank)
            group.calls[call["number"]][rank] = call
            group.newest[rank] = max(call["number"], group.newest.get(rank, 0))
        for sample in samples:
            for call in pending_calls(sample):
                self.of(sample.who.rank, call).is_stuck = True

    def of(self, rank: int, call: Call) -> Group:
        """Groups that were split from one parent share a name."""
        namesakes, members = self._groups[call["group"], call["backend"]], call["members"]
        if not members and (known := [group for group in namesakes.values() if rank in group.members]):
            return known[0]
        if members not in namesakes:
            namesakes[members] = Group(call["group"], set(unpack_ranks(members) if members else ()))
        return namesakes[members]

    def __iter__(self) -> Iterator[Group]:
        return (group for namesakes in self._groups.values() for group in namesakes.values())


def pending_calls(sample: StackSample) -> list[Call]:
    calls, activity = sample.collectives or [], sample.activity
    pending = [call for call in calls if not call["finished"]]
    if activity.victim and not activity.transfers:  # a collective that has failed counts as finished
        return pending or calls[-1:]
    return pending


def describe(call: Call) -> str:
    if not call["name"]:
        return f"a collective of {call['inputs']}"
    return f"{call['name']} of {call['inputs']}" if call["name"] in _SAME_INPUTS else str(call["name"])


def _signature(call: Call) -> tuple[object, ...]:
    if call["name"] and call["name"] not in _SAME_INPUTS:
        return (call["name"],)
    return call["name"], call["inputs"].partition("]")[0], call["elements"]  # the shape does not matter


def find_mismatch(groups: Groups, overrun: set[int]) -> tuple[list[int], bool, str] | None:
    """Who made another call than the rest, whether a majority is against them, and the evidence.

    `overrun` are the ranks that gloo aborted for being sent more than they expected. They left no record.
    """
    found = [each for group in groups if (each := _in_group(group, overrun & group.members))]
    if not found:
        return None
    # One rank that goes astray can upset several groups. It is in all of them.
    common = set.intersection(*(set(ranks) for ranks, _, _ in found))
    clear = [each for each in found if each[1]]
    if common and (clear or len(common) == 1):
        return sorted(common), True, (clear or found)[0][2]
    return sorted({rank for ranks, _, _ in found for rank in ranks}), False, found[0][2]


def _in_group(group: Group, overrun: set[int]) -> tuple[list[int], bool, str] | None:
    overrun = overrun if group.is_stuck else set()
    for number, callers in sorted(group.calls.items()):
        sides: dict[object, list[int]] = {}
        for rank, call in callers.items():
            sides.setdefault(_signature(call), []).append(rank)
        is_nameless = not all(call["name"] for call in callers.values())
        if is_nameless and len(sides) > 1 and not _is_odd_size(group, number, list(sides.values())):
            return None
        words = {
            key: f"{name_all(ranks)} called {describe(callers[ranks[0]])}" for key, ranks in sides.items()
        }
        if overrun and len(sides) > 1:
            smallest = min(sides, key=lambda key: callers[sides[key][0]]["elements"])
            if len({call["name"] for call in callers.values()}) > 1:  # no telling which call they made
                return sorted({*callers, *overrun}), False, _where(group, number, list(words.values()))
            sides[smallest] += overrun
            words[smallest] += f" ({name_all(overrun)} too was sent more than it expected)"
        elif overrun and number == max(group.calls):
            sides[None], words[None] = list(overrun), f"{name_all(overrun)} expected less data"
        if len(sides) > 1:
            (most, votes), (_, next_votes) = Counter({key: len(sides[key]) for key in sides}).most_common(2)
            clear = votes > next_votes
            odd = sorted(rank for key, ranks in sides.items() if key != most or not clear for rank in ranks)
            return (
                odd,
                clear,
                _where(group, number, [words[k] for k in sorted(sides, key=lambda k: len(sides[k]))]),
            )
    return None


def _is_odd_size(group: Group, number: int, sides: list[list[int]]) -> bool:
    """A call without a name may be one whose sizes rightly differ, as an all-to-all's do.

    So a difference counts only if it is the group's first, one rank has it, and all are held up just there.
    """
    callers, before = group.calls[number], group.calls.get(number - 1, {})
    return (
        sorted(map(len, sides)) == [1, len(group.members) - 1]
        and not any(call["finished"] for call in callers.values())
        and all(call["finished"] for call in before.values())
    )


def _where(group: Group, number: int, sides: list[str]) -> str:
    return f"at collective {number} of group {group.name}, {' but '.join(sides)}"
