"""What a process, its threads and its descendants have done so far, by the kernel's counters."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

_TICK_S = 1 / os.sysconf("SC_CLK_TCK")


@dataclass
class Usage:
    main_read_bytes: int = 0  # by the process's main thread
    main_written_bytes: int = 0
    read_bytes: int = 0  # by all
    written_bytes: int = 0
    own_cpu_s: float = 0.0
    descendants_cpu_s: float = 0.0
    waits_for_disk: bool = False


def read_usage(pid: int) -> Usage:
    """The kernel adds a reaped child's counts to its parent's, so the sums only grow."""
    usage, pending = Usage(), [str(pid)]
    with contextlib.suppress(OSError, ValueError):
        usage.main_read_bytes, usage.main_written_bytes = _io(Path(f"/proc/{pid}/task/{pid}"))
    for each in pending:
        process = Path("/proc", each)
        with contextlib.suppress(OSError, ValueError):  # it has ended
            user, system, *of_children = (int(ticks) * _TICK_S for ticks in _stat(process)[11:15])
            if each == str(pid):
                usage.own_cpu_s = user + system
            else:
                usage.descendants_cpu_s += user + system
            usage.descendants_cpu_s += sum(of_children)
            for thread in (process / "task").iterdir():
                with contextlib.suppress(OSError, IndexError):
                    usage.waits_for_disk |= _stat(thread)[0] == b"D"
                    pending += (thread / "children").read_text().split()
            read, written = _io(process)
            usage.read_bytes += read
            usage.written_bytes += written
    return usage


def _stat(folder: Path) -> list[bytes]:
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _io(folder: Path) -> tuple[int, int]:
    _, read, _, written, *_ = (folder / "io").read_bytes().split()
    return int(read), int(written)
