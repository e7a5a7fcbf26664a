"""Flags as the words of a command."""

import shlex

Flags = dict[str, object]  # True is a switch, and a tuple several values; False and None are left out.
Part = Flags | str  # Some flags, or the name of what none states.


def as_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        if value is not None and value is not False:
            values = () if value is True else value if isinstance(value, tuple) else (value,)
            words += [f"--{name}", *map(str, values)]
    return words


def as_text(flags: Flags) -> str:
    return shlex.join(as_words(flags))


def words_in(value: object) -> tuple[str, ...]:
    """The words of a dimension that holds a set of them, such as `kernels_off`."""
    return tuple(value.removeprefix("modules:").split()) if isinstance(value, str) and value != "none" else ()


def names(text: str) -> frozenset[str]:
    """For long lists of flags, which read best in groups."""
    return frozenset(text.split())
