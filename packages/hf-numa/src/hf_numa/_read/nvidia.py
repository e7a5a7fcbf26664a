"""NVIDIA GPUs from `/proc` and `/sys`, numbered as torch numbers them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from hf_numa._errors import NumaError
from hf_numa._read import nvml, pci
from hf_numa._read.sysfs import Root
from hf_numa._read.tools import ask_once
from hf_numa._read.visible import parse_cuda, select_cuda, warn_of_misspelling
from hf_numa._topology import Device, Node
from hf_numa._warn import warn_once

_GPUS = "proc/driver/nvidia/gpus"
_NEEDS_NVML = f"There is an NVIDIA driver, but /{_GPUS} lists no GPU. Install nvidia-ml-py, so that NVML can."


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


def why_no_gpu(root: Root, environ: Mapping[str, str]) -> tuple[str | None, bool]:
    """Where none was found: why, and whether that is surely a fault.

    There is no reason if the machine has none, or they are hidden on purpose.
    """
    visible = environ.get("CUDA_VISIBLE_DEVICES", "0")
    if not visible.strip()[:1].isdecimal() and not visible.startswith(("GPU-", "MIG-")):
        return None, False
    if count := len(_usable_cards(root)):
        hint = " A GPU that is not yet initialised tells its UUID only to nvidia-ml-py." * ("GPU-" in visible)
        reason = f"CUDA_VISIBLE_DEVICES={visible!r} repeats a GPU, or starts with none of the {count} here."
        return reason + hint, True
    if _lacks_proc(root):
        return _NEEDS_NVML, True
    are_named = "CUDA_VISIBLE_DEVICES" in environ
    if root.names(_GPUS):
        return _why_none_opens(root, are_named)
    if root.live and isinstance(error := _ask_nvidia_smi(), NumaError):
        # A CPU node may have the tool from an image that it shares with GPU nodes.
        return f"{error} Load or reinstall the NVIDIA driver.", are_named
    return None, False


def _why_none_opens(root: Root, are_named: bool) -> tuple[str, bool]:
    """A CPU job on a GPU host has no device files in a container, and may not open them under Slurm."""
    listed = [root.fields(f"{_GPUS}/{name}/information").get("Device Minor") for name in root.names(_GPUS)]
    files = root.numbered("dev", "nvidia")
    has_stray_file = bool(files) and not any(str(minor) in listed for minor in files)
    reason = (
        f"/{_GPUS} lists {len(listed)} GPUs, but each is excluded or has no /dev/nvidiaN that can be opened. "
        "Give the job or its container their device files, or run nvidia-modprobe."
    )
    return reason, has_stray_file or (are_named and "nvidiactl" in root.names("dev"))


def _ask_nvidia_smi() -> str | NumaError:
    """The GPUs' addresses. Empty without the tool."""
    import shutil

    tool = shutil.which("nvidia-smi")
    return ask_once(tool, "--query-gpu=pci.bus_id", "--format=csv,noheader") if tool else ""


def _lacks_proc(root: Root) -> bool:
    """As under gVisor and WSL, which pass the GPUs through but not the driver's files."""
    if not root.live or root.names(_GPUS):
        return False
    if root.numbered("dev", "nvidia") or os.path.exists("/usr/lib/wsl/lib/libcuda.so.1"):
        return True
    listing = _ask_nvidia_smi()
    return isinstance(listing, str) and bool(re.search(r"^[0-9A-Fa-f]{4,8}:", listing, re.MULTILINE))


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
