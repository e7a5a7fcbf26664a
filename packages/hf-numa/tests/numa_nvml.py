"""A stand-in for pynvml. Its GPUs are a list in the JSON file that STAND_IN_GPUS names, read at every call."""

import json
import os
import threading
from pathlib import Path
from types import SimpleNamespace

NVML_SUCCESS, NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION = 0, 3, 4
NVML_ERROR_TIMEOUT, NVML_ERROR_GPU_IS_LOST = 10, 15
NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC = 1, 0
NVML_NVLINK_MAX_LINKS = 18
nvmlEventTypeXidCriticalError = 8
unstuck = threading.Event()


def set_gpus(path, *gpus):
    Path(f"{path}.new").write_text(json.dumps(gpus))
    os.replace(f"{path}.new", path)


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__({3: "Not Supported", 10: "Timeout", 15: "GPU is lost"}[value])
        self.value = value


def _gpus():
    return json.loads(Path(os.environ["STAND_IN_GPUS"]).read_text())


def _fact(handle, key):
    gpu = _gpus()[handle]
    if gpu.get("hangs"):
        unstuck.wait()
    if "signal" in gpu:
        os.kill(os.getpid(), gpu["signal"])
    if gpu.get("lost") or key not in gpu:
        raise NVMLError(NVML_ERROR_GPU_IS_LOST if gpu.get("lost") else NVML_ERROR_NOT_SUPPORTED)
    return gpu[key]


def nvmlInit():
    _gpus()


nvmlShutdown = nvmlInit


def nvmlDeviceGetCount():
    return len(_gpus())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}abc"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(used=_fact(handle, "used_mib") << 20, total=80 << 30)


def nvmlDeviceGetTotalEccErrors(handle, kind, counter):
    return _fact(handle, "ecc") if (kind, counter) == (1, 0) else 999


def nvmlDeviceGetFieldValues(handle, fields):
    action = _gpus()[handle].get("action") if fields == [230] else None
    status, value = (NVML_ERROR_NOT_SUPPORTED, 77) if action is None else (NVML_SUCCESS, action)
    return [SimpleNamespace(nvmlReturn=status, value=SimpleNamespace(uiVal=value))]


def nvmlDeviceGetNvLinkState(handle, link):
    if link == NVML_NVLINK_MAX_LINKS - 1:  # the last question, which a job can wait for
        Path(f"{os.environ['STAND_IN_GPUS']}.asked-{handle}").touch()
    if link >= len(links := _fact(handle, "links")):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return links[link]


def nvmlEventSetCreate():
    return SimpleNamespace()


def nvmlDeviceRegisterEvents(handle, kinds, events):
    events.handle, events.seen = handle, len(_gpus()[handle].get("xids", []))


def nvmlEventSetWait_v2(events, timeout_ms):
    if not (new := _gpus()[events.handle].get("xids", [])[events.seen :]):
        raise NVMLError(NVML_ERROR_TIMEOUT)
    events.seen += 1
    return SimpleNamespace(eventData=new[0])
