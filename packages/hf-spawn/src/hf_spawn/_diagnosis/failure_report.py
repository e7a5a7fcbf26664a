"""A failed attempt, as text for people and as JSON for programs."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from hf_spawn._diagnosis.first_cause import Verdict
from hf_spawn._diagnosis.stacks import format_groups, groups_to_json, name_all
from hf_spawn._os.signals import signal_name
from hf_spawn._protocol.results import Identity, RankExit

FORMAT_VERSION = 1
_LONGEST_SUMMARY = 300
_MOST_OTHER_FAILURES = 5


def headline(rank_exit: RankExit) -> str:
    message = rank_exit.message.partition("\n")[0]
    if rank_exit.kind == "exception" and rank_exit.who:
        message = f"raised {message[:_LONGEST_SUMMARY]}"
    elif rank_exit.kind == "hang":
        message = f"hung: {message}"
    if (who := rank_exit.who) is None:
        return f"the job {message}" if rank_exit.kind == "hang" else message
    return f"rank {who.rank} (host {who.host}, device {who.device}, pid {who.pid}) {message}"


def to_text(verdict: Verdict, cause: RankExit) -> str:
    lines = [f"first cause: {headline(cause)}"]
    if cause.who and cause.host:  # its whole node is to blame
        lines.append(cause.message.rpartition("\n")[2])
    if verdict.samples:
        lines.append(format_groups({sample.who.rank: sample.stack for sample in verdict.samples}))
    if cause.traceback and cause.kind != "hang":
        lines.append(cause.traceback.rstrip())
    return "\n".join([*lines, *aftermath(verdict)])


def aftermath(verdict: Verdict) -> list[str]:
    """One line for each way in which the other ranks ended."""
    echoes, stopped, failures = _sort_others(verdict)
    same_way: dict[str, list[RankExit]] = {}
    for rank_exit in failures:
        same_way.setdefault(rank_exit.message.partition("\n")[0][:_LONGEST_SUMMARY], []).append(rank_exit)
    groups = list(same_way.items())
    lines = [f"{name_all(_ranks(each))} also failed: {how}" for how, each in groups[:_MOST_OTHER_FAILURES]]
    if rest := [rank_exit for _, each in groups[_MOST_OTHER_FAILURES:] for rank_exit in each]:
        lines.append(f"{name_all(_ranks(rest))} also failed in other ways")
    if echoes:
        lines.append(f"{name_all(_ranks(echoes))} failed in a collective as a result")
    if stopped:
        lines.append(f"{name_all(_ranks(stopped))} stopped by hf-spawn")
    if unreaped := _unreaped(verdict):
        lines.append(
            f"{name_all(unreaped)} could not be reaped, and may be stuck in a driver or a file system"
        )
    return lines


def _unreaped(verdict: Verdict) -> list[int]:
    return _ranks([each for each in (verdict.first_cause, *verdict.others) if each and each.is_unreaped])


def _sort_others(verdict: Verdict) -> tuple[list[RankExit], list[RankExit], list[RankExit]]:
    echoes = [rank_exit for rank_exit in verdict.others if rank_exit.echo]
    rest = [rank_exit for rank_exit in verdict.others if not rank_exit.echo]
    stopped = [rank_exit for rank_exit in rest if rank_exit.after_stop and rank_exit.kind != "exception"]
    return echoes, stopped, [rank_exit for rank_exit in rest if rank_exit not in stopped]


def _ranks(exits: list[RankExit]) -> list[int]:
    return sorted(rank_exit.who.rank for rank_exit in exits if rank_exit.who)


def _exit_to_json(rank_exit: RankExit) -> dict[str, Any]:
    nobody = {**dict.fromkeys(field.name for field in fields(Identity)), "host": rank_exit.host}
    by_signal = rank_exit.status is not None and rank_exit.status < 0
    return {
        "kind": rank_exit.kind,
        **(asdict(rank_exit.who) if rank_exit.who else nobody),
        "message": rank_exit.message,
        "traceback": rank_exit.traceback,
        "exit_code": None if by_signal else rank_exit.status,
        "signal": signal_name(-rank_exit.status) if rank_exit.status and by_signal else None,
        "time": rank_exit.time,
    }


def to_json(verdict: Verdict, cause: RankExit, attempt: int) -> dict[str, Any]:
    echoes, stopped, failures = _sort_others(verdict)
    stacks = groups_to_json({sample.who.rank: sample.stack for sample in verdict.samples})
    return {
        "version": FORMAT_VERSION,
        "attempt": attempt,
        "first_cause": _exit_to_json(cause),
        "other_failures": [_exit_to_json(rank_exit) for rank_exit in failures],
        "echoes": [_exit_to_json(rank_exit) for rank_exit in echoes],
        "stopped_ranks": _ranks(stopped),
        "unreaped_ranks": _unreaped(verdict),
        "suspects": verdict.suspects,
        "stacks": stacks,
    }


def save(document: dict[str, Any], path: Path) -> None:
    """Write and rename: nodes may share the folder, and a reader must never see half a file."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        partial.write_text(json.dumps(document, indent=2) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
