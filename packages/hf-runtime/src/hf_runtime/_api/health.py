"""The state of this machine's accelerators, read without creating a device context."""

import contextlib
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from typing import Any

_log = logging.getLogger("hf_runtime")
_NPU_SMI_TIMEOUT_S = 10


def print_gpu_info(pid: int) -> bool:
    """Prints each GPU's memory and power state, and how much memory `pid` holds. False without NVML."""
    lines = _gpu_lines(pid)
    if lines is None:
        _log.warning("print_gpu_info did nothing: it needs an NVIDIA driver and nvidia-ml-py.")
        return False
    print("\n".join(lines), flush=True)
    return True


def device_health() -> list[str]:
    """A line for each device that can be asked."""
    try:
        from hf_numa import HealthWatch
    except ImportError:  # hf-numa is optional here, and it alone judges what the devices say
        npus = [f"NPUs (install hf-numa for a summary): {text}" for text in _npu_smi_text()]
        return [*(_gpu_lines(os.getpid()) or []), *npus]
    return [str(each) for each in HealthWatch().read() if each.kind != "nic"]  # a counter needs two readings


def _gpu_lines(pid: int) -> list[str] | None:
    try:
        import pynvml
    except ImportError:
        return None
    lines = []
    try:
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                try:
                    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                    lines.append(f"GPU {index}: {_describe(pynvml, gpu, pid)}")
                except pynvml.NVMLError as error:
                    lines.append(f"GPU {index}: does not answer ({error})")
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        _log.debug("NVML gave no answer: %s", error)
        return None
    return lines


def _describe(nvml: Any, gpu: Any, pid: int) -> str:
    memory = nvml.nvmlDeviceGetMemoryInfo(gpu)
    parts = [f"{memory.used >> 20} of {memory.total >> 20} MiB used"]
    with contextlib.suppress(nvml.NVMLError):  # not every model reports these
        parts.append(f"power state P{nvml.nvmlDeviceGetPowerState(gpu)}")
    with contextlib.suppress(nvml.NVMLError):
        users = nvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        parts.append(
            f"process {pid} holds {sum(u.usedGpuMemory or 0 for u in users if u.pid == pid) >> 20} MiB"
        )
    return ", ".join(parts)


def _npu_smi_text() -> Iterator[str]:
    if (tool := shutil.which("npu-smi")) is None:
        return
    try:
        listing = subprocess.run(
            [tool, "info"], capture_output=True, errors="replace", timeout=_NPU_SMI_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        yield f"npu-smi does not answer ({error})"
        return
    text = " ".join(re.sub(r"\+[-=+]+", "", listing.stdout + listing.stderr).split())
    yield f"npu-smi exited with {listing.returncode}, and printed: {text}"
