"""Takes tokens to their experts' ranks and the results back, with Megatron's all-to-all dispatch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


class Dispatch:
    """The way of one micro-batch's rows. `chosen` has each row's expert, and `counts` each own expert's rows."""

    def __init__(self, chosen: Tensor, experts: int, mesh: DeviceMesh | None) -> None:
        self.group = mesh.get_group() if mesh else None
        ranks = mesh.size() if mesh else 1
        self.by_rank = chosen.argsort(stable=True)
        sent = received = torch.bincount(chosen, minlength=experts)
        if self.group:
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=self.group)
            own_expert = torch.arange(experts, device=chosen.device) % (experts // ranks)
            self.by_expert = own_expert.repeat_interleave(received).argsort(stable=True)
            self.sent, self.received = (each.view(ranks, -1).sum(1).tolist() for each in (sent, received))
        self.counts: list[int] = received.view(ranks, -1).sum(0).tolist()

    def send(self, rows: Tensor) -> Tensor:
        rows = rows[self.by_rank]
        if self.group:
            rows = _all_to_all(rows, self.sent, self.received, self.group)[self.by_expert]
        return rows

    def bring_back(self, rows: Tensor) -> Tensor:
        if self.group:
            rows = _all_to_all(rows[self.by_expert.argsort()], self.received, self.sent, self.group)
        return rows[self.by_rank.argsort()]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


_all_to_all: Callable[..., Tensor] = _AllToAll.apply
