"""The exit status of a rank that is not our child. Neither torchrun nor Python's exit handlers are told it."""

import time
from pathlib import Path

_FLAGS, _MEMORY, _STATUS = 6, 20, 49  # fields of /proc/PID/stat, counted from the state
_EXITING = 4
_POLL_S = 0.001


def ends_well(pid: int) -> bool:
    """Waits for a process that is about to exit. False if its status is not 0, or was missed.

    The kernel shows it from when it begins to free the process's memory until the parent has reaped it.
    """
    while True:
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return False
        if not int(fields[_MEMORY]):
            return bool(int(fields[_FLAGS]) & _EXITING) and not int(fields[_STATUS])
        time.sleep(_POLL_S)
