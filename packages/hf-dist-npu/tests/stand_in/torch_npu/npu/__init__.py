from .random import manual_seed  # noqa: F401
from .utils import _selected, _visible, current_device, set_device, synchronize  # noqa: F401


def device_count():
    return len(_visible())


def is_available():
    return device_count() > 0


def is_initialized():
    return bool(_selected)
