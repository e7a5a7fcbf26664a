"""What a rank that takes no step can be seen to do."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from hf_spawn._os.usage import Usage, read_usage

_EVERY_S = 0.5
_STALE_S = 3.0
_LEAST_MAIN_BYTES = 2 << 10  # more than a line in a log
_LEAST_BYTES_PER_S = 256 << 10  # more than a metrics agent beside the script moves
_LEAST_CPU_SHARE = 0.1


@dataclass(frozen=True)
class Effort:
    moves_bytes: bool = False
    main_writes: bool = False  # at the rate of a save
    computes: bool = False
    descendants_compute: bool = False
    waits_for_disk: bool = False


class Meter:
    def __init__(self, reported_bytes: Callable[[], int] = int) -> None:
        """`reported_bytes` is what the rank has written to us. Printing is no work."""
        self.wrote_at = -math.inf  # or waited for the disk
        self._reported_bytes = reported_bytes
        self._usage, self._effort, self._read_at = Usage(), Effort(), -math.inf

    def look(self, pid: int) -> Effort:
        """Over the last half second or so. The first look after a rest sees nothing."""
        now = time.monotonic()
        if (elapsed_s := now - self._read_at) < _EVERY_S:
            return self._effort
        old, new, reported = self._usage, read_usage(pid), self._reported_bytes()
        new.written_bytes -= reported
        new.main_written_bytes -= reported
        self._usage, self._effort, self._read_at = new, Effort(), now
        if elapsed_s > _STALE_S:
            return self._effort
        many_bytes, much_cpu_s = _LEAST_BYTES_PER_S * elapsed_s, _LEAST_CPU_SHARE * elapsed_s
        main_written = new.main_written_bytes - old.main_written_bytes
        writes = main_written >= _LEAST_MAIN_BYTES or new.written_bytes - old.written_bytes >= many_bytes
        self._effort = Effort(
            moves_bytes=writes
            or new.main_read_bytes - old.main_read_bytes >= _LEAST_MAIN_BYTES
            or new.read_bytes - old.read_bytes >= many_bytes,
            main_writes=main_written >= many_bytes,
            computes=new.own_cpu_s - old.own_cpu_s >= much_cpu_s,
            descendants_compute=new.descendants_cpu_s - old.descendants_cpu_s >= much_cpu_s,
            waits_for_disk=old.waits_for_disk and new.waits_for_disk,
        )
        if writes or self._effort.waits_for_disk:
            self.wrote_at = now
        return self._effort
