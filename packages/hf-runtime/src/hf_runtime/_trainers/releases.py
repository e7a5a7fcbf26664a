"""Finds the folder for a trainer, and checks its release against that folder's `private.py`."""

import dis
import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any


def find(trainer: Any) -> tuple[str, str]:
    """Our package for `trainer`, and the one that it comes from."""
    kinds = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(trainer).__mro__}
    for file in sorted(Path(__file__).parent.glob("*/private.py")):
        private = importlib.import_module(f"{(ours := f'{__package__}.{file.parent.name}')}.private")
        for package in private.PACKAGES:
            if (package.partition(".")[0], private.TRAINER) in kinds:
                check(private, package)
                return ours, package
    name = type(trainer).__name__
    raise TypeError(f"Pass a Trainer of transformers or Lightning, or an Accelerator, not a {name}.")


def check(private: Any, package: str) -> None:
    library = getattr(private, "VERSIONED", package.partition(".")[0])
    version = importlib.import_module(library).__version__
    fix = f"Install a release from {private.OLDEST} to {private.NEWEST}."
    if [0, 0, 0] < _numbers(version) < _numbers(private.OLDEST):  # a checkout may not know its own
        raise ValueError(f"{library} {version} is too old for hf-runtime to resume exactly. {fix}")
    for owner, names in private.NAMES.items():
        if missing := [name for name in names.split() if not _has(owner.format(package), name)]:
            where = owner.format(package).replace(":", ".")
            raise ValueError(f"{library} {version} lacks {where}.{missing[0]}, which hf-runtime needs. {fix}")


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"[0-9]+", version)[:3]))


def _has(owner: str, name: str) -> bool:
    """An instance may get an attribute only once training runs, so it counts if a method sets it."""
    try:
        found = pkgutil.resolve_name(owner)
    except (ImportError, AttributeError):
        return False
    members = (each for cls in getattr(found, "__mro__", ()) for each in vars(cls).values())
    codes = (inspect.unwrap(each).__code__ for each in members if inspect.isfunction(each))
    steps = (each for code in codes if name in code.co_names for each in dis.get_instructions(code))
    return hasattr(found, name) or any((each.opname, each.argval) == ("STORE_ATTR", name) for each in steps)
