"""The placement of one rank that another launcher started."""

import re
from collections.abc import Mapping

from hf_numa._errors import ArgumentError, NumaError
from hf_numa._place import Placement, place
from hf_numa._topology import Topology, cpu_nodes


def local_rank(environ: Mapping[str, str]) -> int | None:
    for name in ("LOCAL_RANK", "SLURM_LOCALID"):
        if value := environ.get(name, "").strip():
            if not value.isdecimal():
                raise ArgumentError(f"{name} is {value!r}, but must be a rank such as 0.")
            return int(value)
    return None


def own_placement(topology: Topology, environ: Mapping[str, str]) -> Placement:
    rank = local_rank(environ)
    if rank is None:
        raise ArgumentError("Choose --gpu, --npu or --node, or start under a launcher that sets LOCAL_RANK.")
    # Every rank must work out the same plan, which takes their number.
    stated = environ.get("LOCAL_WORLD_SIZE", "")
    is_stated = stated.isdecimal() and int(stated) > rank
    visible = topology.gpus or topology.npus
    counts = [int(stated)] if is_stated else _tasks_per_node(environ)
    if set(counts) - {len(visible)} and len({device.node for device in visible}) > 1:
        raise NumaError(
            f"Running unbound: it is unknown which of the {len(visible)} devices this rank drives. "
            "Choose --gpu, --npu or --node, or make only the job's devices visible."
        )
    if is_stated:
        return place(int(stated), topology=topology)[rank]
    slots = len(visible) or len(cpu_nodes(topology)) or 1
    return place(slots, topology=topology)[rank % slots]


def _tasks_per_node(environ: Mapping[str, str]) -> list[int]:
    """From a list such as 8(x3),4. Under another launcher, srun's tasks are not the ranks."""
    listed = "" if environ.get("LOCAL_RANK") else environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    return [int(count) for count in re.findall(r"(?:^|,)(\d+)", listed)]
