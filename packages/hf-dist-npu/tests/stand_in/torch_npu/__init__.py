"""A stand-in for torch_npu: its "hccl" is gloo underneath, and no tensor can live on its devices.

Like the real one it serves NPU tensors only, so a collective on a CPU tensor needs a gloo group.
"""

import torch
import torch.distributed as dist

from . import npu


def _new_backend(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def get_hccl_comm_name(self, rank, init_comm=True):
    if rank < 0:
        raise RuntimeError(f"Invalid rank {rank}")
    return f"hccl-of-{self.size()}-for-{rank}-on-{npu.current_device()}"


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
dist.Backend.register_backend("hccl", _new_backend, devices=["npu"])
torch._C._distributed_c10d.Backend.get_hccl_comm_name = get_hccl_comm_name
