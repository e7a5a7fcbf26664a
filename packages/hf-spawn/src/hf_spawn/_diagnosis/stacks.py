"""Reading the Python stacks of other processes."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from hf_spawn._os.process_tree import descendants
from hf_spawn._protocol import channel
from hf_spawn._protocol.results import Frames, Stack

_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_OWN_FOLDER = str(Path(__file__).parents[1]) + os.sep
# Outside these frames, a stack only shows how its process was started.
_ENTRY_FILES = tuple(_OWN_FOLDER + name for name in ("_rank/main.py", "_multiprocessing/", "_forkserver/"))
_SETTLED_S = 0.5  # a dump that has not grown for this long is whole

_RawFrames = list[tuple[str, str, str]]  # file, line and function, innermost first


def collect_stacks(pid: int, timeout_s: float = 5.0) -> str:
    """The Python stacks of a process and its descendants as text, with equal ones grouped.

    Ranks started by this package answer by themselves, and are continued if they were stopped. Other
    Python processes need py-spy. Where a tree has ranks, only they are shown.
    """
    if not psutil.pid_exists(pid):
        return f"process {pid} has ended"
    pids = [pid, *(process.pid for process in descendants(pid))]
    ranks = {each: found[1] for each in pids if (found := channel.find(each))}
    stacks = read_stacks(list(ranks) or pids, timeout_s, search_children=False)
    if ranks and len(set(ranks.values())) == len(ranks):
        return format_groups({ranks[each]: stack for each, stack in stacks.items()})
    return format_groups(stacks, "pid")


def read_stacks(
    pids: Sequence[int], timeout_s: float, search_children: bool = True, wake: bool = True
) -> dict[int, Stack]:
    """`wake` continues a stopped process so that it can answer. Without it, only py-spy can read one."""
    listed = set(pids)
    children: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):  # once, and not for each rank
        children.setdefault(process.info["ppid"], []).append(process.pid)

    def family(pid: int) -> list[int]:
        return [each for child in children.get(pid, ()) for each in (child, *family(child))]

    def read(pid: int) -> Stack:
        others = [child for child in family(pid) if child not in listed]
        stopped = is_stopped(pid)
        threads = _read(pid, timeout_s, wake)
        while not threads and search_children and others and not channel.find(pid):
            threads = _read(others.pop(0), timeout_s, wake)  # a shell script around the Python program
        *side, main = threads or [[]]
        with ThreadPoolExecutor(max_workers=8) as pool:
            workers = list(pool.map(lambda child: _read_worker(child, timeout_s, wake), others))
        shown = (_user_frames(thread) for thread in side if not _is_ours(thread))
        return Stack(_user_frames(main), stopped, tuple(sorted(shown)), tuple(sorted(filter(None, workers))))

    with ThreadPoolExecutor(max_workers=32) as pool:
        return dict(zip(pids, pool.map(read, pids), strict=True))


def is_stopped(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _read(pid: int, timeout_s: float, wake: bool, worker: bool = False) -> list[_RawFrames]:
    """Every thread, the main one last."""
    try:
        stopped = is_stopped(pid)
        answer = [] if stopped and not wake else _ask(pid, stopped, timeout_s, worker)
        return answer or _spy(pid, timeout_s)
    except OSError:
        return []


def _read_worker(pid: int, timeout_s: float, wake: bool) -> Frames:
    try:
        command = " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ()
    if not (channel.find(pid, worker=True) or re.search(r"multiprocessing\.(spawn|forkserver)", command)):
        return ()
    threads = _read(pid, timeout_s, wake, worker=True)
    return _user_frames(threads[-1]) if threads else ()


def _is_ours(thread: _RawFrames) -> bool:
    files = [file for file, _, _ in thread if not file.endswith("/threading.py")]
    return not thread or (bool(files) and files[-1].startswith(_OWN_FOLDER))


def _has_handler(pid: int) -> bool:
    """The signal would kill a process that has dropped our handler."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(caught and int(caught[1], 16) >> (channel.STACK_SIGNAL - 1) & 1)


def _ask(pid: int, stopped: bool, timeout_s: float, worker: bool) -> list[_RawFrames]:
    """faulthandler answers from a signal handler, so it needs neither the GIL nor a return from C."""
    if not (found := channel.find(pid, worker)) or not _has_handler(pid):
        return []
    with open(found[0], "rb") as file:
        start = file.seek(0, os.SEEK_END)
        os.kill(pid, channel.STACK_SIGNAL)
        if stopped:
            os.kill(pid, signal.SIGCONT)
        grown_at = asked_at = time.monotonic()
        threads: list[_RawFrames] = []
        previous = ""
        while time.monotonic() < asked_at + timeout_s:  # a signal handler cannot ring the doorbell
            time.sleep(0.02)
            text = channel.plain_text(channel.read_from(file.fileno(), start))
            if text != previous:
                threads = [_FRAME.findall(part) for part in text.split("most recent call first")[1:]]
                previous, grown_at = text, time.monotonic()
                continue
            settled = time.monotonic() - grown_at > _SETTLED_S
            if (threads and (settled or any(map(_is_entry, threads[-1])))) or is_dying(pid):
                break
    return threads


def is_dying(pid: int) -> bool:
    """True from before the kernel closes the process's sockets, which is how its peers find out."""
    try:
        flags = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError):
        return True
    return bool(flags & 0x404)  # PF_EXITING or PF_SIGNALED


def is_exiting(pid: int) -> bool:
    """Like `is_dying`, but not while it dumps core, nor if only its main thread has left."""
    try:
        threads = [int(name) for name in os.listdir(f"/proc/{pid}/task")] if is_dying(pid) else []
        is_dumping = bool(threads) and "CoreDumping:\t1" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False
    return bool(threads) and all(map(is_dying, threads)) and not is_dumping


def _spy(pid: int, timeout_s: float) -> list[_RawFrames]:
    program = shutil.which("py-spy") or shutil.which("py-spy", path=os.path.dirname(sys.executable))
    if program is None or pid == os.getpid() or is_dying(pid):
        return []
    try:
        command = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)]
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=timeout_s).stdout)
        threads.sort(key=lambda thread: thread["thread_name"] == "MainThread")
        return [[(f["filename"], f["line"], f["name"]) for f in thread["frames"]] for thread in threads]
    except (subprocess.TimeoutExpired, ValueError, LookupError):
        return []


def _is_entry(frame: tuple[str, str, str]) -> bool:
    file, _, function = frame
    return file.startswith(_ENTRY_FILES) or (
        function == "_bootstrap" and file.endswith("/multiprocessing/process.py")
    )


def _user_frames(innermost_first: _RawFrames) -> Frames:
    frames: list[str] = []
    for frame in innermost_first:
        if frames and _is_entry(frame):
            break
        frames.append('File "{}", line {}, in {}'.format(*frame))
    return tuple(reversed(frames))


def crash_stack(text: str) -> str:
    """faulthandler's dump of a crash, cut down to the script's frames in the thread that crashed."""
    thread = text.partition("Current thread")[2].partition("\n\n")[0]
    frames = _user_frames(_FRAME.findall(thread))
    if not frames:
        return text
    return "Python stack (most recent call last):\n" + "".join(f"  {frame}\n" for frame in frames)


def groups_to_json(stacks: Mapping[int, Stack]) -> list[dict[str, Any]]:
    """Who has each main stack, the rarest first, and likewise for their other threads and their workers."""
    groups: dict[tuple[Frames, bool], list[int]] = {}
    for owner in sorted(stacks):
        groups.setdefault((stacks[owner].frames, stacks[owner].stopped), []).append(owner)
    return [
        {
            "ranks": owners,
            "frames": list(frames),
            "stopped": stopped,
            "threads": _group_side_stacks({owner: stacks[owner].threads for owner in owners}),
            "workers": _group_side_stacks({owner: stacks[owner].workers for owner in owners}),
        }
        for (frames, stopped), owners in sorted(groups.items(), key=lambda group: len(group[1]))
    ]


def _group_side_stacks(stacks: Mapping[int, Sequence[Frames]]) -> list[dict[str, Any]]:
    groups: dict[Frames, list[int]] = {}
    for owner, each in stacks.items():
        for frames in each:
            groups.setdefault(frames, []).append(owner)
    return [
        {"ranks": sorted(set(owners)), "count": len(owners), "frames": list(frames)}
        for frames, owners in sorted(groups.items(), key=lambda group: len(group[1]))
    ]


def format_groups(stacks: Mapping[int, Stack], noun: str = "rank") -> str:
    lines = []
    for group in groups_to_json(stacks):
        lines.append(f"{name_all(group['ranks'], noun)}{' (stopped by a signal)' * group['stopped']}:")
        lines += [f"  {frame}" for frame in group["frames"]] or ["  no Python stack (is py-spy installed?)"]
        for key, one in (("threads", "another thread"), ("workers", "a worker process")):
            for side in group[key]:
                many = f"{side['count']} {'other threads' if key == 'threads' else 'worker processes'}"
                lines.append(f"  {one if side['count'] == 1 else many} of {name_all(side['ranks'], noun)}:")
                lines += [f"    {frame}" for frame in side["frames"]]
    return "\n".join(lines)


def name_all(numbers: Iterable[int], noun: str = "rank") -> str:
    """For example "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(numbers))
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{noun}{'s' if len(ordered) > 1 else ''} {text}"
