"""Through torch_npu."""

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

_PINNED = 0x10000000  # ACL_HOST_REG_PINNED
_BASE_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW


def pin(address: int, size_bytes: int) -> Callable[[], object]:
    module = cast(Any, torch).npu
    if not hasattr(module, "npurt"):
        raise OSError("this torch_npu cannot")
    if status := int(module.npurt().npuHostRegister(address, size_bytes, _PINNED)):
        raise OSError(f"NPU error {status}")
    return functools.partial(module.npurt().npuHostUnregister, address)


def has_private_format(tensor: torch.Tensor) -> bool:
    get_format = getattr(sys.modules.get("torch_npu"), "get_npu_format", None)
    return get_format is not None and int(get_format(tensor)) not in _BASE_FORMATS
