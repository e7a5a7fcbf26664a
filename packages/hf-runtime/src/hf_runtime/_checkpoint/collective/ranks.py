"""Steps that all ranks take together, so that one rank's error is every rank's and none is left waiting."""

import errno
import pickle
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from hf_runtime._checkpoint.storage.checksums import DamagedError
from hf_runtime._checkpoint.storage.retry import system_error
from hf_runtime._errors import CheckpointError, ClusterError
from hf_runtime._peers.secrets import Secrets
from hf_runtime._peers.tree import Tree, World, private_store

_T = TypeVar("_T")


class DiskFullError(CheckpointError):
    pass


class Ranks:
    """The world, on links of our own: a background save must not mix with training's collectives."""

    def __init__(self, group: Any) -> None:
        """`group` gathers and scatters as a `Tree` does."""
        self._world = World()
        self._tree = group
        self.rank: int = group.rank
        self.size: int = group.size

    @classmethod
    def of_world(cls, secrets: Callable[[], Secrets]) -> "Ranks":
        world = World()
        store = private_store(dist.group.WORLD, "checkpoint") if world.size > 1 else None
        try:
            ranks = cls(tree := Tree.join(store, secrets(), world.rank, world.size))
        except ClusterError as error:
            raise CheckpointError(str(error)) from None
        weakref.finalize(ranks, tree.close)
        return ranks

    @property
    def outdated(self) -> bool:
        return self._world.outdated

    def on_each_rank(self, step: Callable[[], _T]) -> _T:
        """Runs `step` on every rank, and gives each its own result."""
        results = []
        self.gather_apply(lambda: results.append(step()))
        return results[0]

    def gather_apply(self, step: Callable[[], _T], then: Callable[[list[_T]], Any] = lambda _: None) -> Any:
        """Runs `step` everywhere and `then` on rank 0 with the results; all ranks get what `then` returns."""
        return self.exchange(step, lambda results: [then(results)] * self.size)

    def on_rank_0(self, step: Callable[[], _T]) -> _T:
        """Runs `step` on rank 0, and gives every rank its result."""
        result: _T = self.gather_apply(lambda: None, lambda _: step())
        return result

    def exchange(self, step: Callable[[], _T], then: Callable[[list[_T]], list[Any]]) -> Any:
        """Like `gather_apply`, where `then` returns one answer for each rank."""
        result, cause = _attempt(step)
        if self.rank > 0:
            self._tree.gather(pickle.dumps((result, self._describe(cause))))
            answer, failure = pickle.loads(self._tree.scatter([]))
        else:
            gathered = [(result, self._describe(cause)), *map(pickle.loads, self._tree.gather(b"")[1:])]
            failure = next((failure for _, failure in gathered if failure), None)
            if failure is None:
                answers, cause = _attempt(lambda: then([result for result, _ in gathered]))
                failure = self._describe(cause, name_rank=False)
            if failure:
                answers = [None] * self.size
            distinct = {id(answer): answer for answer in answers[1:]}
            pickled = {key: pickle.dumps((answer, failure)) for key, answer in distinct.items()}
            self._tree.scatter([b"", *(pickled[id(answer)] for answer in answers[1:])])
            answer = answers[0]
        if failure:
            raise failure from cause
        return answer

    def _describe(self, error: BaseException | None, *, name_rank: bool = True) -> CheckpointError | None:
        if error is None:
            return None
        error = system_error(error) or error
        text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        where = f" (on rank {self.rank})" if name_rank and self.size > 1 else ""
        kind = (
            DamagedError if isinstance(error, DamagedError) else DiskFullError if is_full else CheckpointError
        )
        return kind(text.rstrip(".") + where)


def _attempt(step: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return step(), None
    except Exception as error:  # noqa: BLE001 - raised again on every rank
        return None, error
