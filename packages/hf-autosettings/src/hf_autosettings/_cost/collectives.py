"""What a collective costs on the links that its group really crosses.

Ranks are numbered with tp fastest, then cp and dp, then pp, as in every supported framework.
"""

import math
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.network import Network, Tier


@dataclass(frozen=True)
class Group:
    size: Amount
    ring_s_per_byte: Amount
    all_to_all_s_per_byte: Amount
    latency_s: Amount  # Of one trip round the ring.
    domain_members: Amount  # That share the fast fabric, counting the device itself.
    # For one byte that a device sends in an all-to-all: over the fast fabric, and over the network. 0 if unused.
    inner_s_per_byte: Amount
    outer_s_per_byte: Amount

    def ring_s(self, payload: Amount, messages: Amount = 1) -> Amount:
        """An all-gather or reduce-scatter of `payload` bytes in all; an all-reduce is one of each."""
        return payload * self.ring_s_per_byte + messages * self.latency_s

    def all_to_all_s(self, held: Amount, messages: Amount = 1) -> Amount:
        """Each device sends an equal part of `held` bytes to every member."""
        return held * self.all_to_all_s_per_byte + messages * self.latency_s


def group_of(size: Amount, stride: Amount, devices: Amount, network: Network) -> Group:
    """`size` ranks that are `stride` apart, in a job on `devices`. All tiers carry at once, so the slowest counts."""
    ring, all_to_all, latency_s = [], [], 0.0
    inner: Amount = 1
    domain_members: Amount = 1
    for tier in network.tiers:
        members = size if tier is network.tiers[-1] else _members(size, stride, tier, devices)
        members = np.maximum(members, inner)
        peers = np.ceil(members / inner)
        speed = tier.speed(peers)
        ring.append((members > inner) / (speed * network.ring_gain(tier, inner)))
        all_to_all.append((members - inner) / speed)
        latency_s += (peers - 1) * tier.latency_s
        domain_members, inner = inner, members
    return Group(
        size,
        (1 - 1 / size) * reduce(np.maximum, ring),
        reduce(np.maximum, all_to_all) / size,
        latency_s,
        domain_members,
        inner_s_per_byte=reduce(np.maximum, all_to_all[:-1]) / np.maximum(domain_members - 1, 1),
        outer_s_per_byte=all_to_all[-1] / np.maximum(size - domain_members, 1),
    )


def _members(size: Amount, stride: Amount, tier: Tier, devices: Amount) -> Amount:
    """How many of a group's members reach one another over this tier."""
    filled = _sharing(size, stride, tier.devices, devices)
    if not np.any(tier.segmented):
        return filled
    # A scheduler cuts the job where its groups end, and leaves the rest of each domain to other jobs.
    # Groups nest, so the cut that keeps the widest whole keeps the narrower ones whole too.
    pairs = np.asarray(size + 1j * np.maximum(np.floor(tier.devices / stride), 1))  # As one sortable key.
    kinds, kind = np.unique(pairs, return_inverse=True)
    segments = np.array([_segment(int(each.real), int(each.imag)) for each in kinds], dtype=float)
    return np.where(
        tier.segmented, np.where(size <= pairs.imag, size, segments[kind].reshape(pairs.shape)), filled
    )


@cache
def _segment(size: int, room: int) -> int:
    """A group's members in each domain, which has room for so many: 256 in racks of 72 are four times 64."""
    equal = (members for members in range(min(room, size), room // 2, -1) if size % members == 0)
    # Rather than leave half of each domain unused, the segments differ by one.
    return next(equal, math.ceil(size / math.ceil(size / room)))


def _sharing(size: Amount, stride: Amount, domain: Amount, devices: Amount) -> Amount:
    """How many of a group's members sit in one domain, such as a node."""
    # Groups that do not tile a domain straddle two here and there, and the slowest sets the pace.
    groups = domain / (size * stride)
    straddles = (groups > 1) & (groups != np.floor(groups)) & (devices > domain)
    return np.where(straddles, np.ceil(size / 2), np.clip(np.floor(domain / stride), 1, size))


def exposed_s(traffic_s: Amount, compute_s: Amount, loss: float) -> Amount:
    """The delay left when traffic runs beside compute."""
    return traffic_s - (1 - loss) * np.minimum(traffic_s, compute_s)
