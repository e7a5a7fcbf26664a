"""Whether this process holds a device."""

import contextlib
import os
import re
import sys

# NVML and npu-smi open the control nodes only; these are opened by a device runtime.
_RUNTIME_FILES = re.compile(r"/dev/(nvidia-uvm|davinci\d+)$")


def initialised_device() -> str | None:
    """Names the device runtime that this process has started, if any. Imports and starts nothing."""
    torch = sys.modules.get("torch")
    for kind in ("cuda", "npu", "xpu"):
        runtime = vars(torch).get(kind) if torch else None
        if getattr(runtime, "is_initialized", bool)():  # it may be half imported
            return kind.upper()
    for entry in os.scandir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if match := _RUNTIME_FILES.match(os.readlink(entry.path)):
                return "CUDA" if "nvidia" in match[1] else "NPU"
    return None
