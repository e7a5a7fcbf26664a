"""Multi-device tests on HCCL, NCCL or gloo.

Every pytest run imports this package for its plugin, so torch is imported only where it is used.
PYTEST_DONT_REWRITE: a rank has imported it before its own pytest starts.
"""

from hf_dist_npu._backend.accelerator import BackendError
from hf_dist_npu._pypto.config import CustomProcessGroup, DistributedConfig
from hf_dist_npu._pypto.process_errors import collect_process_errors, distributed_error_handler

__version__ = "0.3.0"

__all__ = [
    "BackendError",
    "CustomProcessGroup",
    "DistributedConfig",
    "collect_process_errors",
    "distributed_error_handler",
]
