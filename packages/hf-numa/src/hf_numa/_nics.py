"""Chooses a rank's network adapter."""

from collections import Counter
from itertools import takewhile

from hf_numa._topology import Device, Topology


def fabric(nics: tuple[Device, ...]) -> list[Device]:
    """The adapters that training should use, without those for storage or management.

    Ranks can only talk within one link layer, so it is the one with the most bandwidth.
    """
    working = [nic for nic in nics if nic.active] or list(nics)

    def worth(layer: str | None) -> tuple[float, bool]:
        return sum(nic.rate_gbps or 0 for nic in working if nic.link_layer == layer), layer == "InfiniBand"

    best = max((nic.link_layer for nic in working), key=worth, default=None)
    chosen = [nic for nic in working if nic.link_layer == best]
    fastest = max((nic.rate_gbps or 0 for nic in chosen), default=0)
    # Below half, a rank is better off sharing a fast one.
    return [nic for nic in chosen if nic.rate_gbps is None or 2 * nic.rate_gbps >= fastest]


def nearest_nic(
    topology: Topology, nics: list[Device], device: Device | None, node: int, users: Counter[str]
) -> str | None:
    """One under the device's PCIe switch, else on the nearest node; of equals, with most bandwidth to spare."""
    home = device.node if device and device.node is not None else node
    bridges = device.bridges if device else ()

    def cost(nic: Device) -> tuple[float, int, float, int]:
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(bridges, nic.bridges, strict=False))
        distance = float("inf") if nic.node is None else topology.distance(home, nic.node)
        return distance, -len(list(shared)), -(nic.rate_gbps or 0) / (users[nic.name] + 1), users[nic.name]

    return min(nics, key=cost).name if nics else None
