"""This process's CPU mask: what it was given, and changing it on every thread."""

import contextlib
import os

from hf_numa._errors import ArgumentError, NumaError
from hf_numa._idlist import format_list, parse_list

_MAX_PASSES = 16
_VARIABLE = "HF_NUMA_BOUND"  # `_narrowed`, as it crosses an exec: `0-23/0-191`
# The mask that we last applied, and the one that the process had been given before it.
_narrowed: tuple[frozenset[int], frozenset[int]] | None = None


def allowed_cpus() -> frozenset[int]:
    """What a cpuset, Slurm or `taskset` gave this process. Our own binding is no limit: it can be redone."""
    current = frozenset(os.sched_getaffinity(0))
    narrowed = _narrowed or _inherited(current)
    return narrowed[1] if narrowed and narrowed[0] == current else current


def pass_on_allowed_cpus() -> None:
    if _narrowed:
        os.environ[_VARIABLE] = "/".join(map(format_list, _narrowed))


def _inherited(current: frozenset[int]) -> tuple[frozenset[int], frozenset[int]] | None:
    bound, _, given = os.environ.get(_VARIABLE, "").partition("/")
    # The environment may have travelled to another cpuset since, as under srun.
    with contextlib.suppress(ValueError, OSError):
        if parse_list(bound) == current:
            return current, current | parse_list(given) & _cpuset()
    return None


def move_threads(cpus: frozenset[int]) -> None:
    global _narrowed
    given = allowed_cpus()
    try:
        permitted = _cpuset()
        if not cpus <= permitted:  # the kernel would drop the others in silence
            raise ArgumentError(
                f"CPU {format_list(cpus - permitted)} is absent, offline or outside this process's cpuset. "
                f"Valid CPUs: {format_list(permitted)}."
            )
        # A thread that has not moved yet can start another, so repeat until a pass finds none to move.
        for _ in range(_MAX_PASSES):
            if not _move_strays(cpus):
                break
    except OSError as error:
        raise NumaError(
            f"The kernel refused to bind to CPUs {format_list(cpus)}: {error.strerror}."
        ) from error
    _narrowed = cpus, given | cpus
    os.environ.pop(_VARIABLE, None)


def _cpuset() -> frozenset[int]:
    """Asks for every CPU and sees what the kernel grants, which holds for any cgroup layout."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, range(1 << 13))
    try:
        return frozenset(os.sched_getaffinity(0))
    finally:
        os.sched_setaffinity(0, before)


def _move_strays(cpus: frozenset[int]) -> int:
    moved = 0
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            if os.sched_getaffinity(thread) != cpus:
                os.sched_setaffinity(thread, cpus)
                moved += 1
    return moved
