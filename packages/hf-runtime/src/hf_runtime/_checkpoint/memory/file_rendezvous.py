"""Lets processes whose job has ended meet and talk through its checkpoints' store, which is all that they share."""

import contextlib
import itertools
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any

from hf_runtime._checkpoint.storage.base import Storage
from hf_runtime._checkpoint.storage.notes import Heartbeat, if_possible
from hf_runtime._checkpoint.storage.retry import with_retries
from hf_runtime._errors import CheckpointError

_PREFIX = ".last-snapshot-"
_HEARTBEAT_S = 2.0
_SILENCE_S = 30.0


class Group:
    """Gathers and scatters as a `Tree` does."""

    def __init__(self, storage: Storage, folder: str, members: list[str], name: str) -> None:
        self.rank, self.size = members.index(name), len(members)
        self._storage, self._folder, self._members, self._numbers = (
            storage,
            folder,
            members,
            itertools.count(),
        )

    def gather(self, data: bytes) -> list[bytes]:
        number = next(self._numbers)
        if self.rank:
            self._storage.put(f"{self._folder}/{number}-{self.rank}", data)
            return [data]
        return [
            data,
            *self._storage.each(lambda rank: self._get(f"{number}-{rank}", rank), range(1, self.size)),
        ]

    def scatter(self, by_rank: list[bytes]) -> bytes:
        number = next(self._numbers)
        if self.rank:
            return self._get(f"{number}-{self.rank}", 0)
        self._storage.each(
            lambda rank: self._storage.put(f"{self._folder}/{number}-{rank}", by_rank[rank]),
            range(1, self.size),
        )
        return by_rank[0]

    def _get(self, name: str, sender: int) -> bytes:
        storage = self._storage
        for _ in _polls():
            is_alive = _is_fresh(storage, f"{self._folder}/{self._members[sender]}.alive")
            may_open = not storage.folder or name in storage.names(
                self._folder
            )  # NFS remembers a failed open
            if may_open and (data := storage.find(f"{self._folder}/{name}")) is not None:
                return data
            if not is_alive:
                break
        raise CheckpointError("another node stopped while it was being written")


@contextlib.contextmanager
def attend(
    storage: Storage, topic: str, name: str, offer: Any, is_enough: Callable[[list[Any], float], bool]
) -> Iterator[tuple[Group, list[Any]] | None]:
    """The group and its members' offers. None for one who comes too late."""
    folder, offers = f"{_PREFIX}{topic}", dict[str, Any]()
    beat = Heartbeat(storage, f"{folder}/{name}.alive", lambda: repr(time.time()).encode(), _HEARTBEAT_S)
    try:
        storage.put(f"{folder}/{name}.offer", pickle.dumps(offer))
        for waited_s in _polls():
            if "members" in (names := storage.names(folder)) and storage.find(f"{folder}/members/offers"):
                break
            new = [each[:-6] for each in names if each.endswith(".offer") and each[:-6] not in offers]
            found = storage.each(storage.get, (f"{folder}/{each}.offer" for each in new))
            offers.update(zip(new, map(pickle.loads, found), strict=True))
            if is_enough(list(offers.values()), waited_s):
                storage.put_first(f"{folder}/members/offers", pickle.dumps(dict(sorted(offers.items()))))
                break
        offers = pickle.loads(storage.get(f"{folder}/members/offers"))
        yield (Group(storage, folder, list(offers), name), list(offers.values())) if name in offers else None
    finally:
        beat.stop()
        with if_possible():
            if not _is_attended(storage, folder):
                storage.delete(folder)


def wait_for_all(storage: Storage) -> None:
    """Until no meeting is under way. It clears away those whose members were killed."""
    with contextlib.suppress(OSError):  # whoever goes on to use the store says what is wrong with it
        for folder in (name for name in storage.names() if name.startswith(_PREFIX)):
            next(_ for _ in _polls() if not _is_attended(storage, folder))
            with if_possible():
                storage.delete(folder)


def _polls() -> Iterator[float]:
    """The time so far. The pauses grow, since a store may count each request."""
    began_at = time.monotonic()
    while True:
        yield (waited_s := time.monotonic() - began_at)
        time.sleep(min(0.02 + waited_s / 20, 1.0))


def _is_attended(storage: Storage, folder: str) -> bool:
    return any(
        _is_fresh(storage, f"{folder}/{name}") for name in storage.names(folder) if name.endswith(".alive")
    )


def _is_fresh(storage: Storage, name: str) -> bool:
    asked_at = time.time()
    with contextlib.suppress(OSError, ValueError):
        renewed_at = float(with_retries(lambda: storage.get(name)))
        return asked_at - _SILENCE_S < renewed_at < time.time() + _SILENCE_S
    return False
