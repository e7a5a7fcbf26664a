"""What only NVML knows. It creates no device context, and every answer is optional."""

from collections.abc import Callable
from typing import Any, TypeVar

from hf_numa._read.pci import normalize_address
from hf_numa._warn import warn_once

_T = TypeVar("_T")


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
