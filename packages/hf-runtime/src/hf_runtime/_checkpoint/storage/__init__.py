"""Where checkpoints are kept. A new kind of store is a `Storage`, listed here by the scheme of its URLs."""

import os
import re
from collections.abc import Callable

from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.objects import ObjectStorage
from hf_runtime._checkpoint.storage.posix import PosixStorage
from hf_runtime._checkpoint.storage.s3 import S3Storage

_STORES: dict[str, Callable[[str], Storage]] = {
    "file://": PosixStorage,
    "s3://": S3Storage,
    "s3a://": S3Storage,
}


def open_storage(location: str | os.PathLike[str]) -> Storage:
    """It sends no request."""
    if not (text := os.fspath(location)):
        raise ValueError("`directory` must be a path or a URL, and is empty.")
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        if re.match(r"(s3a?|gc?s|az|abfss?|oss|obs|hdfs):/", text):
            raise ValueError(
                "`directory` is a URL that has lost a slash. Pass it as a string, not as a Path."
            )
        return PosixStorage(text)
    if "::" in scheme or re.search(r"\?|^[^/]*:.*@", rest):  # a location is shown in logs and reports
        raise ValueError(
            "`directory` must be a plain URL, without a password, a query or a cache before it. "
            "Give credentials in the environment, or in the files that the store's library reads."
        )
    prefix = f"{scheme.lower()}://"
    return _STORES.get(prefix, ObjectStorage)(prefix + rest)
