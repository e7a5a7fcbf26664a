"""Any store that fsspec has a URL for."""

import contextlib
import errno
import functools
import io
import logging
import math
import os
import random
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any, Protocol, TypeVar

from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._errors import CheckpointError

_log = logging.getLogger("hf_runtime")
_T = TypeVar("_T")
PART_BYTES = 16 << 20
_PATIENCE_S = 120.0
_SILENT_S = 5.0
_MISTAKES = re.compile(r"Profile|Config|Region|Validation|Invalid|PermanentRedirect")
_LASTING = (errno.EINVAL, errno.ENOSYS, errno.EMSGSIZE, errno.ENAMETOOLONG, errno.ENOSPC, errno.EDQUOT)
_LIBRARIES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}


class DeniedError(CheckpointError):
    pass


class Upload(Protocol):
    def add(self, part: bytearray) -> None: ...

    def finish(self) -> None: ...


@functools.cache
def _connect(location: str, _pid: int) -> tuple[Any, str]:
    """A client does not survive a fork."""
    scheme = location.partition("://")[0]
    try:
        import fsspec

        if scheme not in fsspec.available_protocols():
            raise CheckpointError(f"fsspec knows no {scheme}://. Correct the URL, or install its library")
        client, root = fsspec.url_to_fs(location, use_listings_cache=False, skip_instance_cache=True)
    except ImportError:
        library = _LIBRARIES.get(scheme, f"fsspec, and its library for {scheme}://")
        extra = ", or hf-runtime with its s3 extra" * (library == "s3fs")
        raise CheckpointError(f"a library is missing. Install {library}{extra}") from None
    if scheme == "s3":  # its two layers of tries would outlast our patience, and in silence
        client.retries, client.config_kwargs = (
            1,
            {"retries": {"total_max_attempts": 1}} | client.config_kwargs,
        )
    return client, root.rstrip("/")


class ObjectStorage(Storage):
    _UNFIT = r"[*\[]|[^/]//+[^/]|(^|/)\.\.?(/|$)"
    """What a library would take for a pattern, or a server for another name."""

    def __init__(self, location: str) -> None:
        scheme, _, rest = location.partition("://")
        if not rest.strip("/"):
            raise ValueError(f"{location} names no bucket. Write it as {scheme}://bucket/run.")
        if unfit := re.search(self._UNFIT, rest):
            raise ValueError(f"{location} cannot have {unfit[0]!r} in it. Choose a plainer name.")
        super().__init__(location.rstrip("/"))
        self._thread, self._warned_at = threading.local(), -math.inf

    @contextlib.contextmanager
    def without_retries(self) -> Iterator[None]:
        self._thread.is_hurried = True
        try:
            yield
        finally:
            self._thread.is_hurried = False

    @property
    def client(self) -> Any:
        return _connect(self.location, os.getpid())[0]

    def path(self, name: str) -> str:
        return f"{_connect(self.location, os.getpid())[1]}/{name}".rstrip("/")

    def ask(self, action: str, name: str, request: Callable[[], _T], *, repeats: bool = True) -> _T:
        """Outlasts passing errors. No words of the library's are passed on, as they can hold credentials."""
        began_at, pause_s = time.monotonic(), 0.1
        while True:
            try:
                return request()
            except CheckpointError:
                raise
            except Exception as error:  # noqa: BLE001 - each library has errors of its own
                traceback.clear_frames(error.__traceback__)  # their cycles would keep our callers' tensors
                failure, number, kind = type(error), getattr(error, "errno", None), self._kind(error)
            what = f"{action} {self.location}/{name} failed with {kind}"
            if issubclass(failure, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, f"{name} is missing")
            if issubclass(failure, FileExistsError) or kind == "PreconditionFailed":
                raise FileExistsError(errno.EEXIST, f"{name} exists")
            if issubclass(failure, PermissionError) or kind.endswith("CredentialsError"):
                raise DeniedError(f"{what}. Check the credentials, and that they allow it")
            if (
                failure in (ValueError, TypeError, NotImplementedError)
                or number in _LASTING
                or _MISTAKES.search(kind)
            ):
                raise CheckpointError(f"{what}. Check the URL and the store's settings")
            if not repeats:
                raise OSError(errno.EAGAIN, what)
            if (waited_s := time.monotonic() - began_at) > _PATIENCE_S or getattr(
                self._thread, "is_hurried", False
            ):
                raise CheckpointError(
                    f"{what} for {waited_s:.0f} s. That is no damage, so nothing was skipped. "
                    "Check the store's address and health, and start again"
                )
            if waited_s > _SILENT_S and time.monotonic() - self._warned_at > _PATIENCE_S:
                self._warned_at = time.monotonic()
                _log.warning("The store is slow or down: %s. It is tried for %.0f s.", what, _PATIENCE_S)
            time.sleep(
                pause_s * (0.5 + random.SystemRandom().random())
            )  # the script's random state is its own
            pause_s = min(2 * pause_s, 5.0)

    def _kind(self, error: Exception) -> str:
        return type(error).__name__

    def check(self, *, will_write: bool) -> None:
        try:
            self.names()
            if will_write:
                self.put(name := f".probe-{os.urandom(6).hex()}", b"")
                self.get(name)
                self.delete(name)
        except FileNotFoundError:
            bucket = self.location.partition("://")[2].partition("/")[0]
            raise CheckpointError(f"there is no bucket {bucket}. Create it, or correct the URL") from None

    def get(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        span = {} if end is None else {"start": start, "end": end}
        return self.ask("reading", name, lambda: bytes(self.client.cat_file(self.path(name), **span)))

    def size(self, name: str) -> int:
        return self.ask("reading", name, lambda: int(self.client.size(self.path(name))))

    def open_read(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_Download(self, name), 1 << 18)

    def put(self, name: str, data: bytes) -> None:
        def put() -> None:
            if self.client.async_impl:
                self.client.pipe_file(self.path(name), data)
            else:  # a file server shows what is being written, so that is done apart
                self.client.pipe_file(draft := self._prepared(f".{os.urandom(6).hex()}.part"), data)
                self.client.mv(draft, self._prepared(name))

        self.ask("writing", name, put)

    def _prepared(self, name: str) -> str:
        if not self.client.async_impl:  # the others have no folders, and would make a bucket
            self.client.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)
        return self.path(name)

    @contextlib.contextmanager
    def open_write(self, name: str) -> Iterator[IO[bytes]]:
        with contextlib.ExitStack() as stack:
            parts: Any = _Parts(lambda: stack.enter_context(self._upload(name)))
            yield parts
            parts.finish(functools.partial(self.put, name))

    @contextlib.contextmanager
    def _upload(self, name: str) -> Iterator[Upload]:
        yield _Stream(
            self, name, self.ask("writing", name, lambda: self.client.open(self._prepared(name), "wb"))
        )

    def names(self, prefix: str = "") -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            paths = self.ask("listing", prefix, lambda: self.client.ls(self.path(prefix), detail=False))
            own = self.path(prefix).strip("/")
            return [path.strip("/").rpartition("/")[2] for path in paths if path.strip("/") != own]
        return []

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.ask("deleting", name, lambda: self.client.rm(self.path(name), recursive=True))

    @property
    def is_concurrent(self) -> bool:
        return bool(self.client.async_impl)


class _Download(io.RawIOBase):
    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name, self._at, self._size = storage, name, 0, storage.size(name)

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._at + len(buffer), self._size)
        data = self._storage.get(self._name, self._at, end) if end > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class _Parts:
    """Cuts a file into parts. One that has only one is sent in a single request."""

    def __init__(self, begin: Callable[[], Upload]) -> None:
        self._begin, self._part, self._count, self._size = begin, bytearray(), 0, 0
        self._upload: Upload | None = None

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        self._part += data
        self._size += len(data)
        if len(self._part) >= PART_BYTES << self._count // 2000:  # S3 takes 10,000 parts
            self._upload = self._upload or self._begin()
            self._upload.add(self._part)
            self._part, self._count = bytearray(), self._count + 1
        return len(data)

    def finish(self, put: Callable[[bytes], None]) -> None:
        if self._upload is None:
            put(bytes(self._part))
            return
        if self._part:
            self._upload.add(self._part)
        self._upload.finish()


class _Stream:
    """A library's own file cannot take a part again, so after a passing error the caller writes it all anew."""

    def __init__(self, storage: ObjectStorage, name: str, file: Any) -> None:
        self._ask, self._file = functools.partial(storage.ask, "writing", name, repeats=False), file

    def add(self, part: bytearray) -> None:
        self._ask(lambda: self._file.write(part))

    def finish(self) -> None:
        self._ask(self._file.close)
