"""Where checkpoints are kept. A new kind of store is a `Storage`, listed here by the scheme of its URLs."""

import os

from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.posix import PosixStorage

_STORES = {"": PosixStorage}


def open_storage(location: str | os.PathLike[str]) -> Storage:
    scheme, is_url, _ = (text := os.fspath(location)).partition("://")
    if not text or (store := _STORES.get(scheme + is_url if is_url else "")) is None:
        raise ValueError(f"`directory` must be a path on a mounted file system, not {location!r}.")
    return store(text)
