"""Megatron's column and row split, with DTensor."""

import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from hf_autosettings._trainer.network import Decoder

_BY_ROW = ("output", "down")
_BY_COLUMN = ("query", "key", "value", "gate", "up", "head")


def split_tensors(decoder: Decoder, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {}
    for name, _ in decoder.named_modules():
        leaf = name.rpartition(".")[2]
        if leaf == "embedding":
            plan[name] = RowwiseParallel(input_layouts=Replicate())
        elif leaf in (*_BY_ROW, *_BY_COLUMN):
            plan[name] = RowwiseParallel() if leaf in _BY_ROW else ColwiseParallel()
    parallelize_module(decoder, mesh, plan)


def split_cross_entropy(logits: Tensor, targets: Tensor, mesh: DeviceMesh) -> Tensor:
    """Over logits split by vocabulary. It and its backward pass must run inside `loss_parallel()`."""
    loss = F.cross_entropy(DTensor.from_local(logits, mesh, [Shard(1)]), targets)
    return loss.to_local() if isinstance(loss, DTensor) else loss
