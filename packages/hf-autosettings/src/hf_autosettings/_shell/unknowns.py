"""A mark stands in a text for what only running the script could tell."""

import re
import string

_MARK = re.compile("\u27e6(.*?)\u27e7")
# Inside a mark these become private characters, so that it passes through `eval` and splitting as one word.
_HIDDEN = {ord(char): 0xF000 + ord(char) for char in f" {string.punctuation}"}
_SHOWN = {hidden: char for char, hidden in _HIDDEN.items()}


def unknown(what: str) -> str:
    return "\u27e6" + " ".join(shown(what).split())[:80].translate(_HIDDEN) + "\u27e7"


def unknowns_in(text: str) -> list[str]:
    return [what.translate(_SHOWN) for what in _MARK.findall(text)]


def marks_in(text: str) -> str:
    return "".join(map(unknown, dict.fromkeys(unknowns_in(text))))


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def shown(text: str) -> str:
    """For a message."""
    return _MARK.sub(r"\1", text).translate(_SHOWN)
