"""Where ranks run. Binding is an optimisation, so a failure is one warning and an unbound job."""

import os
from collections import Counter
from collections.abc import Callable, Sequence

import hf_numa
from hf_spawn._os.cgroup import cpu_quota


def plan(
    ranks: int,
    devices: Sequence[int] | None,
    warn: Callable[[str], None],
    hint: str,
    exclusive: bool = False,
) -> Sequence[hf_numa.Placement | None]:
    """`devices` are the ranks', if the user has said. `hint` tells them how to."""
    try:
        topology = hf_numa.read_topology()
        visible = topology.gpus or topology.npus
        if devices is None and ranks != len(visible) and len({device.node for device in visible}) > 1:
            warn(f"ranks run unbound: it is unknown which of the {len(visible)} devices each drives. {hint}")
            return [None] * ranks
        is_default = devices == range(ranks)  # which also suits a machine with fewer devices, or none
        return hf_numa.place(
            ranks, topology=topology, devices=None if is_default else devices, exclusive=exclusive
        )
    except (hf_numa.NumaError, OSError) as error:
        warn(f"ranks run unbound: {error}")
        return [None] * ranks


def apply(placement: hf_numa.Placement | None) -> str | None:
    """Bind this process. Returns the warning to give, if any."""
    try:
        if placement is not None:
            hf_numa.bind(placement)
    except (hf_numa.NumaError, OSError) as error:
        return f"ranks are not fully bound to their NUMA nodes: {error}"
    return None


def thread_count(placements: Sequence[hf_numa.Placement | None]) -> int | None:
    """Threads that every rank can run without crowding another; None where a library's default is right.

    There is one number for all ranks because OpenMP reads it once, in the fork server.
    """
    allowed = os.sched_getaffinity(0)
    cpu_sets = [set(placement.cpus) if placement else allowed for placement in placements]
    if cpu_sets == [allowed]:
        return None
    sharers = Counter(cpu for cpus in cpu_sets for cpu in cpus)
    smallest_share = min(sum(1 / sharers[cpu] for cpu in cpus) for cpus in cpu_sets)
    return max(1, int(min(smallest_share, cpu_quota() / len(placements)) + 1e-6))


def device_names(indices: Sequence[int]) -> list[str]:
    """Torch's name for the device that each rank is expected to use."""
    for kind, count in (("npu", hf_numa.num_npus), ("cuda", hf_numa.num_gpus)):
        try:
            if visible := count():
                return [f"{kind}:{index % visible}" for index in indices]
        except (hf_numa.NumaError, OSError):
            continue
    return ["cpu"] * len(indices)
