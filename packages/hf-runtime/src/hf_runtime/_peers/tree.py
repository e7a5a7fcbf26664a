"""A group's ranks as a binomial tree: n - 1 links in all, and at most log2(n) for a rank.

A subtree is a run of consecutive ranks, so with 8 to a node, only one link leads from a node towards rank 0.
"""

import contextlib
import itertools
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from hf_runtime._peers import links
from hf_runtime._peers.joining import join
from hf_runtime._peers.links import PeerError, StoreLink
from hf_runtime._peers.secrets import Secrets

_LINGER_S = 5.0
_numbers: "weakref.WeakKeyDictionary[Any, dict[str, Iterator[int]]]" = weakref.WeakKeyDictionary()


def distributed() -> Any:
    """`torch.distributed` if this process has joined a world, else None. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


class World:
    """This process's place in torch's world, as it is now."""

    def __init__(self) -> None:
        dist = distributed()
        self._group = weakref.ref(dist.group.WORLD) if dist else None
        self.size: int = dist.get_world_size() if dist else 1
        self.rank: int = dist.get_rank() if dist else 0

    @property
    def outdated(self) -> bool:
        dist = distributed()
        if self._group is None:
            return dist is not None
        return dist is None or self._group() is not dist.group.WORLD


def private_store(group: Any, purpose: str) -> Any:
    """A fresh corner of the group's store. All ranks of `group` ask for those of one purpose in one order."""
    import torch.distributed as dist

    number = next(_numbers.setdefault(group, {}).setdefault(purpose, itertools.count()))
    store = dist.distributed_c10d._get_process_group_store(group)
    return dist.PrefixStore(f"hf_runtime/{purpose}-{number}/", store)


def children_of(rank: int, size: int) -> list[int]:
    span = rank & -rank or size
    return [rank + (1 << bit) for bit in range((span - 1).bit_length()) if rank + (1 << bit) < size]


class Tree:
    """All ranks join it together, and then make the same calls. One thread uses it at a time."""

    def __init__(self, rank: int, size: int, joined: dict[int, links.Link]) -> None:
        self.rank, self.size, self._links = rank, size, joined
        self._pid = os.getpid()
        self._error: PeerError | None = None
        self._store = None
        self._parent = next((link for peer, link in joined.items() if peer < rank), None)
        self.children = [joined[child] for child in children_of(rank, size)]
        self.awaited = min(joined, default=0)
        """The rank that this one is waiting for, or last did."""

    @classmethod
    def join(cls, store: Any, secrets: Secrets, rank: int, size: int, *, is_patient: bool = False) -> "Tree":
        parent, children = rank & (rank - 1) if rank else None, children_of(rank, size)
        tree = cls(rank, size, join(store, secrets, rank, parent, children, is_patient=is_patient))
        tree.offer(any(isinstance(link, StoreLink) for link in tree._links.values()))
        if tree.verdict():
            tree._store = store  # rank 0 may be its server, which must outlast the messages in it
        return tree

    def offer(self, value: int, timeout_s: float | None = None) -> None:
        """The first half of a bitwise or of all ranks' bytes. Only a rank with children waits in it."""
        with self._failing_together():
            self._any = value
            for child in self.children:
                self._any |= self._receive(child, timeout_s)[0]
            if self._parent is not None:
                self._parent.send(bytes([self._any]))

    def verdict(self, timeout_s: float | None = None) -> int:
        """The second half."""
        with self._failing_together():
            if self._parent is not None:
                self._any = self._receive(self._parent, timeout_s)[0]
            for child in reversed(self.children):
                child.send(bytes([self._any]))
        return self._any

    def gather(self, data: bytes) -> list[bytes]:
        """Rank 0 gets every rank's, in order."""
        with self._failing_together():
            gathered = [data]
            for child in self.children:
                gathered += pickle.loads(self._receive(child))
            if self._parent is not None:
                self._parent.send(_pack(gathered))
        return gathered

    def scatter(self, by_rank: list[bytes]) -> bytes:
        """Each rank gets its own from rank 0's list."""
        with self._failing_together():
            if self._parent is not None:
                by_rank = pickle.loads(self._receive(self._parent))
            for child in reversed(self.children):
                first = child.rank - self.rank
                child.send(_pack(by_rank[first : 2 * first]))
        return by_rank[0]

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        has_failed = self._error is not None
        self._fail(links.gone(self.rank))
        store, self._store = self._store, None
        if store is not None and not has_failed:
            with contextlib.suppress(RuntimeError):
                store.add("left", 1)
                if self.rank == 0:
                    any(store.add("left", 0) >= self.size for _ in links.naps(0, _LINGER_S))

    def hang_up(self) -> None:
        """Ends every call, also from another thread, without a word to the others."""
        for link in self._links.values():
            link.hang_up()

    def _receive(self, link: links.Link, timeout_s: float | None = None) -> bytes:
        self.awaited = link.rank
        return link.receive(timeout_s)

    @contextlib.contextmanager
    def _failing_together(self) -> Iterator[None]:
        if self._error is not None:
            raise self._error.echo()
        try:
            yield
        except PeerError as error:
            self._fail(error)
            raise

    def _fail(self, error: PeerError) -> None:
        if self._error is None:
            self._error = error.echo()
            for link in self._links.values():
                link.close(error)


def _pack(values: list[bytes]) -> bytes:
    """Equal values travel once."""
    seen: dict[bytes, bytes] = {}
    return pickle.dumps([seen.setdefault(value, value) for value in values])
