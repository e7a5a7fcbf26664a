"""Start the ranks of a distributed job, bound to their devices' NUMA nodes, and say why one failed."""

from typing import TYPE_CHECKING

from hf_spawn import _exceptions
from hf_spawn._functions import ProcessContext, fork, spawn, start_processes
from hf_spawn._stacks import collect_stacks

__version__ = "0.1.0"

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "collect_stacks",
    "fork",
    "spawn",
    "start_processes",
]

if TYPE_CHECKING:
    from hf_spawn._exceptions import ProcessException, ProcessExitedException, ProcessRaisedException
else:

    def __getattr__(name: str) -> object:
        # These are torch's own classes where it is installed, and importing us must not import torch.
        if name in ("ProcessException", "ProcessExitedException", "ProcessRaisedException"):
            return getattr(_exceptions.provider(), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
