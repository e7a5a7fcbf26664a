"""Python has no public hook around a whole import, so this wraps the function that every new one goes through."""

import contextlib
import importlib._bootstrap
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_BOOTSTRAP: Any = importlib._bootstrap


def around_imports(
    block: Callable[[str, FrameType], contextlib.AbstractContextManager[None]],
) -> Callable[[], None]:
    """Runs each new import of this thread in `block(module, the importing frame)`. Returns what ends that."""
    load, owner = _BOOTSTRAP._find_and_load, (os.getpid(), threading.get_ident())

    def find_and_load(name: str, *args: Any) -> Any:
        if name in sys.modules or (os.getpid(), threading.get_ident()) != owner:
            return load(name, *args)
        with block(name, sys._getframe(1)):
            return load(name, *args)

    # Tracebacks and warnings leave out the frames of that file.
    find_and_load.__code__ = find_and_load.__code__.replace(co_filename=load.__code__.co_filename)
    _BOOTSTRAP._find_and_load = find_and_load
    return lambda: setattr(_BOOTSTRAP, "_find_and_load", load)
