"""Running our code around a trainer's, where it has no callback for the moment we need."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on `owner.name(...)` calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    # A bound method, because torch's schedulers take `optimizer.step` apart.
    setattr(owner, name, types.MethodType(method, owner))


def around_all(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The same for a class's method or a module's function, also in the modules that have imported it by name."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, function)
    for module in list(sys.modules.values()) if isinstance(owner, types.ModuleType) else ():
        if type(module) is types.ModuleType and vars(module).get(name) is original:
            setattr(module, name, function)


def callers() -> Iterator[types.FrameType]:
    """A loop keeps some of its state in variables."""
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back
