"""Ascend NPUs from `npu-smi`, numbered as torch_npu numbers them. Their ids do not follow PCI order."""

import re
from collections.abc import Mapping

from hf_numa._errors import NumaError
from hf_numa._read import npu_smi, pci
from hf_numa._read.sysfs import Root
from hf_numa._read.tools import ask_once
from hf_numa._read.visible import select_ascend, warn_of_misspelling
from hf_numa._topology import Device, Node
from hf_numa._warn import warn_once

_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def read_npus(root: Root, nodes: tuple[Node, ...], environ: Mapping[str, str]) -> tuple[Device, ...]:
    try:
        chips = _chips(root)
    except NumaError as error:
        warn_once(str(error))
        return ()
    npus = []
    # A container's runtime counts from 0 while npu-smi may keep the host's ids, so go by position.
    for index, position in enumerate(select_ascend(environ.get(_VISIBLE), len(chips))):
        chip = chips[position]
        if chip.health.upper() not in ("OK", "WARNING"):
            warn_once(
                f"`npu-smi info` gives NPU {chip.id} the health {chip.health}. It is counted, but may not work. "
                f"Check it, or leave it out of {_VISIBLE}."
            )
        folder = chip.address and pci.folder_of(chip.address)
        node = pci.read_node(root, folder, nodes) if folder else None
        if node is None and len(nodes) > 1:
            node = pci.node_of_cpus(_affinities(root).get(chip.id, frozenset()), nodes)
        npus.append(
            Device(
                "npu",
                index,
                chip.name,
                chip.address,
                node,
                pci.read_bridges(root, folder) if folder else (),
                device_file=f"/dev/davinci{chip.id}",
                memory_bytes=chip.memory_bytes,
            )
        )
    if npus and not re.fullmatch(r"[0-9]+(,[0-9]+)*(,|,-1)?\s*", environ.get(_VISIBLE, "0")):
        warn_of_misspelling(_VISIBLE, environ[_VISIBLE], len(npus))
    return tuple(npus)


def why_no_npu(root: Root, environ: Mapping[str, str]) -> str | None:
    """Where none was found: None if the machine has none, or they are hidden on purpose."""
    visible = environ.get(_VISIBLE, "0")
    if not visible.strip()[:1].isdecimal():
        return None
    try:
        count = len(_chips(root))
    except NumaError as error:
        return str(error)
    if not count:
        return None
    return f"{_VISIBLE}={visible!r} hides all {count} NPUs. Its ids must ascend, be below {count}, and have no spaces."


def _chips(root: Root) -> list[npu_smi.Chip]:
    listing = _listing(root, "npu-smi-info.txt", "info")
    if listing is None and root.live and root.numbered("dev", "davinci"):
        raise NumaError("There are NPUs in /dev, but no npu-smi to list them. Mount it, or put it on PATH.")
    return [] if listing is None else npu_smi.parse_info(listing)


def _affinities(root: Root) -> dict[int, frozenset[int]]:
    try:
        return npu_smi.parse_topo(_listing(root, "npu-smi-topo.txt", "info", "-t", "topo") or "")
    except NumaError as error:
        warn_once(str(error))
        return {}


def _listing(root: Root, saved_as: str, *arguments: str) -> str | None:
    if not root.live:
        return root.listing(saved_as).strip() or None
    answer = ask_once(tool, *arguments) if (tool := npu_smi.find_npu_smi()) else None
    if isinstance(answer, NumaError):
        raise answer
    return answer
