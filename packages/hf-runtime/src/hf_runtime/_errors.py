"""The package's errors, and the argument checks that its entry points share."""

import math
import operator
from collections.abc import Iterable
from typing import Any


class ClusterError(RuntimeError):
    """The cluster's manager refused a request or did not answer, or the environment is malformed."""


class UnsupportedError(ClusterError):
    """This backend has no such feature. Public calls log it and return false."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored. Earlier checkpoints are untouched."""


def missing_step(step: int, steps: Iterable[int]) -> CheckpointError:
    return CheckpointError(f"there is no step {step}; it has {sorted(set(steps)) or 'none'}")


def as_integer(value: Any, what: str) -> int:
    """A plain `int`, which pickles without naming a class as NumPy's integers and enums do."""
    try:
        number = int(operator.index(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}.") from None
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{what} must fit in 64 bits.")
    return number


def as_seconds(value: Any, what: str) -> float:
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {value!r}.")
    if math.isnan(value) or value <= 0:
        raise ValueError(f"{what} must be above 0 seconds, not {value!r}.")
    return min(float(value), 1e9)  # the kernel's timers take no infinity
