"""A step's loss, from those of its micro-batches. It stays on the device."""

from collections import deque
from typing import Any

from hf_runtime import _progress as progress

_FORGIVEN = 2


class StepLoss:
    def __init__(self, *, is_scaled: bool = False) -> None:
        """Under a loss scale, a step that overflows is skipped, and only several in a row mean divergence."""
        self._sum: Any = None
        self._earlier: deque[Any] = deque(maxlen=_FORGIVEN * is_scaled)

    def add(self, loss: Any, weight: float = 1) -> None:
        """Anything but a tensor with one element is left out, as when a batch was skipped."""
        if hasattr(loss, "detach") and loss.numel() == 1:
            part = loss.detach() * weight
            self._sum = part if self._sum is None else self._sum + part

    def reached(self, step: int) -> None:
        loss, self._sum = self._sum, None
        told = loss
        if loss is not None:
            for each in self._earlier:
                told = told.where(told.isfinite(), each)
            if self._earlier.maxlen and len(self._earlier) < _FORGIVEN:  # there may be no finite one to show
                told = None
            self._earlier.appendleft(loss)
        progress.reached(step, told)
