"""What a command hands back to be printed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    document: object  # For --json.
    text: str
    aside: str = ""  # For stderr.
    status: int = 0
    verbatim: bool = False  # The text is data, so even its control characters stay.
