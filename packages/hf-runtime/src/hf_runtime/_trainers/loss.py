"""A step's loss, from those of its micro-batches. It stays on the device."""

from typing import Any

from hf_runtime import _progress as progress


class StepLoss:
    def __init__(self) -> None:
        self._sum: Any = None

    def add(self, loss: Any, weight: float = 1) -> None:
        """Anything but a tensor with one element is left out, as when a batch was skipped."""
        if hasattr(loss, "detach") and loss.numel() == 1:
            part = loss.detach() * weight
            self._sum = part if self._sum is None else self._sum + part

    def reached(self, step: int) -> None:
        loss, self._sum = self._sum, None
        progress.reached(step, loss)
