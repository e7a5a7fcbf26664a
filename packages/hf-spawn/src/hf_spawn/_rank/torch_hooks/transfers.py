"""A rank's record of its sends and receives. torch's flight recorder has none for gloo."""

import functools
import linecache
import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import Any

from hf_spawn._protocol.results import ANY_PEER, Transfer

_Call = tuple[str, int]  # "send" or "recv", and the peer's global rank
_counts: Counter[_Call] = Counter()
_recent: deque[tuple[_Call, Callable[[], object]]] = deque(
    maxlen=256
)  # each with a weak reference to its Work
_members: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def record_transfers() -> None:
    """Start the record, if torch.distributed has been imported."""
    group_class = getattr(sys.modules.get("torch._C._distributed_c10d"), "ProcessGroup", None)
    if group_class and not hasattr(group_class.send, "__wrapped__"):
        for name in ("send", "recv", "recv_anysource"):
            setattr(group_class, name, _recorded(getattr(group_class, name), name))


def _recorded(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    operation = name[:4]

    @functools.wraps(method)
    def post_transfer(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = None
        try:
            work = method(group, *args, **kwargs)
            return work
        finally:  # also where the peer has already closed the connection
            known = name == operation and len(args) > 1
            call = (operation, _global_rank(group, args[1]) if known else ANY_PEER)
            _counts[call] += 1
            _recent.append((call, weakref.ref(work) if work is not None else type(None)))

    return post_transfer


def _global_rank(group: Any, group_rank: int) -> int:
    try:
        if group not in _members:
            ranks = sys.modules["torch.distributed.distributed_c10d"]._world.pg_group_ranks[group]
            _members[group] = sorted(ranks, key=ranks.get)
        return _members[group][group_rank]
    except (LookupError, AttributeError, TypeError):  # a group that torch.distributed did not make
        return ANY_PEER


def posted() -> dict[str, int]:
    """How many of each this rank has posted, as in {"send 3": 12}."""
    return {f"{operation} {peer}": count for (operation, peer), count in list(_counts.items())}


def awaited(frame: FrameType) -> Transfer | None:
    """The transfer that a thread waits for, or failed in, given its innermost frame."""
    recent = list(_recent)
    if recent and frame.f_code.co_name == "post_transfer":
        return describe(*frame.f_locals.get("call", recent[-1][0]))
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    wraps_wait = frame.f_code.co_name == "timed_wait"
    if not recent or not (wraps_wait or ".wait(" in line):
        return None
    values = [value for name, value in frame.f_locals.items() if wraps_wait or f"{name}.wait(" in line]
    for call, reference in reversed(recent):
        if (work := reference()) is not None and any(work is value for value in values):
            return describe(*call)
    return None


def describe(operation: str, peer: int) -> Transfer:
    call = (operation, peer)
    steps = [pair for pair in pairwise(each for each, _ in list(_recent)) if pair[1] == call]
    out_of_turn = bool(steps) and steps[-1] not in steps[:-1]
    return Transfer(operation, peer, novelty=2 if _counts[call] <= 1 else int(out_of_turn))
