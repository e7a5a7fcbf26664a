"""The hf-spawn command."""

import os
import sys
from collections.abc import Sequence

import hf_numa
from hf_spawn._cli.flags import parse
from hf_spawn._cli.to_config import launch_config
from hf_spawn._errors import UsageError
from hf_spawn._launcher.launcher import Launcher


def main(argv: Sequence[str] | None = None) -> int:
    _fill_standard_descriptors()
    try:
        flags = parse(sys.argv[1:] if argv is None else argv, os.environ)
        return Launcher(launch_config(flags, os.environ)).run()
    except (UsageError, hf_numa.NumaError) as error:
        print(f"hf-spawn: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"hf-spawn: the job cannot go on: {error}", file=sys.stderr)
        return 1


def _fill_standard_descriptors() -> None:
    """If stdout were closed, the next pipe that we open would take its number."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
