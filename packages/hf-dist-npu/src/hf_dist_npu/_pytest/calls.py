"""Counting each rank's collectives and transfers. One that has no partner would pair with the next test's."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary


class GroupCalls(NamedTuple):
    collectives: int
    transfers: dict[int, int]  # for each global rank: sends to it, less the receives that it has posted


class Calls(NamedTuple):
    groups: dict[tuple[str, tuple[int, ...]], GroupCalls]  # by name and members
    has_failed: bool  # a call has raised, as in a test of a timeout


class CallCounter:
    """In a rank. torch numbers a group's calls, also those made from C++, but counts transfers among them."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self._has_failed = False
        self._left_out: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._transfers: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()  # by rank in the group
        for name in ("send", "recv", "recv_anysource", "monitored_barrier", "_end_coalescing"):
            setattr(dist.ProcessGroup, name, self._leaving_out(getattr(dist.ProcessGroup, name), name))
        dist.Work.wait = self._noting_errors(dist.Work.wait)  # type: ignore[method-assign]

    def take(self) -> Calls:
        from torch.distributed.distributed_c10d import _world as torch_world

        groups: dict[tuple[str, tuple[int, ...]], GroupCalls] = {}
        for group, ranks in torch_world.pg_group_ranks.items():
            if group in torch_world.pg_names:
                members, posted = sorted(ranks, key=ranks.__getitem__), self._transfers.get(group, Counter())
                transfers = {members[place]: count for place, count in posted.items()}
                collectives = _sequence_number(group) - self._left_out.get(group, 0)
                groups[torch_world.pg_names[group], tuple(members)] = GroupCalls(collectives, transfers)
        has_failed, self._has_failed = self._has_failed, False
        return Calls(groups, has_failed)

    def _leaving_out(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted(group: Any, *args: Any, **kwargs: Any) -> Any:
            before = _sequence_number(group)
            try:
                work = method(group, *args, **kwargs)
            finally:
                self._left_out[group] = self._left_out.get(group, 0) + _sequence_number(group) - before
            if name == "send":
                self._transfers.setdefault(group, Counter())[args[1] if args[1:] else kwargs["dstRank"]] += 1
            elif name.startswith("recv"):
                self._transfers.setdefault(group, Counter())[group.rank()] -= 1
            return work

        return counted

    def _noting_errors(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(wait)
        def noted(*args: Any, **kwargs: Any) -> Any:
            try:
                return wait(*args, **kwargs)
            except RuntimeError:
                self._has_failed = True
                raise

        return noted


def _sequence_number(group: Any) -> int:
    with contextlib.suppress(RuntimeError):  # a backend that keeps none
        return int(group._get_sequence_number_for_group())
    return 0


def unmatched(by_rank: Mapping[int, Calls]) -> list[str]:
    """A line for each call that some rank has made and its partners have not."""
    groups: dict[tuple[str, tuple[int, ...]], dict[int, GroupCalls]] = defaultdict(dict)
    for rank, calls in sorted(by_rank.items()):
        for key, each in calls.groups.items():
            groups[key][rank] = each
    lines = []
    for (_, members), seen in groups.items():
        if len(seen) < len(members):  # some have destroyed it
            continue
        where = f"in the group of ranks {list(members)}"
        least = min(each.collectives for each in seen.values())
        if ahead := [rank for rank, each in seen.items() if each.collectives > least]:
            lines.append(f"ranks {ahead} started a collective {where} that the others did not")
        for rank in members:
            if balance := sum(each.transfers.get(rank, 0) for each in seen.values()):
                what = (
                    "a send to rank {} has no receive" if balance > 0 else "a receive on rank {} has no send"
                )
                lines.append(f"{what.format(rank)} {where}")
    return lines
