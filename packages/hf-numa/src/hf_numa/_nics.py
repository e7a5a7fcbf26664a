"""Chooses a rank's network adapter."""

from collections import Counter
from itertools import takewhile

from hf_numa._topology import Device, Topology
from hf_numa._warn import warn_once


def fabric(nics: tuple[Device, ...]) -> list[Device]:
    """The adapters that training should use, without those for storage or management.

    Ranks can only talk within one link layer, so it is the one with the most bandwidth.
    """
    working = _one_for_each_port([nic for nic in nics if nic.active] or list(nics))

    def worth(layer: str | None) -> tuple[float, bool]:
        return sum(nic.rate_gbps or 0 for nic in working if nic.link_layer == layer), layer == "InfiniBand"

    best = max((nic.link_layer for nic in working), key=worth, default=None)
    chosen = [nic for nic in working if nic.link_layer == best]
    fastest = max((nic.rate_gbps or 0 for nic in chosen), default=0)
    # Below half, a rank is better off sharing a fast one.
    chosen = [nic for nic in chosen if nic.rate_gbps is None or 2 * nic.rate_gbps >= fastest]
    _warn_of_idle_fabric(nics, chosen, fastest)
    return chosen


def _one_for_each_port(nics: list[Device]) -> list[Device]:
    """Each virtual function reports its port's whole rate. The first stands in for an absent physical one."""
    taken = {(nic.pci, nic.link_layer) for nic in nics if not nic.physical_function}
    kept = []
    for nic in nics:
        port = nic.physical_function, nic.link_layer
        if not nic.physical_function or port not in taken:
            kept.append(nic)
            taken.add(port)
    return kept


def _warn_of_idle_fabric(nics: tuple[Device, ...], chosen: list[Device], fastest: float) -> None:
    active_layers = {nic.link_layer for nic in nics if nic.active}
    no_infiniband = "InfiniBand" not in active_layers
    missed = [
        nic.name
        for nic in nics
        if not nic.active
        and (
            not active_layers
            or (no_infiniband and nic.link_layer == "InfiniBand")
            or 0 < 2 * fastest < (nic.rate_gbps or 0)
        )
    ]
    if missed:
        kind = f"{chosen[0].link_layer or 'RDMA'}{f', {fastest:g} Gb/s' if fastest else ''}"
        outcome = f"ranks get {', '.join(nic.name for nic in chosen)} ({kind})"
        warn_once(
            f"No port of {', '.join(missed)} is active, so {outcome if active_layers else 'RDMA cannot work'}. "
            "See ibstat: an InfiniBand port that stays in INIT lacks a subnet manager."
        )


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
