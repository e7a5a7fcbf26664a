"""Calling a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Finder:
    def __init__(self, callbacks: dict[str, Callable[[Any], None]]) -> None:
        self._callbacks = callbacks

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (callback := self._callbacks.pop(name, None)):
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._callbacks[name] = callback  # a search need not be followed by an import
        loader: Any = spec and spec.loader
        if not hasattr(loader, "get_filename"):  # only a file's loader is the module's own
            return spec

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            if module.__name__ == name and name in self._callbacks:
                del self._callbacks[name]
                callback(module)

        loader.exec_module = exec_module
        return spec


def when_imported(callbacks: Mapping[str, Callable[[Any], None]]) -> None:
    later = {name: callback for name, callback in callbacks.items() if name not in sys.modules}
    sys.meta_path.insert(0, _Finder(later))
    for name, callback in callbacks.items():
        if name not in later and sys.modules[name]:
            callback(sys.modules[name])
