"""Put each rank on the NUMA node of its NVIDIA GPU or Ascend NPU."""

from hf_numa._apply.bind import bind, bind_numa, get_current_numa, set_cpu_affinity
from hf_numa._apply.buffers import bind_to_numa, page_nodes
from hf_numa._apply.shared_memory import SharedMemory
from hf_numa._errors import MemoryPolicyError, NumaError
from hf_numa._place import Placement, place
from hf_numa._read.discover import num_gpus, num_npus, read_topology, which_numa
from hf_numa._read.health import HealthWatch
from hf_numa._read.npu_smi import find_npu_smi, npu_health
from hf_numa._topology import Device, Health, Node, Topology

__version__ = "0.3.0"

__all__ = [
    "Device",
    "Health",
    "HealthWatch",
    "MemoryPolicyError",
    "Node",
    "NumaError",
    "Placement",
    "SharedMemory",
    "Topology",
    "bind",
    "bind_numa",
    "bind_to_numa",
    "find_npu_smi",
    "get_current_numa",
    "npu_health",
    "num_gpus",
    "num_npus",
    "page_nodes",
    "place",
    "read_topology",
    "set_cpu_affinity",
    "which_numa",
]
