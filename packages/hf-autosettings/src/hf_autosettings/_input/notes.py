"""Notes on a result are plain strings. Those that a user must not miss are of a class of their own."""

from collections.abc import Iterable


class Caution(str):
    """The result may be wrong, or the job may fail, unless the user acts on it."""


def cautions_in(notes: Iterable[str]) -> list[str]:
    return [note for note in notes if isinstance(note, Caution)]
