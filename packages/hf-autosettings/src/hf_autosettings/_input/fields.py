"""Typed access to a user's JSON object, with errors that name the key."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from hf_autosettings._input.errors import InputError, suggestion
from hf_autosettings._input.files import is_number

log = logging.getLogger("hf_autosettings")

LARGEST_SIZE = 2**24


class Fields:
    """Each getter takes a key's spellings in order of preference. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: object) -> None:
        self.values = {str(key).strip().lower(): value for key, value in values.items()}
        self.source = source
        self.asked: set[str] = set()  # Shared with the copies that are made of it.
        self._spelling: Mapping[str, str] = {}

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.source}: {problem}")

    def only(self, known: Collection[str], kind: str = "key") -> "Fields":
        """Without other keys. Each may be a later release's or a misspelling, so it gets a warning."""
        for key in self.values:
            if key not in known:
                log.warning(
                    "%s: ignoring the unknown %s %r.%s", self.source, kind, key, suggestion(key, known)
                )
        return Fields({key: value for key, value in self.values.items() if key in known}, self.source)

    def has(self, *keys: str) -> bool:
        self.accept(*keys)
        return any(self.values.get(key) is not None for key in keys)

    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        self.accept(*keys)
        for key in keys:
            if self.values.get(key) is not None:
                return self._spelling.get(key, key), self.values[key]
        if default is None:
            raise self.error(f"the key {keys[0]!r} is missing. Add it.")
        return keys[0], default

    def integer(
        self, *keys: str, default: int | None = None, least: int = 1, most: int = LARGEST_SIZE
    ) -> int:
        key, value = self._find(keys, default)
        if not is_number(value) or value != int(value):
            raise self.error(f"{key!r} must be a whole number, not {value!r:.60}.")
        if not least <= value <= most:
            raise self.error(f"{key!r} is {value}, but must be from {least} to the limit of {most:,}.")
        return int(value)

    def number(self, *keys: str, default: float | None = None, zero_ok: bool = False) -> float:
        key, value = self._find(keys, default)
        if not is_number(value) or value < 0 or (value == 0 and not zero_ok):
            least = "of zero or more" if zero_ok else "above zero"
            raise self.error(f"{key!r} must be a number {least}, not {value!r:.60}.")
        return float(value)

    def flag(self, *keys: str, default: bool) -> bool:
        key, value = self._find(keys, default)
        if value not in (True, False):
            raise self.error(f"{key!r} must be true or false, not {value!r:.60}.")
        return bool(value)

    def text(self, *keys: str, default: str | None = None) -> str:
        key, value = self._find(keys, default)
        if not isinstance(value, str):
            raise self.error(f"{key!r} must be a string, not {value!r:.60}.")
        return value.strip()

    def items(self, key: str, kind: type) -> list[Any]:
        _, value = self._find((key,), [])
        if not isinstance(value, list | tuple) or not all(isinstance(item, kind) for item in value):
            raise self.error(f"{key!r} must be a list of {kind.__name__} values, not {value!r:.60}.")
        return list(value)

    def section(self, key: str) -> "Fields":
        _, value = self._find((key,), {})
        if not isinstance(value, Mapping):
            raise self.error(f"{key!r} must be an object, not {value!r:.60}.")
        return Fields(value, f"{self.source}, in {key}")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Fields":
        return self._copy({**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Fields":
        return self._copy({**self.values, **values})

    def respelt(self, spelling: Mapping[str, str]) -> "Fields":
        """With each of these keys set from its other name, by which errors then call it."""
        used = {key: other for key, other in spelling.items() if self.has(other)}
        self.accept(*used)
        copy = self.with_values({key: self.values[other] for key, other in used.items()})
        copy._spelling = {**self._spelling, **used}
        return copy

    def accept(self, *keys: str) -> None:
        """Counts them as read."""
        self.asked.update(keys)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self.asked}

    def _copy(self, values: Mapping[str, Any]) -> "Fields":
        copy = Fields(values, self.source)
        copy.asked, copy._spelling = self.asked, self._spelling
        return copy
