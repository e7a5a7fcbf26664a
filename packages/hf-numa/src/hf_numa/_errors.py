"""The package's errors, and the argument check that its entry points share."""

import operator
from typing import Any


class NumaError(RuntimeError):
    """The base of every error that hf_numa raises."""


class MemoryPolicyError(NumaError):
    """The kernel refused to place memory. Any CPU binding that the call made still stands."""


class ArgumentError(NumaError, ValueError):
    """An argument names something that this machine lacks, or makes no sense."""


def as_integer(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be an integer, not {value!r}.") from None
