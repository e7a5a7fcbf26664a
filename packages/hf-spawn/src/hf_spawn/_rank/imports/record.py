"""The record of a rank's imports: JSON lines in a file in memory, which its standby reads as it grows."""

import contextlib
import json
import os
from dataclasses import dataclass, field

from hf_spawn._protocol.channel import read_from


@dataclass(frozen=True)
class Import:
    """One that no other import set off. Repeating these in order repeats the nested ones in theirs."""

    module: str
    path: list[str] = field(default_factory=list)
    argv: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)  # that the script had set by then
    stamps: dict[str, str] = field(default_factory=dict)  # of the script
    left_out: str = ""  # why it cannot be made ahead of the script, or not to its end
    stop_at: str = ""  # the nested import from which on that holds

    @property
    def is_repeated(self) -> bool:
        return bool(self.stop_at or not self.left_out)


def stamp(path: str) -> str:
    """Changes when the file or the folder's listing does."""
    target = ""
    try:
        target = os.path.realpath(path) if os.path.islink(path) else ""
        found = os.lstat(target or path)
    except (OSError, ValueError):
        return target
    return f"{target} {found.st_ino} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def append(fd: int, entry: Import) -> None:
    with contextlib.suppress(OSError):  # the script may have closed our descriptors
        os.write(fd, json.dumps(vars(entry)).encode() + b"\n")


def read(fd: int) -> list[Import]:
    return [Import(**json.loads(line)) for line in read_from(fd, 0).split(b"\n")[:-1]]
