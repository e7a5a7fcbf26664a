"""The links between devices, as tiers from the fastest outwards."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.constants import Constants
from hf_autosettings._spec.device import Device

BLANK = -1
_LARGEST_HOST = 16  # Accelerators, as in a DGX-2 or an Atlas A3.


@dataclass(frozen=True)
class Tier:
    devices: Amount  # That reach one another without a slower tier.
    bandwidth: Amount  # Bytes a second, one way, out of one device.
    efficiency: float
    latency_s: float  # Of one step of a ring.
    congestion: float = 0.0  # Bandwidth lost for each doubling of the peers.
    mesh_size: int = 0  # Of a full mesh, whose bandwidth is divided among direct links. 0 behind a switch.
    segmented: Amount = False  # Whether a job takes only as many of its hosts as suit the job's groups.

    def line_rate(self, peers: Amount) -> Amount:
        """Bytes a second among this many. In a full mesh, only the links to the other peers carry."""
        if not self.mesh_size:
            return self.bandwidth
        return self.bandwidth * np.clip((peers - 1) / max(self.mesh_size - 1, 1), 1 / self.mesh_size, 1)

    def pair_speed(self, peers: Amount = 2) -> Amount:
        """What a plain transfer reaches."""
        return self.line_rate(peers) * self.efficiency

    def speed(self, peers: Amount) -> Amount:
        """What a collective reaches."""
        speed = self.pair_speed(peers)
        return speed / (1 + self.congestion * np.log2(peers)) if self.congestion else speed


@dataclass(frozen=True)
class Network:
    tiers: tuple[Tier, ...]  # The last one reaches every device.
    adapter_scaling: float
    adapter_bandwidth: float = 0.0  # Bytes a second. Devices that have less each share adapters.

    def ring_gain(self, tier: Tier, members: Amount) -> Amount:
        """A ring's speed over a tier with this many members behind it, over its speed with one.

        The library runs a ring through each member's adapter. One adapter fills up, but several do not add up.
        """
        sharing = np.clip(self.adapter_bandwidth / tier.bandwidth, 1, members)
        return sharing * (members / sharing) ** self.adapter_scaling

    def transfer_speed(self, devices: Amount, peers: Amount = 2) -> Amount:
        """Between two parts of a job on this many devices, which is over the slowest tier that it spans."""
        speed = self.tiers[-1].pair_speed(peers)
        for tier in reversed(self.tiers[:-1]):
            speed = np.where(devices <= tier.devices, tier.pair_speed(peers), speed)
        return speed


class Cluster(NamedTuple):
    devices_per_node: Amount
    node_network_gbps: Amount
    nvlink_domain: Amount


def cluster_of(
    device: Device,
    devices_per_node: Amount = BLANK,
    node_network_gbps: Amount = BLANK,
    nvlink_domain: Amount = BLANK,
) -> Cluster:
    """Fills in each BLANK, in numbers or in columns."""
    per_node = np.where(devices_per_node == BLANK, device.devices_per_node, devices_per_node)
    # Each accelerator keeps its own adapter, however many make a node. A machine's cores share one.
    scale = 1.0 if device.kind == "cpu" else per_node / device.devices_per_node
    gbps = np.where(node_network_gbps == BLANK, device.node_network_gbps * scale, node_network_gbps)
    # A node that is larger than its host is the user's way of stating the domain.
    joins_hosts = (device.nvlink_domain > device.devices_per_node) & (host_of(device, per_node) == per_node)
    domain = np.where(nvlink_domain == BLANK, joins_hosts * device.nvlink_domain, nvlink_domain)
    return Cluster(per_node, gbps, np.maximum(domain, per_node))


def host_of(device: Device, devices_per_node: Amount) -> Amount:
    """The devices under one operating system. A node larger than any host stands for a super-node."""
    if device.kind == "cpu":
        return devices_per_node
    return np.where(
        devices_per_node > _LARGEST_HOST,
        np.minimum(device.devices_per_node, devices_per_node),
        devices_per_node,
    )


def network_of(
    device: Device,
    devices_per_node: Amount,
    node_network_gbps: Amount,
    constants: Constants,
    nvlink_domain: Amount = None,
) -> Network:
    """The host, the domain and the network. The first two are one tier unless their links differ."""
    if nvlink_domain is None:
        nvlink_domain = cluster_of(device, devices_per_node).nvlink_domain
    host = host_of(device, devices_per_node)
    links = Tier(
        host,
        device.link_bandwidth_gb_s * 1e9,
        constants.link_efficiency,
        constants.link_latency_s,
        mesh_size=device.devices_per_node * device.full_mesh,
    )
    adapters = Tier(
        np.inf,
        node_network_gbps * (1e9 / 8) / devices_per_node,
        constants.network_efficiency,
        constants.network_latency_s,
        constants.congestion,
    )
    joins_hosts = nvlink_domain > host
    rings = constants.adapter_scaling, constants.adapter_gbps * (1e9 / 8)
    if not np.any(joins_hosts):
        return Network((links, adapters), *rings)
    domain = Tier(
        np.maximum(nvlink_domain, host),
        device.domain_bandwidth_gb_s * 1e9,
        constants.link_efficiency,
        constants.link_latency_s,
        segmented=joins_hosts,
    )
    is_uniform = domain.bandwidth == links.bandwidth and not device.full_mesh
    return Network((domain, adapters) if is_uniform else (links, domain, adapters), *rings)
