"""A model that a user has pickled whole names this class, so it stays in this module."""

from typing import Any

import torch


class _Unsaved:
    """A model's hook that does nothing in a copy or a pickle of that model."""

    def __init__(self, hook: Any = None) -> None:
        self._hook = hook

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any) -> None:
        if self._hook is not None:
            self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsaved, ()
