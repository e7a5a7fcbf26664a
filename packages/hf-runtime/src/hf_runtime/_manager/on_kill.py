"""Commands that run only if the manager is killed."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Mapping

# The words come by the environment, so that a search for the manager by its name does not find this too.
_WAITS = 'exec 3<&0; (read -r _ <&3 || eval "exec $HF_WILL") &'


@contextlib.contextmanager
def if_killed(
    shell_command: str,
    values: Mapping[str, str],
    stdout: int = subprocess.DEVNULL,
    stderr: int = subprocess.DEVNULL,
) -> Iterator[None]:
    """A shell in a session of its own waits on a pipe, which closes without a word if we die in the block."""
    read_end, write_end = os.pipe()
    try:
        with contextlib.suppress(OSError):  # an image may have no shell
            subprocess.run(
                ["/bin/sh", "-c", _WAITS],
                env={**os.environ, **values, "HF_WILL": shell_command},
                stdin=read_end,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                check=False,
            )
        yield
    finally:
        os.write(write_end, b"\n")
        os.close(write_end)
        os.close(read_end)
