"""What the planner knows about one dimension of a layout. `Layout` declares each with `dimension`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from hf_autosettings._spec.values import Choice, Count, Switch, Values


class Scope(Enum):
    """Which costs a dimension can change. Layouts that agree within a scope share those costs."""

    MESH = "how devices are grouped"
    LAYER = "what one layer costs"
    STEP = "only the whole step"


@dataclass(frozen=True)
class Dimension:
    default: Any  # None leaves it to the framework.
    values: Values
    help: str = ""  # Of its pin.
    # The layer cost is not shown columns outside its scopes, so a wrong scope fails instead of sharing costs.
    scopes: tuple[Scope, ...] = (Scope.LAYER,)
    # Layouts that differ only in other dimensions are variants, of which one is proposed.
    identifies: bool = False
    # It decides numerics or kernels, so a search that starts from a script leaves it alone.
    kept: bool = False
    candidates: tuple[Any, ...] = ()  # What a search tries, unless `space.py` knows better. Else the default.
    always_named: bool = False  # In a layout's text, at its default too.
    heading: str = ""  # Of its column in a table of results.
    tags: Mapping[Any, str] = field(default_factory=dict)  # Values that such a table lists under "options".
    is_option: bool = False  # A framework has it only if its data file lists it under `options`.


def dimension(default: Any, values: Values | None = None, **about: Any) -> Any:
    usual = Switch() if isinstance(default, bool) else Count(optional=default is None)
    return field(default=default, metadata={"dimension": Dimension(default, values or usual, **about)})


def choice(default: str | None, *words: str, **about: Any) -> Any:
    return dimension(default, Choice((None, *words) if default is None else words), **about)
