"""Start the ranks of a distributed job, bound to their devices' NUMA nodes, and say why one failed."""

from typing import TYPE_CHECKING

from hf_spawn import _errors
from hf_spawn._diagnosis.peer_errors import is_peer_error
from hf_spawn._diagnosis.stacks import collect_stacks
from hf_spawn._history.report import read_report
from hf_spawn._multiprocessing.api import ProcessContext, fork, spawn, start_processes
from hf_spawn._rank.progress import finished, phase, progress

__version__ = "0.3.0"

__all__ = [
    "ProcessContext",
    "ProcessException",
    "ProcessExitedException",
    "ProcessRaisedException",
    "collect_stacks",
    "finished",
    "fork",
    "is_peer_error",
    "phase",
    "progress",
    "read_report",
    "spawn",
    "start_processes",
]

if TYPE_CHECKING:
    from hf_spawn._errors import ProcessException, ProcessExitedException, ProcessRaisedException
else:

    def __getattr__(name: str) -> object:
        # These are torch's own classes where it is installed, and importing us must not import torch.
        if name in ("ProcessException", "ProcessExitedException", "ProcessRaisedException"):
            return getattr(_errors.provider(), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
