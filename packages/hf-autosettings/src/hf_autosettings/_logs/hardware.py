"""What a log says of its devices, its hosts and the links between them."""

import re
from dataclasses import dataclass

from hf_autosettings._spec.device import Device, device_names, load_device

_DEVICE = re.compile(r" capacity: (.{1,80}?) with (\d+(?:\.\d+)?)GiB")
_NCCL = re.compile(r"([\w.-]{1,100}):\d+:\d+ \[(\d+)\] NCCL INFO (.{0,200})")
_COMMUNICATOR = re.compile(r"nRanks (\d{1,9}) nNodes (\d{1,9}) (?!.*MNNVL 1)")  # That counts racks as nodes.
_TRANSPORT = re.compile(r"Using network (\S.*?)\s*$|via NET/([A-Za-z][\w ]*)/")
_LAUNCHER = re.compile(r"(?:num_local_procs=|--nproc[-_]per[-_]node[= ])([1-9]\d{0,3})\b")
_UNNAMED = re.compile(r"\d+gb|sxm|nvl72|hbm2e")  # Parts of our devices' names that a driver's name may lack.


@dataclass(frozen=True)
class Hardware:
    device_name: str = ""  # As the driver has it.
    device_gib: float | None = None
    devices_per_node: int | None = None
    hosts: tuple[str, ...] = ()
    transport: str = ""  # NCCL's between nodes, such as IB or Socket.
    uses_host_memory: bool = False  # Between the devices of a node.

    @property
    def is_on_sockets(self) -> bool:
        return self.transport == "Socket"

    @property
    def device(self) -> Device | None:
        """The built-in one that has the logged name and memory, if exactly one has."""
        words = set(re.findall(r"ascend|[a-z0-9]+", self.device_name.lower()))
        matches: dict[int, list[Device]] = {}
        for name in device_names() if self.device_gib else ():
            parts = {part for part in name.split("-") if not _UNNAMED.fullmatch(part)}
            if parts <= words and self.has_memory_of(device := load_device(name)):
                matches.setdefault(len(parts), []).append(device)
        closest = matches[max(matches)] if matches else []
        return closest[0] if len(closest) == 1 else None

    def has_memory_of(self, device: Device) -> bool:
        return not self.device_gib or abs(self.device_gib / device.memory_gib - 1) < 0.1


def hardware_in(text: str, devices: int) -> Hardware:
    indices: dict[str, set[str]] = {}
    transports, nodes, uses_host_memory = list[str](), 0, False
    for line in text.split("\n") if "NCCL INFO" in text else ():
        if "NCCL INFO" not in line or not (found := _NCCL.search(line[:1000])):
            continue
        host, index, message = found.groups()
        indices.setdefault(host, set()).add(index)
        if (group := _COMMUNICATOR.search(message)) and int(group[1]) == devices:
            nodes = int(group[2])
        if transport := _TRANSPORT.search(message):
            transports.append(transport[1] or transport[2])
        uses_host_memory |= " via SHM" in message
    # A launcher may pass on one rank's output only, and a user some nodes' only.
    seen = max(map(len, indices.values()), default=0)
    launched = _LAUNCHER.findall(text)
    counts = (
        nodes and devices / nodes,
        launched and int(launched[-1]),
        (seen > 1 or len(indices) == devices) and seen,
    )
    named = _DEVICE.findall(text)
    return Hardware(
        named[-1][0] if named else "",
        float(named[-1][1]) if named else None,
        next((int(count) for count in counts if count and count % 1 == 0 and devices % count == 0), None),
        tuple(sorted(indices)),
        "Socket" if "Socket" in transports else next(iter(transports), ""),  # All wait for the slowest.
        uses_host_memory,
    )
