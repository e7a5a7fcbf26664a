"""The machine as immutable values."""

from dataclasses import dataclass
from typing import Literal

from hf_numa._errors import ArgumentError, as_integer
from hf_numa._idlist import format_list

Kind = Literal["gpu", "npu", "nic"]


@dataclass(frozen=True)
class Node:
    """A NUMA node. It may lack CPUs or memory."""

    id: int
    cpus: tuple[int, ...]
    """The online ones."""
    cores: tuple[tuple[int, ...], ...]
    """`cpus`, grouped into the sibling threads of each core."""
    memory_bytes: int | None
    distances: tuple[int, ...]
    """To each node, in the order of `Topology.nodes`. 10 is local."""


@dataclass(frozen=True)
class Device:
    """A visible GPU or NPU, or an RDMA NIC. `pci` and `node` are None where the machine does not say."""

    kind: Kind
    index: int
    """For a GPU or an NPU, the index that torch uses."""
    name: str
    pci: str | None = None
    node: int | None = None
    bridges: tuple[str, ...] = ()
    """The PCI bridges above it, root first. Devices that share more of them are closer."""
    active: bool = True
    """False for a NIC whose ports are all down."""
    device_file: str | None = None
    memory_bytes: int | None = None
    """Of an NPU. `/proc` does not tell a GPU's."""
    link_layer: str | None = None
    """Of a NIC: InfiniBand or Ethernet."""
    rate_gbps: float | None = None
    """Of a NIC: its fastest working port."""
    physical_function: str | None = None
    """Of a NIC that is a virtual function or a subfunction: the PCI address of the one whose port it shares."""


@dataclass(frozen=True)
class Health:
    """What a device says of itself."""

    kind: Kind
    device: str
    """As the vendor's tool numbers it, such as `GPU 3`. Where a driver fails as a whole, `GPUs`."""
    faults: tuple[str, ...] = ()
    used_bytes: int | None = None
    total_bytes: int | None = None

    def __str__(self) -> str:
        text = f"{self.device}: {'; '.join(self.faults) or 'OK'}"
        if self.used_bytes is None or self.total_bytes is None:
            return text
        return f"{text}, {self.used_bytes >> 20} of {self.total_bytes >> 20} MiB used"


@dataclass(frozen=True)
class Topology:
    """A machine, and the part of it that this process may use."""

    nodes: tuple[Node, ...]
    devices: tuple[Device, ...]
    allowed_cpus: frozenset[int]
    allowed_memory_nodes: frozenset[int]
    uncounted: tuple[str, ...] = ()
    """Why GPUs or NPUs that seem to be present are not among `devices`."""
    maybe_uncounted: tuple[str, ...] = ()
    """Signs of unusable GPUs that a job meant for CPUs would show too, as in a container on a GPU host."""

    @property
    def gpus(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.kind == "gpu")

    @property
    def npus(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.kind == "npu")

    @property
    def nics(self) -> tuple[Device, ...]:
        return tuple(device for device in self.devices if device.kind == "nic")

    def node(self, node_id: int) -> Node:
        """The node with this id, which is not its position: ids can be sparse."""
        node_id = as_integer(node_id, "A node")
        for node in self.nodes:
            if node.id == node_id:
                return node
        valid = ", ".join(str(node.id) for node in self.nodes)
        raise ArgumentError(f"There is no NUMA node {node_id}. Valid nodes: {valid}.")

    def distance(self, source: int, target: int) -> int:
        """The firmware's relative cost of reaching `target`'s memory from `source`."""
        position = [node.id for node in self.nodes].index(self.node(target).id)
        return self.node(source).distances[position]


def usable_cpus(topology: Topology, node_id: int) -> tuple[int, ...]:
    return tuple(cpu for cpu in topology.node(node_id).cpus if cpu in topology.allowed_cpus)


def cpu_nodes(topology: Topology) -> list[int]:
    """Nodes on which this process may run."""
    return [node.id for node in topology.nodes if not topology.allowed_cpus.isdisjoint(node.cpus)]


def memory_nodes(topology: Topology) -> list[int]:
    """Nodes from which this process may allocate."""
    allowed = topology.allowed_memory_nodes
    return [node.id for node in topology.nodes if node.id in allowed and node.memory_bytes != 0]


def host_memory_nodes(topology: Topology) -> list[int]:
    """Without nodes that have no CPU, where others are allowed. On Grace, those are the GPUs' own memory."""
    allowed = memory_nodes(topology)
    return [node for node in allowed if topology.node(node).cpus] or allowed


def pick_device(devices: tuple[Device, ...], index: int, label: str) -> Device:
    index = as_integer(index, f"The index of a {label}")
    if 0 <= index < len(devices):
        return devices[index]
    valid = format_list(range(len(devices)))
    raise ArgumentError(
        f"There is no {label} {index}. Valid indices: {valid}. They count the devices "
        "that CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES leaves visible, from 0."
    )
