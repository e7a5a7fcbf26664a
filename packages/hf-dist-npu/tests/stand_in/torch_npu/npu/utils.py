import os
import re
from itertools import takewhile

import torch

_INSTALLED = 6
_selected = {}  # by process id


def _visible():
    if (listed := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is None:
        return list(range(_INSTALLED))
    words = re.match("[0-9,]*", listed)[0].split(",")
    ids = [int(word) for word in takewhile(lambda word: word and int(word) < _INSTALLED, words)]
    return ids if ids == sorted(set(ids)) else []


def set_device(device):
    if not isinstance(device, int):
        if torch.device(device).type != "npu":
            raise ValueError(f"Expected a npu device, but got: {device}")
        device = torch.device(device).index or 0
    if _selected.keys() - {os.getpid()}:
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess.")
    if device >= len(_visible()):
        raise RuntimeError(f"NPU function error: aclrtSetDevice({device}), error code is 107001")
    _selected[os.getpid()] = device


def current_device():
    return _selected.get(os.getpid(), 0)


def synchronize(device=None):
    pass


def get_cann_version(module="CANN"):
    return {"CANN": "9.1.0", "DRIVER": "25.2.0"}[module]
