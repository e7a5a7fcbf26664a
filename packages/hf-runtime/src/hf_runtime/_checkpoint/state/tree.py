"""Trees of dicts, lists and tuples. Anything else is a leaf."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any

Path = tuple[Any, ...]
ABSENT: Any = object()
_CONTAINERS = (dict, list, tuple)


def branches(tree: Any) -> dict[Any, Any] | None:
    """A container's items by key or index; None for a leaf."""
    if isinstance(tree, dict):
        return tree
    return dict(enumerate(tree)) if type(tree) in (list, tuple) else None


def leaves(
    tree: Any, path: Path = (), *, stop: Callable[[Any], bool] | None = None
) -> Iterator[tuple[Path, Any]]:
    """`stop` picks containers that count as leaves."""
    items = branches(tree)
    if items is None or (stop and path and stop(tree)):
        yield path, tree
    else:
        for key, value in items.items():
            if isinstance(value, _CONTAINERS):
                yield from leaves(value, (*path, key), stop=stop)
            else:
                yield (*path, key), value


def values(trees: Iterable[Any]) -> list[Any]:
    """Their leaves in any order, and far sooner than with their paths."""
    found: list[Any] = []
    while level := list(trees):
        found += [each for each in level if not isinstance(each, _CONTAINERS)]
        containers = [each for each in level if isinstance(each, _CONTAINERS)]
        trees = [
            inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)
        ]
    return found


def map_leaves(
    tree: Any, change: Callable[[Path, Any], Any], path: Path = (), stop: Callable[[Any], bool] | None = None
) -> Any:
    if isinstance(tree, dict) and not (stop and stop(tree)):
        changed = {} if type(tree) is dict else copy(tree)  # keeps the class, and a state dict's `_metadata`
        for key, value in tree.items():
            inner = (*path, key)
            is_leaf = not isinstance(value, _CONTAINERS)
            changed[key] = change(inner, value) if is_leaf else map_leaves(value, change, inner, stop)
        return changed
    if type(tree) in (list, tuple):
        return type(tree)(
            [map_leaves(value, change, (*path, index), stop) for index, value in enumerate(tree)]
        )
    return change(path, tree)


def at(tree: Any, path: Path) -> Any:
    """The subtree at `path`, or `ABSENT`."""
    for key in path:
        if type(tree) in (list, tuple):
            tree = tree[key] if type(key) is int and key < len(tree) else ABSENT
        else:
            tree = tree.get(key, ABSENT) if isinstance(tree, dict) else ABSENT
    return tree


def put(tree: dict[Any, Any], path: Path, value: Any) -> None:
    """Adds the dicts on the way there."""
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
