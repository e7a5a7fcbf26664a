"""Accelerators, read from data files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path

import numpy as np

from hf_autosettings._input.errors import InputError, unknown_name
from hf_autosettings._input.fields import Fields
from hf_autosettings._input.files import DATA, PathLike, check_version, read_object
from hf_autosettings._spec.constants import read_constants

GIB = 2**30
FORMAT_VERSION = 1
_STREAM_EFFICIENCY = 0.85  # Of the data sheet's memory bandwidth.
_A100_TFLOPS_PER_W = 312 / 400
_HOST_LINK_GB_S = 25.0  # What sixteen lanes of PCIe 4 reach.
_USUAL_POWER = (
    (312, 989, 2250),
    (400, 700, 1000),
)  # The bf16 TFLOP/s and the watts of an A100, H100 and B200.
# What a short name means where it fits several devices.
_USUAL = {
    **dict.fromkeys(("h100", "h100-sxm"), "h100-sxm-80gb"),
    **dict.fromkeys(("a100", "a100-sxm", "a100-80gb"), "a100-sxm-80gb"),
    **dict.fromkeys(("h20", "h20-sxm"), "h20-sxm-96gb"),
    **dict.fromkeys(("910c", "ascend-910c"), "ascend-a3"),
    "h100-80gb": "h100-sxm-80gb",
    "a100-40gb": "a100-sxm-40gb",
    "910b4": "ascend-910b4",
}


class Default:
    """Marks a number that nobody stated, so that `dataclasses.replace` works it out again from what changed."""


class DefaultInt(int, Default):
    pass


class DefaultFloat(float, Default):
    pass


@dataclass(frozen=True)
class Device:
    name: str
    kind: str  # gpu, npu or cpu.
    family: str  # Devices of one family share fitted constants.
    memory_gib: float
    runtime_gib: float  # Taken by the driver's context.
    bf16_tflops: float
    fp32_tflops: float
    fp8_tflops: float  # 0 without fp8.
    fp4_tflops: float  # 0 without fp4.
    power_w: float  # 0 where unknown.
    memory_bandwidth_gb_s: float
    devices_per_node: int
    link_bandwidth_gb_s: float  # One way, out of one device, over all its links.
    full_mesh: bool
    nvlink_domain: int  # Devices on one fast fabric: an NVLink domain, or an Ascend super-node.
    domain_bandwidth_gb_s: float  # One way, out of one device, to the other hosts of its domain.
    host_link_gb_s: float  # One way, from one device to its host's memory, as a copy reaches it.
    node_network_gbps: float
    tuned_attention_gain: float  # Of the vendor's attention kernel over FlashAttention 2.
    constants: Mapping[str, float] = field(hash=False)
    source: str = field(compare=False)  # The name or path that loads it again.

    def __post_init__(self) -> None:
        if isinstance(self.nvlink_domain, Default):
            vars(self)["nvlink_domain"] = DefaultInt(self.devices_per_node)
        if isinstance(self.domain_bandwidth_gb_s, Default):
            vars(self)["domain_bandwidth_gb_s"] = DefaultFloat(self.link_bandwidth_gb_s)

    @property
    def tflops_per_w(self) -> float:
        """What decides how far the clock falls under load. 0 for a device that is taken not to throttle."""
        if self.power_w:
            return self.bf16_tflops / self.power_w
        if self.kind != "gpu":
            return 0.0
        # Leaving the power out must not make a GPU faster, so it draws what is usual for its peak.
        peaks, watts = _USUAL_POWER
        peak = min(self.bf16_tflops, peaks[-1])
        return peak / float(np.interp(peak, peaks, watts))

    def clock_share(self, exponent: float) -> float:
        """What is left of the peak under load."""
        return float(max(self.tflops_per_w / _A100_TFLOPS_PER_W, 1) ** -exponent)

    @property
    def copy_speed(self) -> float:
        """Bytes a second that a memory-bound kernel moves."""
        return self.memory_bandwidth_gb_s * 1e9 * _STREAM_EFFICIENCY


def device_names() -> list[str]:
    return sorted(path.stem for path in (DATA / "devices").glob("*.json"))


def load_device(source: Device | PathLike) -> Device:
    if isinstance(source, Device):
        return source
    name = os.fspath(source).strip()
    if name.lower() in device_names():
        return _built_in(name.lower())
    if os.path.isfile(name) or name.lower().endswith(".json"):
        return _read(Path(name), os.path.abspath(name))
    short = "-".join(name.lower().replace("_", " ").split()).removeprefix("nvidia-")
    meant = [_USUAL[short]] if short in _USUAL else _devices_called(short)
    if len(meant) == 1:
        return _built_in(meant[0])
    if meant:
        raise InputError(f"the device {name!r} could be any of {', '.join(meant)}. Name one of them.")
    raise unknown_name("device", name, device_names(), ", or give the path of a device file")


def _devices_called(short: str) -> list[str]:
    """Those with all its words, or else the variants of its chip, as for 910b."""
    words, named = set(short.split("-")) - {"ascend"}, {name: name.split("-") for name in device_names()}
    chips = {name: parts[parts[0] == "ascend"] for name, parts in named.items()}
    exact = [name for name, parts in named.items() if chips[name] in words and words <= set(parts)]
    return exact or [name for name, chip in chips.items() if chip[:-1] in words and chip.startswith("910")]


@cache
def _built_in(name: str) -> Device:
    device = _read(DATA / "devices" / f"{name}.json", name)
    return _this_machine(device) if name == "cpu" else device


def _this_machine(core: Device) -> Device:
    """One `cpu` device is one of this machine's cores, with an equal share of its memory."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB / cores
    except (AttributeError, ValueError):  # Windows.
        memory_gib = core.memory_gib
    return replace(core, devices_per_node=cores, memory_gib=memory_gib)


def _read(path: Path, source: str) -> Device:
    file = Fields(read_object(path, "device file"), path)
    check_version(file.values.get("version", 1), FORMAT_VERSION, path)
    keys = {"version", "topology", "sources", *(each.name for each in fields(Device))}
    file = file.only(keys - {"full_mesh", "source"})
    name = file.text("name", default=path.stem)
    kind = file.text("kind", default="gpu").lower()
    topology = file.text("topology", default="switched").lower()
    for key, value, choices in (
        ("kind", kind, ("gpu", "npu", "cpu")),
        ("topology", topology, ("switched", "full_mesh")),
    ):
        if value not in choices:
            raise file.error(str(unknown_name(key, value, choices)))
    bf16_tflops = file.number("bf16_tflops")
    per_node = file.integer("devices_per_node", default=8)
    return Device(
        name=name,
        kind=kind,
        family=file.text("family", default=name).lower(),
        memory_gib=file.number("memory_gib"),
        runtime_gib=file.number("runtime_gib", default=0.8, zero_ok=True),
        bf16_tflops=bf16_tflops,
        fp32_tflops=file.number("fp32_tflops", default=bf16_tflops / 16),
        fp8_tflops=file.number("fp8_tflops", default=0, zero_ok=True),
        fp4_tflops=file.number("fp4_tflops", default=0, zero_ok=True),
        power_w=file.number("power_w", default=0, zero_ok=True),
        memory_bandwidth_gb_s=file.number("memory_bandwidth_gb_s"),
        devices_per_node=per_node,
        link_bandwidth_gb_s=file.number("link_bandwidth_gb_s"),
        full_mesh=topology == "full_mesh",
        nvlink_domain=file.integer("nvlink_domain", least=per_node)
        if file.has("nvlink_domain")
        else DefaultInt(),
        domain_bandwidth_gb_s=(
            file.number("domain_bandwidth_gb_s") if file.has("domain_bandwidth_gb_s") else DefaultFloat()
        ),
        host_link_gb_s=file.number("host_link_gb_s", default=_HOST_LINK_GB_S),
        node_network_gbps=file.number("node_network_gbps"),
        tuned_attention_gain=file.number("tuned_attention_gain", default=1.0),
        constants=read_constants(file.section("constants")),
        source=source,
    )
