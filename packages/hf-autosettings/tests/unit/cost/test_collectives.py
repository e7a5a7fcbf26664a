"""Collectives on nodes of four, with links of 100 GB/s and an adapter of 10 GB/s for each device."""

from dataclasses import astuple, replace
from itertools import product

import numpy as np
import pytest
from pytest import approx

from cost_kit import ADAPTER, DEVICE, LINK, NEUTRAL
from hf_autosettings._cost.collectives import exposed_s, group_of
from hf_autosettings._spec.network import Network, Tier, network_of

GB = 1e9


def network(full_mesh=False, **constants):
    return network_of(replace(DEVICE, full_mesh=full_mesh), 4, 320, replace(NEUTRAL, **constants))


def test_a_ring_inside_a_node_sends_all_but_its_own_part_in_three_steps():
    group = group_of(4, 1, 16, network(link_efficiency=0.8, link_latency_s=1e-3))
    assert group.ring_s(GB) == approx(0.75 * GB / (0.8 * LINK) + 3e-3)
    assert group.ring_s(0, messages=5) == approx(15e-3)


def test_a_ring_across_nodes_has_an_adapter_for_each_member_of_a_node():
    slow = network(
        network_efficiency=0.6,
        congestion=0.1,
        adapter_scaling=0.5,
        link_latency_s=1e-3,
        network_latency_s=1e-2,
    )
    speed = 0.6 * ADAPTER / (1 + 0.1 * 3)  # Eight nodes are three doublings.
    assert group_of(32, 1, 32, slow).ring_s(GB) == approx(31 / 32 * GB / (speed * 4**0.5) + 3e-3 + 7e-2)
    assert group_of(16, 2, 32, slow).ring_s(GB) == approx(15 / 16 * GB / (speed * 2**0.5) + 1e-3 + 7e-2)
    assert group_of(8, 8, 64, slow).ring_s(GB) == approx(7 / 8 * GB / speed + 7e-2)


@pytest.mark.parametrize(("adapter_gbps", "gain"), [(80, 2), (160, 2 * 2**0.5), (320, 4), (800, 4)])
def test_devices_that_share_an_adapter_fill_it(adapter_gbps, gain):
    shared = network(adapter_scaling=0.5, adapter_gbps=adapter_gbps)
    assert group_of(8, 1, 8, shared).ring_s(GB) == approx(7 / 8 * GB / (gain * ADAPTER))
    assert group_of(2, 4, 8, shared).ring_s(GB) == approx(GB / 2 / ADAPTER)  # Four rings run at once.


@pytest.mark.parametrize(("devices", "speed"), [(3, LINK), (6, 2 * ADAPTER), (12, 2 * ADAPTER)])
def test_groups_of_three_straddle_nodes_of_four(devices, speed):
    """Ranks 3, 4 and 5 have two members in one node."""
    assert group_of(3, 1, devices, network()).ring_s(GB) == approx(2 / 3 * GB / speed)


def test_pairs_tile_a_node_of_four_but_not_with_a_stride_of_three():
    assert group_of(2, 1, 16, network()).ring_s(GB) == approx(GB / 2 / LINK)
    assert group_of(2, 3, 12, network()).ring_s(GB) == approx(GB / 2 / ADAPTER)


def test_a_group_of_four_that_straddles_nodes_of_six_has_two_members_in_each():
    sixes = network_of(DEVICE, 6, 480, NEUTRAL)
    assert group_of(4, 1, 12, sixes).ring_s(GB) == approx(3 / 4 * GB / (2 * ADAPTER))


def test_a_mesh_of_two_is_one_link():
    assert Tier(2, LINK, 1, 0, mesh_size=2).line_rate(2) == LINK


def test_an_all_to_all_takes_as_long_as_its_slower_fabric():
    assert group_of(4, 1, 8, network(link_latency_s=1e-3)).all_to_all_s(GB) == approx(0.75 * GB / LINK + 3e-3)
    assert group_of(8, 1, 8, network()).all_to_all_s(GB) == approx(0.5 * GB / ADAPTER)


@pytest.mark.parametrize(("peers", "share"), [(1, 1 / 4), (2, 1 / 3), (3, 2 / 3), (4, 1), (8, 1)])
def test_in_a_full_mesh_only_the_links_to_the_peers_carry(peers, share):
    assert network(full_mesh=True).tiers[0].line_rate(peers) == approx(share * LINK)


def test_a_transfer_crosses_the_slowest_tier_that_the_job_spans():
    mesh = network(full_mesh=True, link_efficiency=0.9, network_efficiency=0.5, congestion=0.3)
    assert [mesh.transfer_speed(devices) for devices in (4, 5)] == approx([0.9 * LINK / 3, 0.5 * ADAPTER])
    assert mesh.tiers[0].pair_speed() == approx(0.9 * LINK / 3)


def test_a_third_tier_needs_no_new_formula():
    tiers = (Tier(4, 100e9, 1, 1e-6), Tier(16, 20e9, 1, 1e-5), Tier(float("inf"), 1e9, 1, 1e-4))
    three = Network(tiers, adapter_scaling=1)
    assert group_of(16, 1, 64, three).ring_s(GB) == approx(15 / 16 * GB / (4 * 20e9) + 3e-6 + 3e-5)
    assert group_of(64, 1, 64, three).ring_s(GB) == approx(63 / 64 * GB / (16 * 1e9) + 3e-6 + 3e-5 + 3e-4)
    assert [three.transfer_speed(devices) for devices in (4, 16, 17)] == approx([100e9, 20e9, 1e9])


def test_overlapped_traffic_costs_a_share_of_what_is_hidden_and_all_of_the_rest():
    assert exposed_s(4, 10, loss=0.25) == approx(1)
    assert exposed_s(14, 10, loss=0.25) == approx(2.5 + 4)


def racks(domain=72, **device):
    return network_of(replace(DEVICE, **device), 4, 320, NEUTRAL, domain)


def test_a_domain_adds_a_tier_only_if_it_joins_hosts_over_other_links():
    assert [tier.devices for tier in racks(4, domain_bandwidth_gb_s=20).tiers] == [4, np.inf]
    assert [tier.devices for tier in racks().tiers] == [72, np.inf]
    assert [tier.devices for tier in racks(domain_bandwidth_gb_s=20).tiers] == [4, 72, np.inf]
    assert [tier.devices for tier in racks(full_mesh=True).tiers] == [4, 72, np.inf]


@pytest.mark.parametrize(
    ("size", "stride", "members"),
    [
        (64, 1, 64),
        (32, 1, 32),
        (16, 2, 16),
        (72, 1, 72),
        (256, 1, 64),
        (1024, 1, 64),
        (288, 1, 72),
        (32, 8, 8),
        (4, 64, 1),
        (2, 128, 1),
        (19, 8, 7),  # Nine fit a rack, so three racks hold 7, 6 and 6.
    ],
)
def test_a_job_takes_the_part_of_each_rack_that_its_groups_tile(size, stride, members):
    assert group_of(size, stride, 4 * size * stride, racks()).domain_members == members


def test_a_group_of_64_stays_on_the_fabric_and_one_of_256_has_64_adapters_a_rack():
    assert group_of(64, 1, 256, racks()).all_to_all_s(GB) == approx(63 / 64 * GB / LINK)
    assert group_of(256, 1, 256, racks()).all_to_all_s(GB) == approx(3 / 4 * GB / ADAPTER)
    slow = network_of(DEVICE, 4, 32, NEUTRAL, 72)
    assert group_of(256, 1, 256, slow).ring_s(GB) == approx(255 / 256 * GB / (64 * 1e9))


@pytest.mark.parametrize("device", [{}, {"domain_bandwidth_gb_s": 20}, {"full_mesh": True}])
def test_rows_with_different_domains_cost_what_each_does_alone(device):
    rows = list(product((1, 2, 3, 8, 64, 96), (1, 3, 4), (4, 16, 72)))
    size, stride, domain = np.array(rows).T
    together = astuple(group_of(size, stride, 1152, racks(domain, **device)))
    alone = [astuple(group_of(each, apart, 1152, racks(joined, **device))) for each, apart, joined in rows]
    assert np.transpose(together) == approx(np.array(alone), rel=1e-9, abs=0)


@pytest.mark.parametrize(
    ("size", "stride", "expected"),
    [
        (1, 1, (1, 0, 0)),
        (4, 1, (4, 1 / LINK, 0)),
        (16, 1, (4, 1 / LINK, 1 / ADAPTER)),
        (4, 4, (1, 0, 1 / ADAPTER)),
    ],
)
def test_a_group_tells_its_two_fabrics_apart(size, stride, expected):
    group = group_of(size, stride, 16, network())
    assert (group.domain_members, group.inner_s_per_byte, group.outer_s_per_byte) == approx(
        expected, abs=0, rel=1e-9
    )


def test_inside_a_domain_of_two_speeds_the_bytes_that_leave_the_host_set_the_pace():
    group = group_of(16, 1, 64, racks(16, domain_bandwidth_gb_s=20))
    assert group.inner_s_per_byte * GB == approx(12 / 15 / 20)


def test_a_pair_sends_each_byte_over_the_one_fabric_that_joins_it():
    near, far = (group_of(2, stride, 8, network()) for stride in (1, 4))
    assert (near.inner_s_per_byte, far.outer_s_per_byte) == approx((1 / LINK, 1 / ADAPTER))


@pytest.mark.parametrize(("size", "members"), [(185, 37), (180, 60), (155, 52)])
def test_equal_segments_must_fill_over_half_of_a_rack(size, members):
    racks = Network((Tier(72, LINK, 1, 0, segmented=True), Tier(float("inf"), ADAPTER, 1, 0)), 1)
    assert group_of(size, 1, size, racks).domain_members == members
