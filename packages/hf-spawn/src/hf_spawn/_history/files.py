"""Reading a history folder: events.jsonl, and live.json for the attempt that has not ended there yet."""

import contextlib
import json
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from hf_spawn._history import events
from hf_spawn._history.events import FORMAT_VERSION, Ended, Event, Incident, Live
from hf_spawn._protocol.progress_page import memory_files

EVENTS_FILE = "events.jsonl"
LIVE_FILE = "live.json"
STACKS_REQUEST_FILE = ".stacks-request"
STACKS_FILE = ".stacks.json"
LIVE_MEMORY = "hf-spawn-live"  # the launcher's own copy, by which a job without a log folder is found
_STALE_S = 90.0  # a network file system may show a file a minute late


class NewerFormat(ValueError):
    pass


@dataclass(frozen=True)
class History:
    events: list[Event]
    live: Live | None
    is_running: bool
    damaged_lines: int = 0


def read_history(folder: Path) -> History:
    live = read_live(folder / LIVE_FILE)  # first: the log is never behind it
    found: list[Event] = []
    damaged_lines = 0
    path = folder / EVENTS_FILE
    for line in filter(str.strip, path.read_text(encoding="utf-8-sig", errors="replace").split("\n")):
        try:
            data = json.loads(line)
            _check_version(data["version"], path)
            found += filter(None, [events.event_from_json(data)])
        except NewerFormat:
            raise
        except (ValueError, TypeError, KeyError):
            damaged_lines += 1
    return History(found, live, bool(live and is_running(live)), damaged_lines)


def _check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this hf-spawn reads up to {FORMAT_VERSION}. Upgrade it."
        )


def read_live(path: Path) -> Live | None:
    try:
        data, _ = json.JSONDecoder().raw_decode(path.read_text(encoding="utf-8-sig"))
        _check_version(data["version"], path)
        return events.from_json(Live, data)
    except NewerFormat:
        raise
    except (OSError, ValueError, TypeError, KeyError):
        return None


def is_running(live: Live) -> bool:
    if live.running and live.host == socket.gethostname():
        if memory_files(live.pid, LIVE_MEMORY):
            return True
        with contextlib.suppress(PermissionError, FileNotFoundError):  # another user's job, or a container's
            os.listdir(f"/proc/{live.pid}/fd")
            return False
        if not psutil.pid_exists(live.pid):
            return False
    return live.running and time.time() - live.updated_at < _STALE_S


def local_jobs() -> list[Live]:
    """This user's jobs on this machine, the newest first."""
    mine = [p for p in psutil.process_iter(["uids", "create_time"]) if p.info["uids"].real == os.getuid()]
    mine.sort(key=lambda process: -process.info["create_time"])
    paths = [(process.pid, path) for process in mine for path in memory_files(process.pid, LIVE_MEMORY)]
    return [live for pid, path in paths if (live := read_live(Path(path))) and live.pid == pid]


def killed(live: Live) -> Ended:
    """The end of an attempt whose launcher could not record one."""
    message = f"hf-spawn on host {live.host} vanished: it was killed, or its node went down"
    incident = Incident(live.updated_at, "lost", message, host=live.host)
    return Ended(live.updated_at, live.attempt, "killed", live.account, incident)
