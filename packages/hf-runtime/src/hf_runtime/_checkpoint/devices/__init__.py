"""Accelerators, which run behind their host. Only pinning is particular to a vendor, and has a file for each."""

from collections.abc import Callable

import torch

from hf_runtime._checkpoint.devices import cuda, npu

_PINS = {"cuda": cuda.pin, "npu": npu.pin}


def pin(kind: str, address: int, size_bytes: int) -> Callable[[], object]:
    """Lets devices of that kind write there while the host goes on. Returns what undoes it, or raises `OSError`."""
    if kind not in _PINS:
        raise OSError(f"no way is known for {kind} devices")
    return _PINS[kind](address, size_bytes)


def catch_up() -> None:
    """Waits for the work that the script has queued. That is training time, and no save may excuse its hang."""
    for kind in _PINS:
        if hasattr(torch, kind) and getattr(torch, kind).is_initialized():
            torch.accelerator.current_stream().synchronize()
