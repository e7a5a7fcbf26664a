"""The log folder, laid out as torchrun's: RUN_ID_xxxx/attempt_N/LOCAL_RANK/{stdout,stderr}.log."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_spawn._exceptions import UsageError

STREAM_NAMES = {1: "stdout", 2: "stderr"}  # the descriptor is also the stream's bit in --redirects and --tee
FAILURE_FILE = "failure.json"


@dataclass(frozen=True)
class LogOptions:
    folder: Path | None
    redirects: tuple[int, ...]  # by local rank
    tee: tuple[int, ...]
    shown_ranks: frozenset[int]
    prefix: str
    filters: Mapping[int, tuple[bytes, ...]]  # by stream


class LogFolder:
    """Temporary, unless the user named it or sent output to it."""

    def __init__(self, options: LogOptions, run_id: str) -> None:
        discard = options.folder == Path(os.devnull)
        named = None if discard else options.folder
        self.is_kept = not discard and bool(named or any(options.redirects + options.tee))
        try:
            if named:
                named.mkdir(parents=True, exist_ok=True)
                (named / FAILURE_FILE).unlink(missing_ok=True)  # an earlier run's stays in its attempt folder
            prefix = re.sub(r"[^\w.-]", "_", run_id)[:100] + "_" if named else "hf-spawn_"
            self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=named))
        except OSError as error:
            place = named or "the temporary folder"
            raise UsageError(
                f"Cannot write logs in {place}: {error.strerror}. Give another --log-dir."
            ) from None
        self.root = named or self.path

    def new_attempt(self, number: int) -> Path:
        folder = self.path / f"attempt_{number}"
        folder.mkdir(parents=True, exist_ok=True)  # a change of nodes keeps the number
        return folder

    def close(self) -> None:
        if not self.is_kept:
            shutil.rmtree(self.path, ignore_errors=True)


class LogFile:
    """Appends, and gives up with one warning if it cannot: a full disk must not end the job."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._file = path.open("ab", buffering=0)

    def write(self, data: bytes) -> None:
        try:
            while data and not self._file.closed:
                data = data[self._file.write(data) :]
        except OSError as error:
            self._warn(f"cannot write {self._file.name} any more: {error.strerror}")
            self.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


class LineFilter:
    """Copies the lines of one stream that hold any of `texts`."""

    def __init__(self, file: LogFile, prefix: bytes, texts: Sequence[bytes]) -> None:
        self._file = file
        self._prefix = prefix
        self._texts = texts
        self._rest = b""

    def write(self, data: bytes) -> None:
        *lines, rest = (self._rest + data).split(b"\n")
        self._rest = rest[-(1 << 20) :]  # a progress bar is one endless line
        for line in lines:
            if any(text in line for text in self._texts):
                self._file.write(self._prefix + line + b"\n")
