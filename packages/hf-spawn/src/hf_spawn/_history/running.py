"""Questions to a job while it runs: its status, and its stacks."""

import json
import os
import socket
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_spawn._diagnosis.stacks import format_groups, groups_to_json, read_stacks
from hf_spawn._errors import UsageError
from hf_spawn._history import files
from hf_spawn._history.events import Live
from hf_spawn._protocol.progress_page import memory_files

_STACK_WAIT_S = 5.0
_ANSWER_WAIT_S = 90.0  # a network file system may show a file a minute late
_NO_JOB: dict[str, Any] = {"running": False, "step": None, "step_time_s": None, "ranks": []}


def status(folder: Path | None) -> dict[str, Any]:
    """Without a folder: the newest of this user's jobs, and all of them under "jobs"."""
    if folder:
        live = files.read_live(folder / files.LIVE_FILE)
        return _status(live, files.is_running(live)) if live else _NO_JOB
    jobs = [_status(live, live.running) for live in files.local_jobs()]
    return {**(jobs[0] if jobs else _NO_JOB), "jobs": jobs}


def _status(live: Live, is_running: bool) -> dict[str, Any]:
    return {
        "running": is_running,
        "step": live.step,
        "step_time_s": live.account.step_time_s,
        "state": live.state if is_running == live.running else "killed",
        "program": live.program,
        "log_dir": live.log_dir,
        "restarts": live.restarts,
        "age_s": round(max(time.time() - live.updated_at, 0.0), 1),
        "stragglers": [asdict(each) for each in live.account.stragglers if each.is_current],
        "ranks": [asdict(rank) for rank in live.ranks],
    }


def stacks(folder: Path | None) -> dict[str, Any] | None:
    """None if no job is running. Without a folder, the text covers all of this user's jobs."""
    found = [files.read_live(folder / files.LIVE_FILE)] if folder else files.local_jobs()
    running = [live for live in found if live and files.is_running(live)]
    jobs = [{"program": live.program, "log_dir": live.log_dir, **_stacks(live, folder)} for live in running]
    if len(jobs) < 2:
        return jobs[0] if jobs else None
    text = "\n\n".join(f"{job['program']}, logs in {job['log_dir']}:\n{job['text']}" for job in jobs)
    return {**jobs[0], "text": text, "jobs": jobs}


def _stacks(live: Live, folder: Path | None) -> dict[str, Any]:
    host = socket.gethostname()
    is_local = live.host == host and memory_files(live.pid, files.LIVE_MEMORY)
    if folder and not (is_local and live.nodes == 1):
        return _ask_launchers(folder)
    pids = {rank.pid: rank.rank for rank in live.ranks if rank.host == host and rank.state != "exited"}
    by_rank = {pids[pid]: stack for pid, stack in read_stacks(list(pids), _STACK_WAIT_S, wake=False).items()}
    note = "\nThese are this machine's ranks. Give LOG_DIR for those of all nodes." if live.nodes > 1 else ""
    return {"text": format_groups(by_rank) + note, "stacks": groups_to_json(by_rank)}


def _ask_launchers(folder: Path) -> dict[str, Any]:
    name, request, answer = (
        os.urandom(8).hex(),
        folder / files.STACKS_REQUEST_FILE,
        folder / files.STACKS_FILE,
    )
    deadline = time.monotonic() + _ANSWER_WAIT_S
    request.write_text(name)
    try:
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if answer.exists() and (document := json.loads(answer.read_text()))["request"] == name:
                return {"text": document["text"], "stacks": document["stacks"]}
            if not ((live := files.read_live(folder / files.LIVE_FILE)) and files.is_running(live)):
                raise UsageError("The attempt ended before it gave its stacks. See hf-watch report.")
    finally:
        request.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    raise UsageError(
        f"The job did not answer in {_ANSWER_WAIT_S:g} s. Run hf-watch stacks on one of its nodes."
    )
