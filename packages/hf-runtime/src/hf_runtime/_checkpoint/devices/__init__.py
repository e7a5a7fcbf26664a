"""Accelerators, which run behind their host. What is particular to a vendor has a file for each."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from hf_runtime._checkpoint.devices import cuda, npu


class _Vendor(Protocol):
    def pin(self, address: int, size_bytes: int) -> Callable[[], object]: ...
    def has_private_format(self, tensor: torch.Tensor) -> bool: ...


_VENDORS: dict[str, _Vendor] = {"cuda": cuda, "npu": npu}


def modules() -> dict[str, Any]:
    """By kind, those that this torch has, such as `torch.cuda`."""
    return {kind: getattr(torch, kind) for kind in _VENDORS if hasattr(torch, kind)}


def pin(kind: str, address: int, size_bytes: int) -> Callable[[], object]:
    """Lets devices of that kind write there while the host goes on. Returns what undoes it, or raises `OSError`."""
    if kind not in _VENDORS:
        raise OSError(f"no way is known for {kind} devices")
    return _VENDORS[kind].pin(address, size_bytes)


def has_private_format(tensor: torch.Tensor) -> bool:
    """Whether its bytes are not what its strides say. Only a copy of the whole tensor converts them."""
    vendor = None if tensor.is_cpu else _VENDORS.get(tensor.device.type)
    return vendor is not None and vendor.has_private_format(tensor)


@functools.cache
def side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def enter(stream: torch.Stream) -> None:
    """For a thread of ours, which would otherwise use the first device."""
    torch.accelerator.set_stream(stream)
    stream.query()  # a thread has no context, and so cannot pin, before its first call of the runtime


def catch_up() -> None:
    """Waits for the work that the script has queued. That is training time, and no save may excuse its hang."""
    if any(module.is_initialized() for module in modules().values()):
        torch.accelerator.current_stream().synchronize()
