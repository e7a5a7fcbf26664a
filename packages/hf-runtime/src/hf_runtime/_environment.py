"""Typed reads of environment variables. An empty variable counts as unset."""

import math
import os

from hf_runtime._errors import ClusterError


def text(*names: str, default: str = "") -> str:
    """The first of `names` that is set."""
    return next((value for name in names if (value := os.environ.get(name, "").strip())), default)


def integer(*names: str, default: int = 0) -> int:
    for name in names:
        if value := text(name):
            try:
                return int(value)
            except ValueError:
                raise ClusterError(f"{name} is {value!r}, but must be an integer.") from None
    return default


def seconds(name: str) -> float | None:
    if not (value := text(name)):
        return None
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ClusterError(f"{name} is {value!r}, but must be a number of seconds.")
    return number


def is_first_rank() -> bool:
    return text("RANK", "SLURM_PROCID", default="0") == "0"


def leads_its_node() -> bool:
    """Each node has a manager of its own, which this rank keeps informed."""
    return text("LOCAL_RANK") == "0"


def is_on_one_node() -> bool:
    """False also where the launcher does not say."""
    if here := text("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        return here == text("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    return text("SLURM_NNODES") == "1" and text("WORLD_SIZE", default="unknown") == text("SLURM_NTASKS")
