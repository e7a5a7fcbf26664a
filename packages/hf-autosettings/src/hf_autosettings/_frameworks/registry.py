"""Finds the adapters by their folders. Each is imported on first use, since a plain search needs none."""

from functools import cache
from typing import TYPE_CHECKING

from hf_autosettings._input.discovery import classes_of
from hf_autosettings._input.errors import InputError
from hf_autosettings._spec.framework import FOLDERS

if TYPE_CHECKING:
    from hf_autosettings._frameworks.base import Adapter


@cache
def adapter_names() -> list[str]:
    """The other frameworks are planned for, but nothing is read or written for them."""
    return sorted(path.parent.name for path in FOLDERS.glob("*/adapter.py"))


@cache
def find_adapter(name: str) -> "Adapter | None":
    from hf_autosettings._frameworks.base import Adapter

    if name not in adapter_names():
        return None
    [kind] = classes_of(f"{__package__}.{name}.adapter", Adapter)
    adapter: Adapter = kind(name)
    return adapter


def adapter_named(name: str) -> "Adapter":
    if adapter := find_adapter(name):
        return adapter
    raise InputError(f"there are no flags to emit for {name}. Plan for one of {', '.join(adapter_names())}.")


def adapters() -> list["Adapter"]:
    """In the order in which they are asked for a file."""
    return sorted(map(adapter_named, adapter_names()), key=lambda adapter: adapter.breadth)


def usual_adapter() -> "Adapter":
    """For files and flags that show no framework."""
    return adapters()[-1]
