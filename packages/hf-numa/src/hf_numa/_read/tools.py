"""Running a driver's tool, which may hang."""

import contextlib
import functools
import os

from hf_numa._errors import NumaError

TIMEOUT_S = 10.0


def run(*command: str) -> str:
    import signal
    import subprocess

    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise NumaError(f"Cannot run {command[0]}: {error}.") from None
    try:
        output = process.communicate(timeout=TIMEOUT_S)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        # A tool stuck inside the driver outlives SIGKILL, so the wait is bounded too.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate(timeout=1)
        raise NumaError(
            f"`{' '.join(command)}` gave no answer in {TIMEOUT_S:g} s. Check the driver."
        ) from None
    if process.returncode != 0:
        raise NumaError(f"`{' '.join(command)}` exited with {process.returncode}: {output.strip()[:200]!r}.")
    return output


@functools.cache  # the tool is slow, and forked ranks inherit the answer
def ask_once(*command: str) -> str | NumaError:
    try:
        return run(*command)
    except NumaError as error:
        return error
