"""Turns the results of `hf-dist-npu bench` into a device's link constants."""

from collections.abc import Sequence

import numpy as np

from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import PathLike, check_version, read_object
from hf_autosettings._spec.constants import HARDWARE
from hf_autosettings._spec.device import Device
from hf_autosettings._spec.framework import default_framework, load_framework
from hf_autosettings._spec.network import network_of
from hf_autosettings._spec.profile import Profile

_FORMAT, _FORMAT_VERSION = "hf-dist-npu-bench", 1
_TRIPS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}  # Round the ring.


def with_measured_network(
    profile: Profile, device: Device, paths: Sequence[PathLike]
) -> tuple[Profile, list[str]]:
    """The profile, and the constants that were set. One node or NVLink domain measures the links; several, the network."""
    values: dict[str, float] = {}
    for path in paths:
        file = Fields(read_object(path, "network benchmark"), path)
        if file.values.get("format") != _FORMAT:
            raise file.error(
                "this is not a network benchmark. Make one with `hf-dist-npu bench --output FILE`."
            )
        check_version(file.values.get("version"), _FORMAT_VERSION, path)
        if file.values.get("backend") == "gloo" and device.kind != "cpu":
            raise file.error(
                f"it measured gloo, not the links of {device.name}. Run the benchmark on those devices."
            )
        ranks = file.integer("ranks", least=2)
        nodes = file.integer("nodes", most=ranks)
        latency_s, speed = _ring(file, ranks)
        constants = profile.constants(device, load_framework(default_framework(device.kind)))
        network = network_of(device, device.devices_per_node, device.node_network_gbps, constants)
        links, *_, adapters = network.tiers
        if nodes == 1 or ranks <= device.nvlink_domain > device.devices_per_node:
            values["link_efficiency"] = speed / float(links.line_rate(ranks))
            values["link_latency_s"] = latency_s / (ranks - 1)
        else:
            expected = adapters.speed(nodes) * network.ring_gain(adapters, ranks / nodes)
            values["network_efficiency"] = adapters.efficiency * speed / float(expected)
            values["network_latency_s"] = latency_s / (nodes - 1)
    return (profile.with_values(HARDWARE, device.family, values) if values else profile), list(values)


def _ring(file: Fields, ranks: int) -> tuple[float, float]:
    """One trip's latency, from the smallest messages, and its bus bandwidth, from the largest."""
    results = [Fields(result, file.source) for result in file.items("results", dict)]
    trips = [
        (result.number("size_bytes"), result.number("latency_s") / _TRIPS[result.text("collective")])
        for result in results
        if result.text("collective") in _TRIPS
    ]
    if not trips:
        raise file.error(f"it has no result for {', '.join(_TRIPS)}. Run the benchmark with one of them.")
    sizes, times = np.array(trips).T
    largest = sizes >= sizes.max() / 2
    latency_s = float(np.median(times[sizes <= 2 * sizes.min()]))
    transfer_s = np.maximum(times[largest] - latency_s, times[largest] / 2)
    return latency_s, float(np.median(sizes[largest] * (1 - 1 / ranks) / transfer_s))
