"""The log folder, laid out as torchrun's: RUN_ID_xxxx/attempt_N/LOCAL_RANK/{stdout,stderr}.log."""

import errno
import os
import re
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hf_spawn._errors import UsageError
from hf_spawn._output.sink import Sink
from hf_spawn._protocol import contract

STREAM_NAMES = {1: "stdout", 2: "stderr"}  # the descriptor is also the stream's bit in --redirects and --tee
FAILURE_FILE = "failure.json"
_STALL_S = 2.0
_stalled: list[threading.Thread] = []


def unless_stalled(work: Callable[[], object]) -> None:
    """Do file work in a thread. Raises its OSError, or TimeoutError if the file system does not answer."""
    errors: list[OSError] = []

    def run() -> None:
        try:
            work()
        except OSError as error:
            errors.append(error)

    _stalled[:] = [thread for thread in _stalled if thread.is_alive()]
    thread = threading.Thread(target=run, name="log-folder", daemon=True)
    thread.start()
    thread.join(0 if _stalled else _STALL_S)
    if thread.is_alive():
        _stalled.append(thread)
        raise TimeoutError(errno.ETIMEDOUT, "the file system does not answer")
    if errors:
        raise errors[0]


@dataclass(frozen=True)
class LogOptions:
    folder: Path | None
    redirects: tuple[int, ...]  # by local rank
    tee: tuple[int, ...]
    shown_ranks: frozenset[int]
    prefix: str
    filters: Mapping[int, tuple[bytes, ...]]  # by stream


class LogFolder:
    """On disk only if the user named it or sent output to it, so that a killed job leaves nothing."""

    def __init__(self, options: LogOptions, run_id: str) -> None:
        discard = options.folder == Path(os.devnull)
        named = None if discard else options.folder
        self.is_kept = not discard and bool(named or any(options.redirects + options.tee))
        self.path = self._temporary = Path(tempfile.gettempdir(), f"hf-spawn_{os.urandom(8).hex()}")
        self.root = named or self.path
        self.named = self.root if self.is_kept else None
        self._made: dict[Path, bool] = {}
        try:
            if named:
                named.mkdir(parents=True, exist_ok=True)
                (named / FAILURE_FILE).unlink(missing_ok=True)  # an earlier run's stays in its attempt folder
                self.path = Path(
                    tempfile.mkdtemp(prefix=re.sub(r"[^\w.-]", "_", run_id)[:100] + "_", dir=named)
                )
            elif self.is_kept:
                self.path.mkdir(0o700)
        except OSError as error:
            raise UsageError(
                f"Cannot write logs in {self.root}: {error.strerror}. Give another --log-dir."
            ) from None

    def attempt_folder(self, attempt: int) -> Path | None:
        """None where logs are not kept, or the folder cannot be made."""
        folder = self.path / f"attempt_{attempt}"
        return folder if self.is_kept and self._make(folder) else None

    def file(self, attempt: int, name: str) -> Path:
        """If its folder cannot be made, whoever opens the file finds that out."""
        if not self.is_kept:
            return Path(os.devnull)
        path = self.path / f"attempt_{attempt}" / name
        self._make(path.parent)
        return path

    def error_file(self, attempt: int, local_rank: int) -> Path:
        """Where torch's @record may write."""
        folder = self.path / f"attempt_{attempt}" / str(local_rank)
        if self.is_kept and self._make(folder):
            return folder / "error.json"
        return Path(f"{self._temporary}_{attempt}_{local_rank}.json")

    def stop_mark(self, attempt: int, local_rank: int) -> Path:
        """Named after the error file, so that a rank finds it with no variable beyond torchrun's."""
        return self.error_file(attempt, local_rank).with_suffix(contract.STOPPED_SUFFIX)

    def close(self) -> None:
        for path in self._temporary.parent.glob(f"{self._temporary.name}_*"):
            path.unlink(missing_ok=True)

    def _make(self, folder: Path) -> bool:
        """The first answer holds, so that a rank's error file and its stop mark stay side by side."""
        if folder not in self._made:
            try:
                unless_stalled(lambda: folder.mkdir(parents=True, exist_ok=True))
                self._made[folder] = True
            except OSError:
                self._made[folder] = False
        return self._made[folder]


class LogFile:
    """Appends, and never waits or raises: a full or stalled disk must not hold up or end the job."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        def open_fd() -> int:
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

        self._warn = warn
        self._warnings: list[str] = []  # `warn` is not for the sink's thread to call
        self._sink = Sink(str(path), open_fd, keeps_all=True, on_loss=self._warnings.append)

    def write(self, data: bytes) -> None:
        self._sink.write(data)
        self._pass_on_warnings()

    def close(self) -> None:
        self._sink.close()
        self._pass_on_warnings()

    def _pass_on_warnings(self) -> None:
        while self._warnings:
            self._warn(self._warnings.pop())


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
