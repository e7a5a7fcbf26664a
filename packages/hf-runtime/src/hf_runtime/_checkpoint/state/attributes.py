"""Looks inside the user's objects, by their attributes and the containers that those hold."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from hf_runtime._checkpoint.state.tree import Path

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = (list, tuple, deque)
_CODE = (type, FunctionType, MethodType, ModuleType)
_LONG = 32


def has_state_dict(value: Any) -> bool:
    asked = type(value) if isinstance(value, dict) else value  # some dicts make up any attribute
    methods = hasattr(asked, "state_dict") and hasattr(asked, "load_state_dict")
    return methods and not isinstance(value, type)


def is_object(value: Any) -> bool:
    """Whether it can have attributes that are its own state."""
    has_room = hasattr(type(value), "__slots__") or isinstance(getattr(value, "__dict__", None), dict)
    return has_room and not isinstance(value, _CODE)


def of(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # it is empty
                    found[name] = slot.__get__(value)
    return found


def members(value: Any) -> dict[Any, Any]:
    """Its attributes and items. A key that means nothing in another process gives way to its position."""
    found: dict[Any, Any] = of(value)
    if isinstance(value, dict):
        found.update(
            (key if type(key) in ATOMS else at, each) for at, (key, each) in enumerate(value.items())
        )
    elif isinstance(value, _SEQUENCES):
        found.update(enumerate(value))
    return found


def reach(
    root: Any, picks: Callable[[Any], bool], opens: Callable[[Any], bool] = lambda _: True
) -> Iterator[tuple[Path, Any]]:
    """What `picks` takes among the members of `root`, and of each such object that `opens` allows. Nearest first."""
    waiting: deque[tuple[Path, Any]] = deque([((), root)])
    seen = {id(root)}
    while waiting:
        path, holder = waiting.popleft()
        for key, value in members(holder).items():
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if is_picked := picks(value):
                yield (*path, key), value
            if (not is_picked or opens(value)) and _is_worth_a_look(value, picks):
                waiting.append(((*path, key), value))


def _is_worth_a_look(value: Any, picks: Callable[[Any], bool]) -> bool:
    """A long container may be a whole data set, so its first item speaks for it."""
    if not isinstance(value, (dict, *_SEQUENCES)):
        return picks(value)
    if len(value) <= _LONG:
        return bool(value) or picks(value)
    first = next(iter(value.values() if isinstance(value, dict) else value))
    if not isinstance(first, (dict, *_SEQUENCES)):
        return picks(first)
    return first is not value and next(reach(first, picks), None) is not None
