"""Reads torch's record of the collectives that a rank has entered."""

import contextlib
import json
import math
import os
import pickle
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hf_spawn._protocol.results import ANY_PEER, DeviceState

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


class Records(NamedTuple):
    collectives: list[dict[str, Any]]  # the last of each group, oldest first
    transfers: list[tuple[str, int]]  # each unfinished send or receive, with its peer
    device: DeviceState


@dataclass
class _Entry:
    group: str
    backend: str  # a group's backends count their collectives apart
    name: str
    state: str
    raw: dict[str, Any]

    @property
    def place(self) -> tuple[int, int | None]:
        return self.raw["collective_seq_id"], self.raw.get("p2p_seq_id")


def _entries() -> list[_Entry]:
    """NCCL never updates the parts of a batch. They get their state here, from the entry that ends it."""
    entries = []
    parts: dict[tuple[str, str], list[_Entry]] = {}  # of each group: what may turn out to be a batch
    for raw in (raw for trace in _traces("_json") for raw in trace["entries"]):
        with contextlib.suppress(*_CHANGED):
            backend, _, name = raw["profiling_name"].partition(":")  # HCCL names only its batches
            group = raw["process_group"][0].removeprefix("group_name_")
            entry = _Entry(
                group, backend or "hccl", name, "completed" if raw["retired"] else raw["state"], raw
            )
            earlier = parts.pop((group, entry.backend), [])
            if not earlier or earlier[0].place != entry.place:
                earlier = []
            if name.endswith("coalesced") and entry.backend == "nccl":
                for part in earlier:
                    part.state = entry.state
                if name == "coalesced":  # no call of its own: it repeats the last collective's number
                    continue
            elif entry.state == "scheduled":
                if earlier and earlier[0].raw["is_p2p"] != raw["is_p2p"]:
                    earlier = []
                earlier.append(entry)
                parts[group, entry.backend] = earlier
            entries.append(entry)
    return entries


def read() -> Records:
    members = group_members()
    packed = {name: pack_ranks(ranks) for name, ranks in members.items()}
    groups: dict[tuple[str, str], list[tuple[int, dict[str, Any]]]] = {}
    transfers, entries = [], _entries()
    for entry in entries:
        with contextlib.suppress(*_CHANGED):
            raw, finished = entry.raw, entry.state == "completed"
            if raw["is_p2p"] or (entry.backend, entry.name) == ("hccl", "coalesced"):
                if not finished:
                    match = re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", entry.name)
                    transfers.append(
                        (match[1], members[entry.group][int(match[2])]) if match else ("", ANY_PEER)
                    )
                continue
            call = {
                "group": entry.group,
                "backend": entry.backend,
                "members": packed.get(entry.group),
                "number": raw["collective_seq_id"],
                "name": entry.name,
                "inputs": f"{raw['input_dtypes']} {raw['input_sizes']}".replace("'", ""),
                "elements": sum(map(math.prod, raw["input_sizes"])),
                "finished": finished,
            }
            calls = groups.setdefault((entry.group, entry.backend), [])
            if calls and calls[-1][1]["number"] > call["number"]:  # destroyed, and made again
                calls.clear()
            calls.append((raw["time_created_ns"], call))
    kept = [each for calls in groups.values() for each in _around_the_device(calls)]
    states = {entry.state for entry in entries if entry.backend != "gloo"}
    return Records(
        [call for _, call in sorted(kept, key=lambda each: each[0])],
        list(dict.fromkeys(transfers)),
        "started" if "started" in states else "scheduled" if "scheduled" in states else "",
    )


def _around_the_device(calls: list[tuple[int, dict[str, Any]]]) -> list[tuple[int, dict[str, Any]]]:
    """The latest calls, and the first unfinished one, which a host may have left far behind."""
    first = next((at for at, (_, call) in enumerate(calls) if not call["finished"]), len(calls))
    cut = max(len(calls) - _COLLECTIVES_KEPT, 0)
    return calls[max(first - _COLLECTIVES_KEPT // 2, 0) : min(first + 1, cut)] + calls[cut:]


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
