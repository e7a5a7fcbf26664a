"""Names the built-in device that this machine has. A device that is only like a built-in one is refused."""

import logging
import os
import re
import subprocess

from hf_autosettings._input.errors import InputError
from hf_autosettings._spec.device import GIB, load_device

log = logging.getLogger("hf_autosettings")

# The whole of what the driver or npu-smi calls each, after the maker's name. Memory decides among several.
_REPORTED_AS = {
    "A100 SXM4? 40GB": ["a100-sxm-40gb"],
    "A100 SXM4? 80GB": ["a100-sxm-80gb"],
    "A100 PCIE 40GB": ["a100-pcie-40gb"],
    "A100 (80GB PCIE|PCIE 80GB)": ["a100-pcie-80gb"],
    "A800 SXM4? 80GB": ["a800-sxm-80gb"],
    "H100 (SXM5? )?80GB HBM3|H100 SXM5? 80GB": ["h100-sxm-80gb"],
    "H100": ["h100-sxm-80gb", "h100-sxm-96gb-hbm2e"],
    "H100 PCIE": ["h100-pcie-80gb"],
    "H100 NVL": ["h100-nvl-94gb"],
    "H800": ["h800-sxm-80gb"],
    "H200": ["h200-sxm-141gb"],
    "H20": ["h20-sxm-96gb"],
    "H20 3E": ["h20-sxm-141gb"],
    "GH200( (120|480)GB| 96GB HBM3)?": ["gh200-96gb"],  # 120 and 480 GB are the CPU's.
    "B200": ["b200-sxm-180gb"],
    "B300( SXM6( AC)?)?": ["b300-sxm-270gb"],
    "GB200": ["gb200-nvl72-186gb"],
    "GB300": ["gb300-nvl72-279gb"],
    "A10G": ["a10g-24gb"],
    "L40S": ["l40s-48gb"],
    "GEFORCE RTX 3090": ["rtx-3090-24gb"],
    "GEFORCE RTX 4090": ["rtx-4090-24gb"],
    "RTX A5000": ["rtx-a5000-24gb"],
    "RTX A6000": ["rtx-a6000-48gb"],
    "RTX 6000 ADA GENERATION": ["rtx-6000-ada-48gb"],
    "RTX PRO 6000 BLACKWELL WORKSTATION EDITION": ["rtx-pro-6000-96gb"],
    "910B1": ["ascend-910b1"],
    "910B2C?": ["ascend-910b2"],
    "910B3": ["ascend-910b3"],
    "910B4": ["ascend-910b4"],
    "910B4 1": ["ascend-910b4-64gb"],
    "910( 93[0-9]*)?": ["ascend-a3"],
}
# A tool reports the whole memory, of which torch sees up to 8% less. Some files' figures are estimates.
_REPORTED_OVER_USABLE = (0.97, 1.1)
_NVIDIA_SMI_TIMEOUT_S = 30
_WAY_OUT = (
    "Give --auto-settings-device a built-in name, or the path of a device file: JSON with memory_gib, "
    "bf16_tflops, memory_bandwidth_gb_s, link_bandwidth_gb_s and node_network_gbps."
)


def built_in_name(reported: str, memory_gib: float | None = None) -> str:
    model = (
        re.sub(r"[\s_-]+", " ", reported.upper())
        .strip()
        .removeprefix("NVIDIA")
        .removeprefix("ASCEND")
        .strip()
    )
    named = next((names for pattern, names in _REPORTED_AS.items() if re.fullmatch(pattern, model)), [])
    low, high = _REPORTED_OVER_USABLE
    fitting = [
        name for name in named if not memory_gib or low <= memory_gib / load_device(name).memory_gib <= high
    ]
    if len(fitting) != 1:
        size = f" with {memory_gib:.0f} GiB" if memory_gib else ""
        known = " or ".join(f"{name} ({load_device(name).memory_gib:g} GiB)" for name in named)
        verdict = f"could be {known}" if fitting else f"is not {known}" if named else "is no built-in device"
        raise InputError(f"this machine's {reported}{size} {verdict}. {_WAY_OUT}")
    if not memory_gib:
        log.warning(
            "the memory of this machine's %s is unknown, so its name alone makes it %s", reported, *fitting
        )
    if model == "910B2C":
        log.warning(
            "a 910B2C is planned as ascend-910b2, whose links join eight cards. "
            "In a server of 16, groups that span both halves will be slower than predicted."
        )
    return fitting[0]


def detect_device() -> str:
    try:
        import hf_numa
    except ImportError:
        raise InputError(
            "finding this machine's device needs hf-numa. Name it with --auto-settings-device."
        ) from None
    topology = hf_numa.read_topology()
    if topology.npus:
        # hf-numa has warned of an NPU whose row is damaged.
        npus = [npu for npu in topology.npus if npu.name not in ("NA", "N/A", "UNKNOWN")] or topology.npus
        found = [(npu.name, npu.memory_bytes and npu.memory_bytes / GIB) for npu in npus]
    elif topology.gpus:
        found = _describe_gpus({gpu.pci: gpu.name for gpu in topology.gpus})
    elif topology.uncounted:
        raise InputError(f"this machine's devices cannot be read. {' '.join(topology.uncounted)} {_WAY_OUT}")
    else:
        for doubt in topology.maybe_uncounted:
            log.warning("this machine has no usable GPU, so the plan is for its CPUs. %s %s", doubt, _WAY_OUT)
        return "cpu"
    names = sorted({built_in_name(*each) for each in dict.fromkeys(found)})
    if len(names) > 1:
        raise InputError(f"this machine mixes {' and '.join(names)}. {_WAY_OUT}")
    return names[0]


def _describe_gpus(names: dict[str | None, str]) -> list[tuple[str, float | None]]:
    """The name and GiB of the GPU at each address. `/proc` has no memory, nor a name before a GPU's first use."""
    query = ["--query-gpu=pci.bus_id,name,memory.total,mig.mode.current", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, errors="replace", timeout=_NVIDIA_SMI_TIMEOUT_S
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    found: dict[str | None, tuple[str, float | None]] = {pci: (name, None) for pci, name in names.items()}
    is_sliced = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
    for address, name, mib, mig in re.findall(r"^(\S+), (.+), (.+), (.+)$", listing, re.MULTILINE):
        # nvidia-smi has upper case, and a longer domain.
        if pci := next((pci for pci in names if pci and address.lower().endswith(pci)), None):
            found[pci] = name, int(mib) / 1024 if mib.isdecimal() else None
            is_sliced |= mig == "Enabled"
    if is_sliced:
        raise InputError(
            f"this machine's GPU is cut into MIG slices, which are no built-in device. {_WAY_OUT}"
        )
    return list(found.values())
