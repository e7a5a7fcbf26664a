"""Our errors, and stand-ins for those of torch.multiprocessing where torch is not installed."""

import importlib
import sys
from types import ModuleType


class UsageError(Exception):
    """Bad input to the command. The message names the cause and the fix."""


def warn(text: str) -> None:
    """Of input to the command that may be a mistake."""
    print(f"hf-spawn: warning: {text}", file=sys.stderr)


class ProcessException(Exception):
    """Process number `error_index` failed."""

    def __init__(self, msg: str, error_index: int, error_pid: int) -> None:
        super().__init__(msg, error_index, error_pid)
        self.msg = msg
        self.error_index = error_index
        self.error_pid = error_pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """A process raised an exception. The message holds its traceback."""


class ProcessExitedException(ProcessException):
    """A process exited with a status other than 0, or was killed by a signal."""

    def __init__(
        self, msg: str, error_index: int, error_pid: int, exit_code: int, signal_name: str | None = None
    ) -> None:
        super().__init__(msg, error_index, error_pid)
        self.args = (*self.args, exit_code, signal_name)  # pickle calls the class with these
        self.exit_code = exit_code
        self.signal_name = signal_name


def provider() -> ModuleType:
    """The module whose three Process*Exception classes we raise."""
    try:
        return importlib.import_module("torch.multiprocessing.spawn")
    except ImportError:
        return sys.modules[__name__]
