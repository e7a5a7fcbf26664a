"""The process-wide random generators: Python's, NumPy's, torch's and the current device's."""

import random
import sys
from typing import Any

import torch

from hf_runtime._checkpoint import devices


def capture() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if "numpy" in sys.modules:
        states["numpy"] = sys.modules["numpy"].random.get_state()
    for name, device in devices.modules().items():
        if device.is_initialized():
            states[name] = device.get_rng_state()
    return states


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        import numpy

        numpy.random.set_state(states["numpy"])
    for name, device in devices.modules().items():
        if name in states and device.is_available():
            device.set_rng_state(states[name])
