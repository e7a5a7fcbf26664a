"""Ranks hear a notice at different moments. This makes them act on it at the same call.

Each call casts a vote, and reads the verdict on the votes of the call before. Those have had a whole step to
go up a tree of the ranks and come down again, so nobody waits, and no device is involved.
"""

import logging
import math
import queue
import threading
import weakref
from typing import Any

from hf_runtime._peers import links
from hf_runtime._peers.links import PeerError
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import Tree, World, distributed, private_store

_log = logging.getLogger("hf_runtime")


class _Relay:
    """Stands in for the tree on a rank with children, whose votes a thread passes on while the step runs."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._votes: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._verdicts: queue.SimpleQueue[int | PeerError] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="hf-runtime-votes", daemon=True)
        self._thread.start()

    def offer(self, value: int) -> None:
        self._votes.put(value)

    def verdict(self, timeout_s: float | None = None) -> int:
        timeout_s = timeout_s or links.TIMEOUT_S
        try:
            for slice_s in links.slices(self._tree.awaited, timeout_s):
                try:
                    verdict = self._verdicts.get(timeout=slice_s)
                    break
                except queue.Empty:
                    continue
        except PeerError:
            raise links.late(self._tree.awaited, timeout_s) from None
        if isinstance(verdict, PeerError):
            self._verdicts.put(verdict)
            raise verdict.echo()
        return verdict

    def close(self) -> None:
        self._votes.put(None)
        self._tree.close()
        if self._thread is not threading.current_thread():
            self._thread.join(2)  # one that is inside torch's store as Python shuts down aborts the process

    def _run(self) -> None:
        try:
            while (vote := self._votes.get()) is not None:
                self._tree.offer(vote, math.inf)
                self._verdicts.put(self._tree.verdict(math.inf))
        except PeerError as error:
            self._verdicts.put(error)


def _ballot(tree: Tree, owner: object) -> _Relay | Tree:
    ballot = _Relay(tree) if tree.children else tree
    weakref.finalize(owner, ballot.close)
    return ballot


def world_ballot(purpose: str, owner: object) -> _Relay | Tree | None:
    """For votes on something else, for as long as `owner` lives. None where there is no other rank."""
    if (world := World()).size == 1:
        return None
    store = private_store(distributed().group.WORLD, purpose)
    return _ballot(Tree.join(store, Secrets(None), world.rank, world.size), owner)


class Agreement:
    def __init__(self, tree: Tree) -> None:
        self._ballot = _ballot(tree, self)
        self._is_pending = False
        self.leads = tree.rank == 0
        self.reached = False

    def vote(self, noticed: bool) -> bool:
        if self._is_pending:
            self.reached = bool(self._ballot.verdict())
            self._is_pending = False
        if not self.reached:
            self._ballot.offer(noticed)
            self._is_pending = True
        return self.reached

    def meet(self, timeout_s: float) -> bool:
        """Waits for every rank to call this. False if one has not in time, or has gone."""
        try:
            self._ballot.offer(True)
            self._ballot.verdict(timeout_s)
        except PeerError as error:
            _log.debug("Not every rank arrived: %s", error)
            return False
        return True


_agreements: "weakref.WeakKeyDictionary[Any, Agreement]" = weakref.WeakKeyDictionary()


def agreement_of(group: Any) -> Agreement | None:
    """None where this process has nobody to agree with."""
    dist = distributed()
    if dist is None:
        return None
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"`group` must be a process group that this rank belongs to, not {group!r}.")
    if group not in _agreements and group.size() > 1:
        tree = Tree.join(private_store(group, "votes"), Secrets(None), group.rank(), group.size())
        _agreements[group] = Agreement(tree)
    return _agreements.get(group)


def widest_reached() -> Agreement | None:
    reached = [(group.size(), agreement) for group, agreement in _agreements.items() if agreement.reached]
    return max(reached, key=lambda pair: pair[0])[1] if reached else None
