"""What the recorder asks of a timer."""

from typing import Any, Protocol


class Timer(Protocol):
    """Completes the entries of a page's ring, in order and perhaps some steps late, and counts them in `timed`."""

    def begin_wait(self) -> Any:
        """The rank is about to wait for others. Returns what `end_wait` needs, or None if this one is not timed."""

    def end_wait(self, began: Any) -> None: ...

    def change_phase(self, index: int | None, spent_s: float) -> None:
        """Since the last change, the host has spent this long in the phase with this index, or was in none."""

    def end_step(self, now: float) -> None:
        """The ring has a new entry."""
