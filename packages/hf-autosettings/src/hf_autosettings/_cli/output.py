"""What a command hands back to be printed, and where it may write."""

import os
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from hf_autosettings._input.errors import InputError


@dataclass(frozen=True)
class Output:
    document: object  # For --json.
    text: str
    aside: str = ""  # For stderr.
    status: int = 0
    verbatim: bool = False  # The text is data, so even its control characters stay.
    stream: Iterable[str] | None = None  # In place of the document and the text, where those would be large.


def check_output_file(args: Namespace) -> None:
    """Refuses a report or a profile that would replace one of the command's own inputs."""
    given = vars(args)
    inputs = [given.get(name) for name in ("from_script", "model", "device")]
    inputs += (given.get("device") or "").split(",")
    inputs += [word for name in ("tables", "network", "command") for word in given.get(name) or ()]
    inputs += [given.get("model") and os.path.join(args.model, "config.json")]
    # A profile may be refitted in place.
    for flag, others in (("output", inputs), ("report", [*inputs, given.get("profile")])):
        for path in filter(None, others if given.get(flag) else ()):
            with suppress(OSError):
                if os.path.samefile(given[flag], path):
                    raise InputError(f"--{flag} {given[flag]} would overwrite an input. Choose another name.")
