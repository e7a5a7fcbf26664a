"""Steps that all ranks take together, so that one rank's error is every rank's and none is left waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException

from .._agreement import distributed
from .._errors import CheckpointError

_T = TypeVar("_T")


class Ranks:
    """The world, on a gloo group of our own: a background save must not mix with training's collectives."""

    def __init__(self) -> None:
        self._world = dist.group.WORLD if distributed() else None
        self.size = dist.get_world_size() if self._world else 1
        self.rank = dist.get_rank() if self._world else 0
        self.group: Any = dist.new_group(backend="gloo") if self._world else None

    @property
    def outdated(self) -> bool:
        return self._world is not (dist.group.WORLD if distributed() else None)

    def each(self, step: Callable[[], _T], then: Callable[[list[_T]], Any] = lambda _: None) -> Any:
        """Runs `step` everywhere and `then` on rank 0 with the results; all ranks get what `then` returns."""
        return self.exchange(step, lambda results: [then(results)] * self.size)

    def first(self, step: Callable[[], _T]) -> _T:
        """Runs `step` on rank 0, and gives every rank its result."""
        result: _T = self.each(lambda: None, lambda _: step())
        return result

    def exchange(self, step: Callable[[], _T], then: Callable[[list[_T]], list[Any]]) -> Any:
        """Like `each`, where `then` returns one answer for each rank."""
        result, cause = _attempt(step)
        gathered: list[Any] = [(result, self._describe(cause))] * self.size
        if self.group is not None:
            dist.gather_object(gathered[0], gathered if self.rank == 0 else None, dst=0, group=self.group)
        answers: list[Any] = [None]
        if self.rank == 0:
            failure = next((failure for _, failure in gathered if failure), None)
            if failure is None:
                results, cause = _attempt(lambda: then([result for result, _ in gathered]))
                failure = self._describe(cause)
            answers = [(None if failure else results[rank], failure) for rank in range(self.size)]
        mine = answers[:1]
        if self.group is not None:
            dist.scatter_object_list(mine, answers if self.rank == 0 else None, src=0, group=self.group)
        answer, failure = mine[0]
        if failure:
            raise CheckpointError(failure) from cause
        return answer

    def _describe(self, error: BaseException | None) -> str | None:
        if error is None:
            return None
        rank = self.rank
        if isinstance(error, CheckpointException):
            rank, (error, _) = min(error.failures.items())
        # torch's writer hides a full disk behind a complaint about the file position.
        if isinstance(error.__context__, OSError) and isinstance(error, RuntimeError):
            error = error.__context__
        text = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        return f"{text} (on rank {rank})" if self.size > 1 else text


def _attempt(step: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return step(), None
    except (Exception, CheckpointException) as error:  # noqa: BLE001 - raised again on every rank
        return None, error
