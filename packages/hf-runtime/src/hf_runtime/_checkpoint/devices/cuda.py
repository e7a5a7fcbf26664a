"""Through the driver. The runtime's call leaves its error pending, and torch raises that at the next kernel."""

import ctypes
import functools
from collections.abc import Callable

import torch

_PORTABLE = 1


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def pin(address: int, size_bytes: int) -> Callable[[], object]:
    driver, context, start = _driver(), ctypes.c_void_p(), ctypes.c_void_p(address)
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if status := driver.cuMemHostRegister_v2(start, ctypes.c_size_t(size_bytes), _PORTABLE):
        raise OSError(f"CUDA error {status}")

    def unpin() -> None:
        driver.cuCtxPushCurrent_v2(context)  # the calling thread may have none
        driver.cuMemHostUnregister(start)
        driver.cuCtxPopCurrent_v2(None)

    return unpin


def has_private_format(tensor: torch.Tensor) -> bool:
    return False
