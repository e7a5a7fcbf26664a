"""Starting ranks under hf-spawn, and joining their world."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from hf_dist_npu._backend.accelerator import BACKEND_VARIABLE, Accelerator
from hf_dist_npu._backend.devices import LIST_VARIABLE, usable_devices

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class World:
    accelerator: Accelerator
    device: "torch.device"
    rank: int
    size: int

    def table(self, row: Sequence[float]) -> list[list[float]]:
        """Every rank's row, on every rank. It is a barrier too."""
        import torch
        import torch.distributed as dist

        rows = torch.zeros(self.size, len(row))  # float32, which every backend can reduce
        rows[self.rank] = torch.tensor(row)
        rows = rows.to(self.device)
        dist.all_reduce(rows)
        return rows.tolist()

    def largest(self, value: float) -> float:
        return max(row[0] for row in self.table([value]))

    def gather(self, value: object) -> list[Any]:
        """Every rank's JSON value. torch's own call unpickles, and anyone who reaches the store can be a rank."""
        import torch
        import torch.distributed as dist

        text = json.dumps(value).encode()
        padded = bytearray(text.ljust(round(self.largest(len(text)))))
        own = torch.frombuffer(padded, dtype=torch.int8).to(self.device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(rows, own)
        return [json.loads(bytes(row.tolist())) for row in rows]

    def leave(self) -> None:
        """No rank closes its connections while another still uses them, and the store's host goes last."""
        import torch.distributed as dist

        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"hf-dist-npu/{attempt}", dist.distributed_c10d._get_default_store())
        self.accelerator.synchronize()
        for stage, waits in (("finished", True), ("heard", self.rank == 0)):
            if store.add(stage, 1) == self.size:
                store.set(f"all {stage}", "")
            if waits:
                store.wait([f"all {stage}"])
        with freeing_groups():
            dist.destroy_process_group()


@contextlib.contextmanager
def freeing_groups() -> Iterator[None]:
    """For a block that drops the last reference to a process group.

    Older torch frees a group with the GIL held, and waits for gloo's threads, which need the GIL to
    free a tensor. A backend that outlives its group is freed without the GIL.
    """
    from torch.distributed.distributed_c10d import _world as torch_world

    backends = [group._get_backend(kind) for group in torch_world.pg_map for kind in group._device_types]
    try:
        yield
    finally:
        backends.clear()


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and "LOCAL_RANK" in os.environ


def launch_command(accelerator: Accelerator, ranks: int, *arguments: str) -> list[str]:
    flags = ["--standalone", f"--nproc-per-node={ranks}"]
    if accelerator.device_type != "cpu":  # only a rank knows its device, and binds itself as it selects it
        flags.append("--no-bind")
    return [sys.executable, "-m", "hf_spawn", *flags, *arguments]


def launch_environment(accelerator: Accelerator, devices: Sequence[int]) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PET_")}
    environment.pop("HF_SPAWN_HISTORY_DIR", None)  # a health check's ranks are no attempt of the job
    environment[BACKEND_VARIABLE] = accelerator.backend
    environment[LIST_VARIABLE] = ",".join(map(str, devices))
    return environment


def join(accelerator: Accelerator, timeout: timedelta | None = None) -> World:
    """In a rank of hf-spawn or torchrun."""
    import torch.distributed as dist

    local_rank = int(os.environ["LOCAL_RANK"])
    devices = usable_devices(accelerator) or range(local_rank + 1)
    if local_rank >= len(devices):
        raise ValueError(f"Local rank {local_rank} has no device among {list(devices)}. Start fewer ranks.")
    device = accelerator.select(devices[local_rank])
    dist.init_process_group(accelerator.backend, timeout=timeout)
    return World(accelerator, device, dist.get_rank(), dist.get_world_size())
