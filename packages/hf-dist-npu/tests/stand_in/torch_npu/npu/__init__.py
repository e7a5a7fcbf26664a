from .random import manual_seed  # noqa: F401
from .utils import _selected, current_device, set_device, synchronize  # noqa: F401


def device_count():
    return 6


def is_available():
    return True


def is_initialized():
    return bool(_selected)
