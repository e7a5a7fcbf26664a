"""Reads torch's record of the collectives that a rank has entered."""

import contextlib
import json
import math
import os
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

_COLLECTIVES_KEPT = 64
# A module, and the function in it that dumps a recorder. All are private, and change between releases.
_RECORDERS = (
    ("torch._C._distributed_c10d", "_dump_fr_trace"),
    ("torch._C._distributed_c10d", "_dump_nccl_trace"),
    ("torch_npu._C._distributed_c10d", "_dump_hccl_trace"),
)
_CHANGED = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _traces(suffix: str = "", *options: bool) -> Iterator[dict[str, Any]]:
    for module, name in _RECORDERS:
        with contextlib.suppress(*_CHANGED):
            data = getattr(sys.modules[module], name + suffix)(*options)
            yield {"entries": [], **(json.loads if suffix else pickle.loads)(data)}


def group_members() -> dict[str, list[int]]:
    """The global ranks of each group that this rank is in, by the group's name."""
    groups = {"0": list(range(int(os.environ["WORLD_SIZE"])))} if "WORLD_SIZE" in os.environ else {}
    with contextlib.suppress(*_CHANGED):
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        for group, name in list(world.pg_names.items()):
            ranks = world.pg_group_ranks[group]
            groups[name] = sorted(ranks, key=ranks.get)
    return groups


def has_left() -> bool:
    """Whether this rank has made collective calls, and has since destroyed its process group."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return bool(
        is_initialized and not is_initialized() and any(trace["entries"] for trace in _traces("_json"))
    )


def pack_ranks(ranks: Sequence[int]) -> str:
    """Most groups are evenly spaced, and every rank reports its own: as lists they would grow as the square."""
    ordered = sorted(ranks)
    step = ordered[1] - ordered[0] if len(ordered) > 1 else 1
    if ordered == list(range(ordered[0], ordered[-1] + 1, step)):
        return f"{ordered[0]}:{ordered[-1] + 1}:{step}"
    return ",".join(map(str, ordered))


def unpack_ranks(text: str) -> Sequence[int]:
    return range(*map(int, text.split(":"))) if ":" in text else [int(rank) for rank in text.split(",")]


def recent_calls() -> tuple[list[dict[str, Any]], list[tuple[str, int]]]:
    """The last collectives of each group, oldest first, and each unfinished send or receive with its peer."""
    members = group_members()
    packed = {name: pack_ranks(ranks) for name, ranks in members.items()}
    groups: dict[tuple[str, str], list[tuple[int, dict[str, Any]]]] = {}
    transfers = []
    for entry in (entry for trace in _traces("_json") for entry in trace["entries"]):
        with contextlib.suppress(*_CHANGED):
            group = entry["process_group"][0]
            backend, _, name = entry["profiling_name"].partition(":")
            finished = entry["retired"] or entry["state"] == "completed"
            if entry["is_p2p"]:
                if not finished and (match := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", name)):
                    transfers.append((match[1], members[group][int(match[2])]))
                continue
            call = {
                "group": group,
                "backend": backend,  # a group's backends count their collectives apart
                "members": packed.get(group),
                "number": entry["collective_seq_id"],
                "name": name,
                "inputs": f"{entry['input_dtypes']} {entry['input_sizes']}".replace("'", ""),
                "elements": sum(map(math.prod, entry["input_sizes"])),
                "finished": finished,
            }
            calls = groups.setdefault((group, backend), [])
            if calls and calls[-1][1]["number"] > call["number"]:  # destroyed, and made again
                calls.clear()
            calls.append((entry["time_created_ns"], call))
    kept = [each for calls in groups.values() for each in calls[-_COLLECTIVES_KEPT:]]
    return [call for _, call in sorted(kept, key=lambda each: each[0])], transfers


def dump() -> bytes:
    """This rank's file for `torchfrtrace`. Empty where torch has no recorder.

    gloo leaves the groups' members out of its dump, and the tool cannot read it without them.
    """
    # For the stack of each call, torch first imports its compiler, which takes seconds.
    with_stacks = "torch._inductor.codecache" in sys.modules
    traces = list(_traces("", True, with_stacks))
    if not traces:
        return b""
    # The accelerator's, where there are two. The tool wants a file even of a rank that has made no call.
    trace = max(reversed(traces), key=lambda each: bool(each["entries"]))
    members = group_members()
    config = {name: group for name, group in trace.get("pg_config", {}).items() if name}
    for name, ranks in members.items():
        config.setdefault(name, {"name": name, "desc": "", "ranks": str(ranks)})
    entries = [{"frames": [], **entry} for entry in trace["entries"] if entry["process_group"][0] in config]
    return pickle.dumps({**trace, "pg_config": config, "entries": entries})
