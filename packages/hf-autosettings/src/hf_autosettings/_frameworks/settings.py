"""A nested config by its dotted keys, which knows those that nothing has read."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from hf_autosettings._input.fields import Fields
from hf_autosettings._input.notes import Caution
from hf_autosettings._shell.unknowns import unknowns_in

_DEEPEST = 8


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class Settings(Fields):
    def _find(self, keys: tuple[str, ...], default: object) -> tuple[str, Any]:
        fix = f"Set it with --set {keys[0]}=VALUE."
        if default is None and not self.has(*keys):
            raise self.error(f"it does not give {keys[0]}. {fix}")
        key, value = super()._find(keys, default)
        if missing := unknowns_in(str(value)):
            raise self.error(
                f"{key} depends on {missing[0]}, which is not known without running the script. {fix}"
            )
        return key, value

    def choice(self, key: str, meanings: Mapping[str, Any], default: str) -> Any:
        is_none = "none" in meanings and key in self.values  # That word has been read as a null.
        value = self.text(key, default="none" if is_none else default)
        for name, meaning in meanings.items():
            if name.lower() == value.lower():
                return meaning
        raise self.error(
            f"{key} {value!r:.60} cannot be costed. Use --set {key}= with one of {', '.join(meanings)}."
        )

    def left_out(self, free: str, usual: Mapping[str, Any]) -> list[str]:
        """A note of the unread keys that are not off, at their `usual` value, or among the `free` patterns."""
        keys = [
            key
            for key, value in self.unread().items()
            if value not in ((usual[key],) if key in usual else (None, False, "", []))
            and not any(fnmatchcase(key, pattern) for pattern in free.split())
        ]
        return [Caution(f"The figures leave out the effect of {', '.join(keys)}.")] if keys else []
