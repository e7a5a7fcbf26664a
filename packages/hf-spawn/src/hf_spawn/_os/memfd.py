"""Files in memory. conda's Python is built against an old glibc, and so lacks `os.memfd_create`."""

import ctypes
import os

_CLOSE_ON_EXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str, flags: int = _CLOSE_ON_EXEC) -> int:
    descriptor: int = _libc.memfd_create(os.fsencode(name), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
