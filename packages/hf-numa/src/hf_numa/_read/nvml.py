"""What only NVML knows. It creates no device context, and every answer is optional."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hf_numa._errors import NumaError
from hf_numa._read.pci import normalize_address
from hf_numa._read.visible import parse_cuda, select_cuda
from hf_numa._topology import Health
from hf_numa._warn import warn_once

_T = TypeVar("_T")
_RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name
_RECOVERY_ACTIONS = {
    1: "needs a reset",
    2: "needs the node to be rebooted",
    3: "needs its peer-to-peer traffic to be drained",
    4: "needs to be drained and reset",
}
_MOST_EVENTS = 1000  # a broken GPU can raise them without end
_EVENT_WAIT_MS = 1


def _ask(question: Callable[[Any], _T]) -> _T | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        warn_once(f"NVML gave no answer: {error}.")
        return None


def uuid_of(address: str) -> str | None:
    """`/proc` shows question marks for a GPU that nothing has initialised yet."""
    return _ask(lambda nvml: str(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetHandleByPciBusId(address))))


def cards() -> list[tuple[str | None, str, str]]:
    """The address, model and UUID of each GPU."""

    def question(nvml: Any) -> list[tuple[str | None, str, str]]:
        return [
            (_address(nvml, gpu), str(nvml.nvmlDeviceGetName(gpu)), str(nvml.nvmlDeviceGetUUID(gpu)))
            for gpu in map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        ]

    return _ask(question) or []


def parent_address_of(mig_id: str) -> str | None:
    def question(nvml: Any) -> str | None:
        instance = nvml.nvmlDeviceGetHandleByUUID(mig_id)
        return _address(nvml, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance))

    return _ask(question)


def _address(nvml: Any, gpu: Any) -> str | None:
    try:
        bus_id = nvml.nvmlDeviceGetPciInfo(gpu).busId
    except nvml.NVMLError:  # a sandbox may keep it back
        return None
    return normalize_address(bus_id.decode() if isinstance(bus_id, bytes) else bus_id)


class GpuWatch:
    """Keeps NVML open from its first `read`, since an Xid reaches only those who listened before it."""

    def __init__(self) -> None:
        self._gpus: list[_Gpu] | None = None

    def read(self) -> Iterator[Health]:
        if self._gpus is None:
            self._gpus = _visible_gpus()
        return (gpu.read() for gpu in self._gpus)


def _visible_gpus() -> list["_Gpu"]:
    try:
        import pynvml
    except ImportError:
        return []
    try:
        pynvml.nvmlInit()
        gpus = [_Gpu(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        if os.path.exists("/dev/nvidiactl"):
            raise NumaError(f"NVML does not start ({error})") from None
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return gpus
    return [gpus[position] for position in select_cuda(parse_cuda(visible), [gpu.uuid() for gpu in gpus])]


class _Gpu:
    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self._index = nvml, index
        self._events: Any = None
        self._links_seen_up: set[int] = set()  # a link that was never up may have no cable

    def _optional(self) -> contextlib.AbstractContextManager[None]:
        """For what a model, a driver or an older binding may lack."""
        return contextlib.suppress(self._nvml.NVMLError, AttributeError)

    def uuid(self) -> str | None:
        with self._optional():
            return str(self._nvml.nvmlDeviceGetUUID(self._nvml.nvmlDeviceGetHandleByIndex(self._index)))
        return None

    def read(self) -> Health:
        nvml, name = self._nvml, f"GPU {self._index}"
        faults = self._xids()  # first, since they say why a GPU no longer answers
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(self._index)
            self._listen(handle)
            used, total = self._memory(handle)
        except nvml.NVMLError as error:
            return Health("gpu", name, (*faults, f"does not answer ({error})"))
        with self._optional():
            kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
            if errors := nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC):
                faults.append(f"{errors} uncorrected ECC errors")
        with self._optional():
            field = nvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION_FIELD])[0]
            # The call succeeds for a field that the driver lacks, and its value then means nothing.
            if field.nvmlReturn == nvml.NVML_SUCCESS and (action := field.value.uiVal):
                faults.append(_RECOVERY_ACTIONS.get(action, f"needs recovery action {action}"))
        faults += [f"NVLink {link} is down" for link in self._links_lost(handle)]
        return Health("gpu", name, tuple(faults), used, total)

    def _memory(self, handle: Any) -> tuple[int | None, int | None]:
        """Raises for a GPU that has fallen off the bus. One that shares the host's memory just has no figure."""
        try:
            memory = self._nvml.nvmlDeviceGetMemoryInfo(handle)
        except self._nvml.NVMLError as error:
            if error.value in (self._nvml.NVML_ERROR_NOT_SUPPORTED, self._nvml.NVML_ERROR_NO_PERMISSION):
                return None, None
            raise
        return memory.used, memory.total

    def _listen(self, handle: Any) -> None:
        if self._events is None:
            with self._optional():
                self._events = self._nvml.nvmlEventSetCreate()
                self._nvml.nvmlDeviceRegisterEvents(
                    handle, self._nvml.nvmlEventTypeXidCriticalError, self._events
                )

    def _xids(self) -> list[str]:
        xids = []
        with self._optional():  # the wait raises when no event is left
            for _ in range(0 if self._events is None else _MOST_EVENTS):
                xids.append(f"Xid {self._nvml.nvmlEventSetWait_v2(self._events, _EVENT_WAIT_MS).eventData}")
        return list(dict.fromkeys(xids))

    def _links_lost(self, handle: Any) -> list[int]:
        up = set()
        for link in range(getattr(self._nvml, "NVML_NVLINK_MAX_LINKS", 0)):
            with self._optional():
                if self._nvml.nvmlDeviceGetNvLinkState(handle, link):
                    up.add(link)
        self._links_seen_up |= up
        return sorted(self._links_seen_up - up)
