"""RDMA NICs from sysfs."""

import os
import re
from collections.abc import Iterator

from hf_numa._errors import ArgumentError, as_integer
from hf_numa._read import pci
from hf_numa._read.sysfs import Root
from hf_numa._topology import Device, Health, Node

_CLASS = "sys/class/infiniband"


def read_nics(root: Root, nodes: tuple[Node, ...]) -> tuple[Device, ...]:
    names = sorted(root.names(_CLASS), key=lambda name: re.sub(r"[0-9]+", lambda n: n[0].zfill(9), name))
    all_mlx5 = all(re.fullmatch(r"mlx5_[0-9]+", name) for name in names)
    nics = []
    for position, name in enumerate(names):
        folder = f"{_CLASS}/{name}/device"
        ports = [
            _read_port(root, f"{_CLASS}/{name}/ports/{port}") for port in root.names(f"{_CLASS}/{name}/ports")
        ]
        active, rate_gbps, link_layer = max(ports, default=(True, 0.0, ""))
        nics.append(
            Device(
                kind="nic",
                index=int(name.removeprefix("mlx5_")) if all_mlx5 else position,
                name=name,
                pci=pci.normalize_address(os.path.basename(os.path.realpath(root.path(folder)))),
                node=pci.read_node(root, folder, nodes),
                bridges=pci.read_bridges(root, folder),
                active=active,
                link_layer=link_layer or None,
                rate_gbps=rate_gbps or None,
                physical_function=_physical_function(root.path(folder)),
            )
        )
    return tuple(nics)


def _physical_function(device: str) -> str | None:
    parent, name = os.path.split(os.path.realpath(device))
    owner = parent if ".sf." in name else os.path.realpath(f"{device}/physfn")  # as mlx5_core.sf.2
    return pci.normalize_address(os.path.basename(owner))


def _read_port(root: Root, folder: str) -> tuple[bool, float, str]:
    """Whether it works, its rate and its link layer, so that the best port sorts last."""
    rate = re.match(r"[0-9]{1,9}(\.[0-9]+)?", root.text(f"{folder}/rate") or "")  # 200 Gb/sec (4X HDR)
    active = "ACTIVE" in (root.text(f"{folder}/state") or "ACTIVE")
    return active, float(rate[0]) if rate else 0.0, root.text(f"{folder}/link_layer") or ""


class AdapterWatch:
    """`link_downed` counts since the driver was loaded, so only a rise says anything of this job."""

    def __init__(self, root: Root) -> None:
        self._root = root
        self._downed: dict[str, dict[str, int]] = {}  # by adapter and port

    def read(self) -> Iterator[Health]:
        root, names = self._root, self._root.names(_CLASS)
        for name in sorted({*names, *self._downed}):
            ports, before = f"{_CLASS}/{name}/ports", self._downed.get(name, {})
            texts = {port: root.text(f"{ports}/{port}/counters/link_downed") for port in root.names(ports)}
            now = {port: int(text) for port, text in texts.items() if text and text.isdecimal()}
            faults = [
                f"port {port} went down {count - before[port]} time(s)"
                for port, count in now.items()
                if count > before.get(port, count)
            ]
            if name not in names:
                yield Health("nic", name, ("has gone from /sys",))
            elif now:  # without the counter, there is nothing to vouch for
                self._downed[name] = now
                yield Health("nic", name, tuple(faults))


def pick_nic(nics: tuple[Device, ...], which: int | str) -> Device:
    """A name, or N of `mlx5_N`, or else the Nth NIC."""
    if not isinstance(which, str):
        which = as_integer(which, "i_ib, unless it is a name,")
    name = which if isinstance(which, str) else f"mlx5_{which}"
    for nic in nics:
        if nic.name == name:
            return nic
    if isinstance(which, int) and 0 <= which < len(nics):
        return nics[which]
    valid = ", ".join(nic.name for nic in nics) or "none"
    raise ArgumentError(f"There is no RDMA device {which!r}. Valid devices: {valid}.")
