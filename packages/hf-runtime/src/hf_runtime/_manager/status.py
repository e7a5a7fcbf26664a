"""`hf-runtime status` and `hf-runtime suspend`: a job as seen from outside."""

import shlex
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

from hf_runtime import _launcher
from hf_runtime._errors import ClusterError
from hf_runtime._hai import client
from hf_runtime._manager import state_file


def request_suspend(folder: Path) -> None:
    resources = _load(folder).resources
    if resources is None or not state_file.has_manager(folder):
        raise ClusterError(f"The job in {folder} is not running. `hf-runtime run` starts it.")
    client.request([resources.socket], {"source": "suspend"}, timeout_s=10)


def summarize(folder: Path) -> dict[str, Any]:
    running = state_file.has_manager(folder)
    history = _load(folder)
    if not running:
        state_file.close_lost_attempt(history)
    attempts = history.attempts
    end = time.time() if running or not attempts else attempts[-1].ended_at or history.updated_at
    wall_s = end - attempts[0].started_at if attempts else 0.0
    kept_s = sum(attempt.kept_s for attempt in attempts)
    # hf-spawn sees every node, and the restarts inside an attempt.
    report = _launcher.report(folder, 0 if running else attempts[-1].started_at) if attempts else {}
    if report.get("steps"):
        wall_s, kept_s = report["wall_s"], report["time_s"]["training"]
    failures = sum(attempt.outcome in ("failed", "watchdog", "lost") for attempt in attempts[:-1])
    last = history.checkpoints[-1] if history.checkpoints else None
    return {
        "command": history.command,
        "running": running,
        "life_state": history.life_state,
        "priority": history.priority,
        "disabled_warnings": history.disabled_warnings,
        "attempts": [asdict(attempt) for attempt in attempts],
        "last_checkpoint": last and {"step": last.step, "path": last.path},
        "wall_s": wall_s,
        "kept_s": kept_s,
        "kept_share": max(0.0, min(1.0, kept_s / wall_s)) if wall_s > 0 else 0.0,
        "restarts": report.get("restarts", failures),
        "incidents": report.get("incidents", []),
    }


def render(summary: dict[str, Any]) -> str:
    last = summary["last_checkpoint"]
    checkpoint = f"step {last['step']} in {last['path']}" if last else "none reported"
    lines = [
        f"command          {shlex.join(summary['command'])}",
        f"manager          {'running' if summary['running'] else 'not running'}",
        f"life state       {summary['life_state']}",
        f"last checkpoint  {checkpoint}",
        f"kept steps       {summary['kept_share']:.0%} of {_duration(summary['wall_s'])} wall time",
        f"restarts         {summary['restarts']}",
        "",
        f"{'attempt':9}{'started':21}{'lasted':10}{'from step':11}ended",
    ]
    for attempt in summary["attempts"]:
        started = _date(attempt["started_at"])
        lasted = _duration((attempt["ended_at"] or time.time()) - attempt["started_at"])
        step = "-" if attempt["restored_step"] is None else attempt["restored_step"]
        ended = ": ".join(filter(None, [attempt["outcome"], _one_line(attempt["reason"])]))
        lines.append(f"{attempt['number']:<9}{started:21}{lasted:9} {step:<10} {ended}")
    if summary["incidents"]:
        lines += ["", f"{'incident':9}{'at':21}{'lost':10}{'rank':11}cause"]
    for number, incident in enumerate(summary["incidents"], 1):
        rank = "-" if incident["rank"] is None else incident["rank"]
        cause = _one_line(f"{incident['kind']}: {incident['message']}")[:200]
        lines.append(
            f"{number:<9}{_date(incident['time']):21}{_duration(incident['lost_s']):9} {rank:<10} {cause}"
        )
    return "\n".join(lines)


def _one_line(text: str) -> str:
    """A job's text, whose escape codes must not reach the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in " ".join(text.split()))


def _date(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _load(folder: Path) -> state_file.Record:
    history = state_file.load(folder)
    if history is None:
        raise ClusterError(
            f"No job has run in {folder}. Pass the --state-dir that `hf-runtime run` was given."
        )
    return history
