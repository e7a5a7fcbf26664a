"""What other packages may rely on, beside our public names. docs/architecture.md explains each item."""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

SUSPENDED = 75  # EX_TEMPFAIL

# Whoever starts the launcher may set these. They do not reach the ranks.
HISTORY_DIR = "HF_SPAWN_HISTORY_DIR"
HEARTBEAT_FILE = "HF_SPAWN_HEARTBEAT_FILE"

# A rank is given these.
KEEPER_SOCKET = "HF_SPAWN_KEEPER_SOCKET"
JOB_MARK_PREFIX = "HF_SPAWN_JOB_"
DIVERGED_STEP = "HF_SPAWN_DIVERGED_STEP"
STOPPED_SUFFIX = ".stopped"

# A library declares these as entry points.
EXCEPTION_HOOKS = "hf_spawn.exception_hooks"
WAITS = "hf_spawn.waits"
PEER_ERRORS = "hf_spawn.peer_errors"

# An import hook with this attribute patches a module that is already loaded just as one that it sees load.
PATCHES_LOADED = "patches_loaded_modules"


@functools.cache
def declared(group: str) -> Iterable["EntryPoint"]:
    from importlib.metadata import entry_points  # slow, and only a job in trouble needs it

    return entry_points(group=group)


def is_declared_wait(frame: str) -> bool:
    """Whether `frame` names a file in which, as its library says, a rank only waits for others."""
    stems = ("/" + each.module.replace(".", "/") for each in declared(WAITS))
    return any(f"{stem}/" in frame or f"{stem}.py" in frame for stem in stems)


def declared_complaint(text: str) -> str | None:
    """What became of the peer, if `text` has an exception that its library declares as a peer error."""
    names = re.findall(r"(?m)^((?:\w+\.)+\w+): ", text)
    kinds = (each.name for each in names and declared(PEER_ERRORS) if f"{each.module}.{each.attr}" in names)
    return next((kind.partition(".")[0] for kind in kinds), None)
