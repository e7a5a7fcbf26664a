"""Asking the devices how they are, though a driver may never answer."""

import time
from collections.abc import Callable, Iterable

from hf_numa._errors import NumaError
from hf_numa._read.npu_smi import NpuWatch
from hf_numa._read.nvml import GpuWatch
from hf_numa._read.rdma import AdapterWatch
from hf_numa._read.sysfs import Root
from hf_numa._topology import Health, Kind


class HealthWatch:
    """The visible GPUs and NPUs, and the RDMA adapters. Events and link counters count from the last `read`."""

    def __init__(self) -> None:
        self._sources = [
            _Source("gpu", "GPUs", GpuWatch().read),
            _Source("npu", "NPUs", NpuWatch().read),
            _Source("nic", "adapters", AdapterWatch(Root()).read),
        ]

    def read(self, timeout_s: float = 5.0) -> list[Health]:
        """A driver that fails or is late gives a fault. While it stays stuck, it is not waited for again."""
        deadline = time.monotonic() + timeout_s
        for wait in [source.start() for source in self._sources]:
            wait(max(deadline - time.monotonic(), 0.0))
        return [health for source in self._sources for health in source.answers()]


class _Source:
    def __init__(self, kind: Kind, name: str, read: Callable[[], Iterable[Health]]) -> None:
        self._kind, self._name, self._read = kind, name, read
        self._answers: list[Health] = []
        self._is_busy = False

    def start(self) -> Callable[[float], None]:
        """Returns the way to wait for the answers."""
        import threading

        if self._is_busy:
            return lambda timeout_s: None
        self._answers, self._is_busy = [], True
        thread = threading.Thread(target=self._ask, name="health", daemon=True)
        thread.start()
        return thread.join

    def _ask(self) -> None:
        try:
            for health in self._read():  # one by one, to keep those that came before a hang
                self._answers.append(health)
        except Exception as error:  # noqa: BLE001  # a failure's report must not fail
            self._answers.append(self._fault(str(error) if isinstance(error, NumaError) else repr(error)))
        self._is_busy = False

    def answers(self) -> list[Health]:
        late = [self._fault("the driver does not answer")] if self._is_busy else []
        return [*self._answers, *late]

    def _fault(self, text: str) -> Health:
        return Health(self._kind, self._name, (text,))
