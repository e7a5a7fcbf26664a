"""Acting on a module as soon as the program has imported it. We import none ourselves, since the order matters."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(actions: dict[str, Callable[[Any], None]]) -> None:
    waiting = dict(actions)
    for name in filter(sys.modules.get, actions):  # a launcher may have imported it ahead
        waiting.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _Finder(waiting))


class _Finder:
    patches_loaded_modules = True  # so hf-spawn may import ahead of the script for a restart

    def __init__(self, waiting: dict[str, Callable[[Any], None]]) -> None:
        self._waiting = waiting

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                run(module)
                if action := self._waiting.pop(module.__name__, None):
                    action(module)

            spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec
