"""Running our code around one object's method, where a trainer has no callback for the moment we need."""

import functools
import types
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # A bound method, because torch's schedulers take `optimizer.step` apart.
    setattr(owner, name, types.MethodType(method, owner))
