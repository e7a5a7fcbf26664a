"""Finds the classes of a folder, so that a new block, schedule or framework is only new files."""

import pkgutil
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any


@cache
def classes_in(package: ModuleType, base: type) -> list[Any]:
    """The subclasses of `base` that the package's modules define, in the order of the files' names."""
    return [
        value
        for each in pkgutil.iter_modules(package.__path__)
        for value in classes_of(f"{package.__name__}.{each.name}", base)
    ]


def classes_of(module: str, base: type) -> list[Any]:
    return [
        value
        for value in vars(import_module(module)).values()
        # The module first: on Python 3.10, `list[int]` passes for a type that `issubclass` refuses.
        if isinstance(value, type) and value.__module__ == module and issubclass(value, base)
    ]
