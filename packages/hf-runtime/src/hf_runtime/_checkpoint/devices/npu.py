"""Through torch_npu."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

_PINNED = 0x10000000  # ACL_HOST_REG_PINNED


def pin(address: int, size_bytes: int) -> Callable[[], object]:
    module = cast(Any, torch).npu
    if not hasattr(module, "npurt"):
        raise OSError("this torch_npu cannot")
    if status := int(module.npurt().npuHostRegister(address, size_bytes, _PINNED)):
        raise OSError(f"NPU error {status}")
    return functools.partial(module.npurt().npuHostUnregister, address)
