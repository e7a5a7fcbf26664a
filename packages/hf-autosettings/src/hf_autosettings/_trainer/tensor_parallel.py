"""Megatron's column and row split, with DTensor."""

from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from hf_autosettings._trainer.network import Decoder

_BY_ROW = ("output", "down")
_BY_COLUMN = ("query", "key", "value", "gate", "up", "head")


class SplitEmbedding(nn.Embedding):
    """Each rank looks up its own rows. `RowwiseParallel` would give every rank the whole table's gradient."""

    def __init__(self, whole: nn.Embedding, mesh: DeviceMesh) -> None:
        super().__init__(whole.num_embeddings, whole.embedding_dim, _weight=whole.weight)
        self.weight, self.mesh = nn.Parameter(distribute_tensor(whole.weight, mesh, [Shard(0)])), mesh

    def forward(self, tokens: Tensor) -> Tensor:
        rows = cast(DTensor, self.weight).to_local()
        index = tokens - self.mesh.get_local_rank() * len(rows)
        elsewhere = (index < 0) | (index >= len(rows))
        part = F.embedding(index.masked_fill(elsewhere, 0), rows).masked_fill(elsewhere[..., None], 0)
        return DTensor.from_local(part, self.mesh, [Partial()]).full_tensor()


def split_tensors(decoder: Decoder, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {
        name: RowwiseParallel() if name.endswith(_BY_ROW) else ColwiseParallel()
        for name, _ in decoder.named_modules()
        if name.endswith((*_BY_ROW, *_BY_COLUMN))
    }
    parallelize_module(decoder, mesh, plan)
    if decoder.embedding:
        decoder.embedding = SplitEmbedding(decoder.embedding, mesh)


def split_cross_entropy(logits: Tensor, targets: Tensor, mesh: DeviceMesh) -> Tensor:
    """Over logits split by vocabulary. It and its backward pass must run inside `loss_parallel()`."""
    return cast(DTensor, F.cross_entropy(DTensor.from_local(logits, mesh, [Shard(1)]), targets)).to_local()
