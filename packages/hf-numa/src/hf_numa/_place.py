"""Decides where ranks go. Nothing here touches the kernel."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hf_numa._errors import ArgumentError, NumaError, as_integer
from hf_numa._nics import fabric, nearest_nic
from hf_numa._read.discover import read_topology
from hf_numa._topology import Device, Topology, cpu_nodes, pick_device, usable_cpus

MAX_RANKS = 4096
_Cores = list[tuple[int, ...]]


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    rank: int
    node: int
    cpus: tuple[int, ...]
    nic: str | None = None
    device: int | None = None
    """torch's index of its GPU or NPU."""


def place(
    ranks: int,
    *,
    topology: Topology | None = None,
    devices: Sequence[int] | None = None,
    exclusive: bool = False,
) -> tuple[Placement, ...]:
    """Gives each of `ranks` local ranks its device's node, that node's allowed CPUs and its nearest NIC.

    Rank i drives `devices[i]`; by default device i, wrapping round when ranks outnumber devices.
    With `exclusive`, no two ranks share a core.
    """
    ranks = as_integer(ranks, "The number of ranks")
    if not 1 <= ranks <= MAX_RANKS:
        raise ArgumentError(f"The number of ranks on one machine must be from 1 to {MAX_RANKS}, not {ranks}.")
    topology = topology or read_topology()
    return place_near(topology, _devices_of_ranks(topology, ranks, devices), exclusive=exclusive)


def place_near(
    topology: Topology, devices: Sequence[Device | None], *, exclusive: bool = False
) -> tuple[Placement, ...]:
    cores = {node: _allowed_cores(topology, node) for node in cpu_nodes(topology)}
    if not cores:
        raise NumaError("None of the CPUs that this process may use belongs to a NUMA node.")
    core_count = sum(map(len, cores.values()))
    if exclusive and len(devices) > core_count:
        raise ArgumentError(
            f"{len(devices)} ranks cannot have a core each, as only {core_count} are allowed. "
            "Use fewer ranks, allow more CPUs, or let ranks share cores."
        )
    nodes = _choose_nodes(topology, devices, cores, exclusive)
    ranks_on = Counter(nodes)
    placed_on: Counter[int] = Counter()
    nics = fabric(topology.nics)
    nic_users: Counter[str] = Counter()
    placements = []
    for rank, (device, node) in enumerate(zip(devices, nodes, strict=True)):
        cpus = (
            _share(cores[node], placed_on[node], ranks_on[node]) if exclusive else usable_cpus(topology, node)
        )
        placed_on[node] += 1
        nic = nearest_nic(topology, nics, device, node, nic_users)
        if nic is not None:
            nic_users[nic] += 1
        placements.append(Placement(rank, node, cpus, nic, device.index if device else None))
    return tuple(placements)


def _devices_of_ranks(topology: Topology, ranks: int, indices: Sequence[int] | None) -> list[Device | None]:
    visible = topology.gpus or topology.npus
    if indices is None:
        return [visible[rank % len(visible)] if visible else None for rank in range(ranks)]
    if len(indices) != ranks:
        raise ArgumentError(
            f"`devices` names {len(indices)} devices for {ranks} ranks. Give one for each rank."
        )
    return [
        pick_device(visible, index, visible[0].kind.upper() if visible else "GPU or NPU") for index in indices
    ]


def _allowed_cores(topology: Topology, node: int) -> _Cores:
    cores = (tuple(cpu for cpu in core if cpu in topology.allowed_cpus) for core in topology.node(node).cores)
    return [core for core in cores if core]


def _choose_nodes(
    topology: Topology, devices: Sequence[Device | None], cores: dict[int, _Cores], exclusive: bool
) -> list[int]:
    load: Counter[int] = Counter()

    def has_room(node: int) -> bool:
        return node in cores and not (exclusive and load[node] == len(cores[node]))

    def take_nearest(home: int | None) -> int:
        def cost(node: int) -> tuple[int, float, int]:
            distance = 0 if home is None or home == node else topology.distance(home, node)
            return distance, load[node] / len(cores[node]), -len(cores[node])

        node = min(filter(has_room, cores), key=cost)
        load[node] += 1
        return node

    homes = {rank: device.node for rank, device in enumerate(devices) if device and device.node is not None}
    # Ranks that fit at home go first, so that a displaced one never takes their cores.
    chosen = {rank: take_nearest(home) for rank, home in homes.items() if has_room(home)}
    chosen |= {rank: take_nearest(home) for rank, home in homes.items() if rank not in chosen}
    homeless = [rank for rank in range(len(devices)) if rank not in homes]
    # Sorted, so that neighbouring ranks, which talk the most, share a node.
    chosen |= zip(homeless, sorted(take_nearest(None) for _ in homeless), strict=True)
    return [chosen[rank] for rank in range(len(devices))]


def _share(cores: _Cores, position: int, sharers: int) -> tuple[int, ...]:
    mine = cores[len(cores) * position // sharers : len(cores) * (position + 1) // sharers]
    return tuple(sorted(cpu for core in mine for cpu in core))
