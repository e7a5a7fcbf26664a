"""ZeRO 0 to 3: FSDP2 for stages 2 and 3, and plain collectives for the two that it lacks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from hf_autosettings._trainer.network import Decoder


def local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_weights(decoder: Decoder, mesh: DeviceMesh, expert_replicas: DeviceMesh | None, zero: int) -> None:
    if expert_replicas:
        for mixture in decoder.mixtures():
            fully_shard(mixture.experts, mesh=expert_replicas, reshard_after_forward=zero == 3)
    for layer in decoder.layers.values():
        fully_shard(layer, mesh=mesh, reshard_after_forward=zero == 3)
    fully_shard(decoder, mesh=mesh, reshard_after_forward=False)


class Optimizer:
    """AdamW on this rank's part of weights that `mesh` replicates. torch's ZeroRedundancyOptimizer takes no DTensor.

    `sources` is the number of ranks whose tokens each gradient adds up: `ep` for experts.
    """

    def __init__(self, weights: list[nn.Parameter], mesh: DeviceMesh, zero: int, sources: int = 1) -> None:
        self.weights, self.mesh, self.sources = weights, mesh, sources
        self.averages = zero < 2 and mesh.size() > 1
        self.parts = mesh.size() if zero == 1 else 1
        self.adam: torch.optim.AdamW | None = None

    def _own(self, tensor: Tensor) -> Tensor:
        flat = local(tensor).view(-1)
        return flat.tensor_split(self.parts)[self.mesh.get_local_rank()] if self.parts > 1 else flat

    def step(self) -> None:
        weights = self.weights
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if self.sources > 1:
            for gradient in gradients:
                local(gradient).div_(self.sources)
        if self.averages:
            shares = [local(gradient).div_(self.mesh.size()) for gradient in gradients]
            _wait([dist.all_reduce(share, group=self.mesh.get_group(), async_op=True) for share in shares])
        # Made late, because FSDP moves its shards during the first forward pass.
        self.adam = self.adam or torch.optim.AdamW([self._own(weight) for weight in weights], lr=1e-3)
        for own, gradient in zip(self.adam.param_groups[0]["params"], gradients, strict=True):
            own.grad = self._own(gradient)
        self.adam.step()
        self.adam.zero_grad()
        if self.parts > 1:
            group = self.mesh.get_group()
            _wait(
                [
                    dist.broadcast(part, dist.get_global_rank(group, owner), group, async_op=True)
                    for weight in weights
                    for owner, part in enumerate(local(weight).view(-1).tensor_split(self.parts))
                ]
            )


def _wait(requests: list[dist.Work | None]) -> None:
    for request in filter(None, requests):
        request.wait()
