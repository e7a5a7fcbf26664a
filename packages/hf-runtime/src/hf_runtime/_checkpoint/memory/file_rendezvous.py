"""Lets processes whose job has ended meet and talk through its checkpoint folder, which is all that they share."""

import contextlib
import itertools
import os
import pickle
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hf_runtime._errors import CheckpointError

_PREFIX = ".last-snapshot-"
_POLL_S = 0.02
_HEARTBEAT_S = 1.0
_SILENCE_S = 30.0


class Group:
    """Gathers and scatters as a `Tree` does."""

    def __init__(self, folder: Path, members: list[str], name: str) -> None:
        self.rank, self.size = members.index(name), len(members)
        self._folder, self._members, self._numbers = folder, members, itertools.count()

    def gather(self, data: bytes) -> list[bytes]:
        number = next(self._numbers)
        if self.rank:
            _put(self._folder / f"{number}-{self.rank}", data)
            return [data]
        return [data, *(self._get(f"{number}-{rank}", rank) for rank in range(1, self.size))]

    def scatter(self, by_rank: list[bytes]) -> bytes:
        number = next(self._numbers)
        if self.rank:
            return self._get(f"{number}-{self.rank}", 0)
        for rank in range(1, self.size):
            _put(self._folder / f"{number}-{rank}", by_rank[rank])
        return by_rank[0]

    def _get(self, name: str, sender: int) -> bytes:
        while True:
            is_alive = _is_fresh(self._folder / f"{self._members[sender]}.alive")
            if name in os.listdir(self._folder):  # NFS would remember a failed open
                return (self._folder / name).read_bytes()
            if not is_alive:
                raise CheckpointError("another node stopped while it was being written")
            time.sleep(_POLL_S)


@contextlib.contextmanager
def attend(
    directory: Path, topic: str, name: str, offer: Any, is_enough: Callable[[list[Any], float], bool]
) -> Iterator[tuple[Group, list[Any]] | None]:
    """The group and its members' offers. None for one who comes too late."""
    folder, done = directory / f"{_PREFIX}{topic}", threading.Event()
    folder.mkdir(0o700, exist_ok=True)
    (alive := folder / f"{name}.alive").touch()

    def beat() -> None:
        while not done.wait(_HEARTBEAT_S):
            with contextlib.suppress(OSError):
                os.utime(alive)

    threading.Thread(target=beat, daemon=True).start()
    try:
        _put(folder / f"{name}.offer", pickle.dumps(offer))
        offers, began = {}, time.monotonic()
        while "members" not in (names := os.listdir(folder)):
            for each in names:
                if each.endswith(".offer") and each[:-6] not in offers:
                    offers[each[:-6]] = pickle.loads((folder / each).read_bytes())
            if is_enough(list(offers.values()), time.monotonic() - began):
                (draft := folder / f"{name}.members").mkdir()
                (draft / "offers").write_bytes(pickle.dumps(offers))
                with contextlib.suppress(OSError):  # only the first rename succeeds
                    draft.rename(folder / "members")
                break
            time.sleep(_POLL_S)
        offers = pickle.loads((folder / "members" / "offers").read_bytes())
        yield (Group(folder, list(offers), name), list(offers.values())) if name in offers else None
    finally:
        done.set()
        alive.unlink(missing_ok=True)
        if not _is_attended(folder):
            shutil.rmtree(folder, ignore_errors=True)


def wait_for_all(directory: Path) -> None:
    """Until no meeting is under way. It clears away those whose members were killed."""
    for folder in directory.glob(f"{_PREFIX}*"):
        while _is_attended(folder):
            time.sleep(_POLL_S)
        shutil.rmtree(folder, ignore_errors=True)


def _is_attended(folder: Path) -> bool:
    try:
        return any(_is_fresh(folder / name) for name in os.listdir(folder) if name.endswith(".alive"))
    except OSError:
        return False


def _is_fresh(path: Path) -> bool:
    try:
        with path.open("rb") as file:  # opening it makes NFS ask the server
            return abs(time.time() - os.fstat(file.fileno()).st_mtime) < _SILENCE_S
    except OSError:
        return False


def _put(path: Path, data: bytes) -> None:
    (draft := path.with_name(f"{path.name}.part")).write_bytes(data)
    draft.rename(path)
