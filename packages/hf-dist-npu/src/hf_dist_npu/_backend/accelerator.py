"""The seam that hides the hardware: npu/hccl, cuda/nccl or cpu/gloo."""

import importlib
import importlib.util
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

BACKEND_VARIABLE = "HF_DIST_BACKEND"
_log = logging.getLogger("hf_dist_npu")


class BackendError(RuntimeError):
    """The backend that was asked for cannot be used here."""


@dataclass(frozen=True)
class Accelerator:
    backend: str
    device_type: str
    visible_variable: str = ""

    @property
    def _runtime(self) -> Any:
        """torch.npu, torch.cuda or torch.cpu, which share their function names."""
        import torch

        if self.device_type == "npu":
            importlib.import_module("torch_npu")
        return getattr(torch, self.device_type)

    def device_count(self) -> int | None:
        """None on the CPU, where any id will do. Starts no device context, so fork stays safe."""
        return None if self.device_type == "cpu" else int(self._runtime.device_count())

    def select(self, device_id: int) -> "torch.device":
        """Make this the process's device, and move to its NUMA node."""
        import torch

        import hf_numa

        os.environ["TILE_FWK_DEVICE_ID"] = str(device_id)
        if self.device_type == "cpu":
            return torch.device("cpu")
        try:
            hf_numa.bind(hf_numa.place(1, devices=[device_id])[0])
        except hf_numa.NumaError as error:
            _log.warning("not bound to the NUMA node of %s:%d: %s", self.device_type, device_id, error)
        self._runtime.set_device(device_id)
        return torch.device(self.device_type, device_id)

    def model(self, device: "torch.device") -> str:
        if self.device_type != "cpu":
            return str(self._runtime.get_device_name(device))
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return " ".join(re.findall(r"(?m)^(?:model name|flags|CPU part|Features)\s*: (.*)", first))

    def synchronize(self) -> None:
        self._runtime.synchronize()

    def is_busy(self, device: "torch.device") -> bool:
        """Whether the device has work that it has not finished, such as a collective."""
        return self.device_type != "cpu" and not self._runtime.default_stream(device).query()

    def seed(self, seed: int) -> None:
        if self.device_type != "cpu":
            self._runtime.manual_seed(seed)

    def communicator_name(self, group: Any, rank: int) -> str:
        import torch

        if self.backend == "hccl":
            return str(group._get_backend(torch.device("npu")).get_hccl_comm_name(rank))
        return str(group.group_name)

    def why_missing(self) -> str | None:
        import torch.distributed as dist

        if self.device_type == "npu" and not importlib.util.find_spec("torch_npu"):
            return "torch_npu is not installed (it is the npu extra)"
        try:
            count = self.device_count()
        except (ImportError, OSError, RuntimeError) as error:
            return f"its runtime does not load ({error})"
        if not dist.is_available() or not dist.is_backend_available(self.backend):
            return "this torch was built without it"
        return f"no {self.device_type} device is visible" if count == 0 else None


# In order of preference.
ACCELERATORS = {
    "hccl": Accelerator("hccl", "npu", "ASCEND_RT_VISIBLE_DEVICES"),
    "nccl": Accelerator("nccl", "cuda", "CUDA_VISIBLE_DEVICES"),
    "gloo": Accelerator("gloo", "cpu"),
}


def forced_backend(backend: str | None = None) -> str | None:
    name = (backend or os.environ.get(BACKEND_VARIABLE, "")).strip().lower()
    if name not in ("", "auto", *ACCELERATORS):
        raise ValueError(
            f"The backend (or {BACKEND_VARIABLE}) must be {', '.join(ACCELERATORS)} or auto, not {name!r}."
        )
    return name if name in ACCELERATORS else None


def detect(backend: str | None = None) -> Accelerator:
    """The backend that is named here or in HF_DIST_BACKEND, or else the best one present."""
    forced = forced_backend(backend)
    for name in [forced] if forced else ACCELERATORS:
        if (reason := ACCELERATORS[name].why_missing()) is None:
            return ACCELERATORS[name]
    raise BackendError(f"The {name} backend cannot be used: {reason}. Run hf-dist-npu doctor to see more.")
