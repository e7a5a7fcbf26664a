"""NVIDIA GPUs from `/proc` and `/sys`, numbered as torch numbers them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hf_numa._read import nvml, pci
from hf_numa._read.sysfs import Root
from hf_numa._read.visible import parse_cuda, select_cuda, warn_of_misspelling
from hf_numa._read.warn import warn_once
from hf_numa._topology import Device, Node

_GPUS = "proc/driver/nvidia/gpus"


@dataclass(frozen=True)
class _Card:
    address: str | None
    model: str
    uuid: str | None = None
    device_file: str | None = None


def read_gpus(root: Root, nodes: tuple[Node, ...], environ: Mapping[str, str]) -> tuple[Device, ...]:
    gpus = []
    for index, card in enumerate(_visible_cards(root, environ)):
        folder = card.address and pci.folder_of(card.address)
        node = pci.read_node(root, folder, nodes) if folder else None
        bridges = pci.read_bridges(root, folder) if folder else ()
        gpus.append(
            Device("gpu", index, card.model, card.address, node, bridges, device_file=card.device_file)
        )
    return tuple(gpus)


def why_no_gpu(root: Root, environ: Mapping[str, str]) -> str | None:
    """Where none was found: None if the machine has none, or they are hidden on purpose."""
    visible = environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not visible.strip()[:1].isdecimal() and not visible.startswith(("GPU-", "MIG-")):
        return None
    if count := len(_usable_cards(root)):
        hint = " A GPU that is not yet initialised tells its UUID only to nvidia-ml-py." * ("GPU-" in visible)
        return (
            f"CUDA_VISIBLE_DEVICES={visible!r} repeats a GPU, or starts with none of the {count} here.{hint}"
        )
    if _lacks_proc(root):
        return (
            f"There is an NVIDIA driver, but /{_GPUS} lists no GPU. Install nvidia-ml-py, so that NVML can."
        )
    return None


def _lacks_proc(root: Root) -> bool:
    """As under gVisor and WSL, which pass the GPUs through but not the driver's files."""
    if not root.live or root.names(_GPUS):
        return False
    return bool(root.numbered("dev", "nvidia")) or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1")


def _visible_cards(root: Root, environ: Mapping[str, str]) -> list[_Card]:
    cards = _usable_cards(root)
    value = environ.get("CUDA_VISIBLE_DEVICES")
    entries = list(range(len(cards))) if value is None else parse_cuda(value)
    if not cards or not entries:
        return []
    uuids = [card.uuid for card in cards]
    if isinstance(entries[0], int):
        if value and not all(re.fullmatch(r"\s*[+-]?[0-9]*\s*", entry) for entry in value.split(",")):
            warn_of_misspelling("CUDA_VISIBLE_DEVICES", value, len(select_cuda(entries, uuids)))
        if len({card.model for card in cards}) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            warn_once(
                "This machine mixes GPU models, which CUDA numbers fastest first, while hf_numa uses "
                "PCI order. Set CUDA_DEVICE_ORDER=PCI_BUS_ID so that the two agree."
            )
    elif entries[0].startswith("MIG-"):
        return [_mig_parent(root, str(entry), cards) for entry in entries]
    elif root.live:
        uuids = [card.uuid or nvml.uuid_of(str(card.address)) for card in cards]
    return [cards[position] for position in select_cuda(entries, uuids)]


def _usable_cards(root: Root) -> list[_Card]:
    cards = [_Card(*facts) for facts in nvml.cards()] if _lacks_proc(root) else []
    for name in root.names(_GPUS):
        address = pci.normalize_address(name)
        facts = root.fields(f"{_GPUS}/{name}/information")
        if address is None or "Yes" in (facts.get("GPU Excluded"), facts.get("Blacklisted")):
            continue
        uuid, minor = facts.get("GPU UUID", "?"), facts.get("Device Minor", "")
        device_file = f"/dev/nvidia{minor}" if minor.isdecimal() else None
        if device_file is None or _can_open(root, device_file):
            cards.append(
                _Card(address, facts.get("Model", "NVIDIA GPU"), None if "?" in uuid else uuid, device_file)
            )
    return sorted(cards, key=lambda card: str(card.address).zfill(16))


def _can_open(root: Root, device_file: str) -> bool:
    """A container's `/proc` lists all the host's GPUs, whichever it was given."""
    if root.live:
        if not os.path.exists("/dev/nvidiactl") and os.path.exists("/usr/bin/nvidia-modprobe"):
            return True  # CUDA will create the device files on first use
        # access(2) consults the device cgroup, without waking the GPU as open(2) would.
        return os.access(device_file, os.R_OK | os.W_OK)
    return not root.numbered("dev", "nvidia") or os.path.exists(root.path(device_file.lstrip("/")))


def _mig_parent(root: Root, mig_id: str, cards: list[_Card]) -> _Card:
    # Older drivers spell the parent out: MIG-GPU-<uuid>/<instance>/<compute instance>.
    spelled_out = select_cuda([mig_id.removeprefix("MIG-").partition("/")[0]], [card.uuid for card in cards])
    if spelled_out or len(cards) == 1:
        return cards[spelled_out[0] if spelled_out else 0]
    address = nvml.parent_address_of(mig_id) if root.live else None
    for card in cards:
        if card.address == address:
            return card
    warn_once(f"Only NVML knows which GPU holds {mig_id}, and it did not say. Is nvidia-ml-py installed?")
    return _Card(None, mig_id)
