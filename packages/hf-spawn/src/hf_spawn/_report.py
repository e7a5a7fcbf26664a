"""A failed attempt, as text for people and as JSON for programs."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from hf_spawn._kernel import signal_name
from hf_spawn._outcome import Ending, Identity
from hf_spawn._stacks import format_groups, group_equal, name_all
from hf_spawn._verdict import Verdict

FORMAT_VERSION = 1
_LONGEST_SUMMARY = 300
_MOST_OTHER_FAILURES = 5


def headline(ending: Ending) -> str:
    message = ending.message.partition("\n")[0]
    if ending.kind == "exception":
        message = f"raised {message[:_LONGEST_SUMMARY]}"
    elif ending.kind == "hang":
        message = f"hung: {message}"
    if (who := ending.who) is None:
        return f"the job {message}" if ending.kind == "hang" else message
    return f"rank {who.rank} (host {who.host}, device {who.device}, pid {who.pid}) {message}"


def to_text(verdict: Verdict, cause: Ending) -> str:
    lines = [f"first cause: {headline(cause)}"]
    if verdict.snapshots:
        lines.append(format_groups({snapshot.who.rank: snapshot.stack for snapshot in verdict.snapshots}))
    if cause.traceback and cause.kind != "hang":
        lines.append(cause.traceback.rstrip())
    return "\n".join([*lines, *aftermath(verdict)])


def aftermath(verdict: Verdict) -> list[str]:
    """One line for each way in which the other ranks ended."""
    echoes, stopped, failures = _sort_others(verdict)
    same_way: dict[str, list[Ending]] = {}
    for ending in failures:
        same_way.setdefault(ending.message.partition("\n")[0][:_LONGEST_SUMMARY], []).append(ending)
    groups = list(same_way.items())
    lines = [f"{name_all(_ranks(each))} also failed: {how}" for how, each in groups[:_MOST_OTHER_FAILURES]]
    if rest := [ending for _, each in groups[_MOST_OTHER_FAILURES:] for ending in each]:
        lines.append(f"{name_all(_ranks(rest))} also failed in other ways")
    if echoes:
        lines.append(f"{name_all(_ranks(echoes))} failed in a collective as a result")
    if stopped:
        lines.append(f"{name_all(_ranks(stopped))} stopped by hf-spawn")
    return lines


def _sort_others(verdict: Verdict) -> tuple[list[Ending], list[Ending], list[Ending]]:
    echoes = [ending for ending in verdict.others if ending.echo]
    rest = [ending for ending in verdict.others if not ending.echo]
    stopped = [ending for ending in rest if ending.after_stop and ending.kind != "exception"]
    return echoes, stopped, [ending for ending in rest if ending not in stopped]


def _ranks(endings: list[Ending]) -> list[int]:
    return sorted(ending.who.rank for ending in endings if ending.who)


def _ending_to_json(ending: Ending) -> dict[str, Any]:
    nobody = {**dict.fromkeys(field.name for field in fields(Identity)), "host": ending.host}
    by_signal = ending.status is not None and ending.status < 0
    return {
        "kind": ending.kind,
        **(asdict(ending.who) if ending.who else nobody),
        "message": ending.message,
        "traceback": ending.traceback,
        "exit_code": None if by_signal else ending.status,
        "signal": signal_name(-ending.status) if ending.status and by_signal else None,
        "time": ending.time,
    }


def to_json(verdict: Verdict, cause: Ending, attempt: int) -> dict[str, Any]:
    echoes, stopped, failures = _sort_others(verdict)
    stacks = group_equal({snapshot.who.rank: snapshot.stack for snapshot in verdict.snapshots})
    return {
        "version": FORMAT_VERSION,
        "attempt": attempt,
        "first_cause": _ending_to_json(cause),
        "other_failures": [_ending_to_json(ending) for ending in failures],
        "echoes": [_ending_to_json(ending) for ending in echoes],
        "stopped_ranks": _ranks(stopped),
        "stacks": [{"ranks": ranks, **asdict(stack)} for stack, ranks in stacks.items()],
    }


def save(document: dict[str, Any], path: Path) -> None:
    """Write and rename: nodes may share the folder, and a reader must never see half a file."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_text(json.dumps(document, indent=2) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
