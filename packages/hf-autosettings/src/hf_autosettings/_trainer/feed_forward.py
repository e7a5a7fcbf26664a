"""The dense MLP, and a mixture of experts whose routed ones may be spread over ranks."""

from dataclasses import replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hf_autosettings._model.blocks import experts, mlp
from hf_autosettings._trainer.expert_parallel import Dispatch


class Mlp(nn.Module):
    def __init__(self, block: mlp.Mlp) -> None:
        super().__init__()
        self.gate = nn.Linear(block.hidden, block.ffn, block.bias) if block.gated else None
        self.up = nn.Linear(block.hidden, block.ffn, block.bias)
        self.down = nn.Linear(block.ffn, block.hidden, block.bias)

    def forward(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        """`scales` is a column with a factor for each token's output."""
        inner = F.silu(self.gate(x)) * self.up(x) if self.gate else F.gelu(self.up(x))
        if scales is None:
            return cast(Tensor, self.down(inner))
        output: Tensor = _ScaledLinear.apply(inner, scales, self.down.weight)  # type: ignore[no-untyped-call]
        return output if self.down.bias is None else output + scales * self.down.bias


class _ScaledLinear(torch.autograd.Function):
    """Like Megatron's weighted activation, it saves no second copy of the tokens for the scales' gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, scales, weight)
        return F.linear(x * scales, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, scales, weight = ctx.saved_tensors
        of_scaled = gradient @ weight
        return of_scaled * scales, (of_scaled * x).sum(-1, keepdim=True), gradient.T @ (x * scales)


class RoutedExperts(nn.ModuleDict):
    """This rank's, each under its number in the whole model."""

    def forward(self, tokens: Tensor, scales: Tensor, counts: list[int]) -> Tensor:
        parts = zip(self.values(), tokens.split(counts), scales.split(counts), strict=True)
        return torch.cat([expert(own, factors) for expert, own, factors in parts])


class Mixture(nn.Module):
    def __init__(self, block: experts.Experts, mesh: DeviceMesh | None) -> None:
        super().__init__()
        self.block, self.mesh = block, mesh
        dense, hidden = block.dense, block.dense.hidden
        expert = replace(
            dense, hidden=block.latent or hidden, ffn=block.ffn, bias=dense.bias and not block.unbiased
        )
        held = block.count // mesh.size() if mesh else block.count
        first = held * mesh.get_local_rank() if mesh else 0
        self.router = nn.Linear(hidden, block.count, block.router_bias)
        self.experts = RoutedExperts({str(number): Mlp(expert) for number in range(first, first + held)})
        self.narrow = nn.Linear(hidden, block.latent, dense.bias) if block.latent else nn.Identity()
        self.widen = nn.Linear(block.latent, hidden, dense.bias) if block.latent else nn.Identity()
        self.shared = Mlp(replace(dense, ffn=block.shared_ffn)) if block.shared_ffn else None
        self.shared_gate = nn.Linear(hidden, 1, bias=False) if block.shared_gate else None
        self.crowded, self.diverted = block.count, 0.0

    def unbalance(self, ranks: int, imbalance: float) -> None:
        """The experts of the first of `ranks` then get `imbalance` times their share of the tokens."""
        if ranks > 1:
            self.crowded, self.diverted = self.block.count // ranks, min((imbalance - 1) / (ranks - 1), 1)

    def choose(self, sequences: int, length: int, device: torch.device) -> Tensor:
        """Each token's experts, dealt in turn: an untrained router would give loads that no real job has."""
        turns = torch.arange(length * self.block.active, device=device) % self.block.count
        turns[: round(self.diverted * len(turns))] %= self.crowded
        return turns.view(length, -1).repeat(sequences, 1)

    def forward(self, x: Tensor) -> Tensor:
        tokens, active = x.flatten(0, 1), self.block.active
        chosen = self.choose(x.shape[0], x.shape[1], x.device)
        scales = self.router(tokens).softmax(-1).gather(1, chosen)
        dispatch = Dispatch(chosen.flatten(), self.block.count, self.mesh)
        results = self.experts(
            dispatch.send(self.narrow(tokens).repeat_interleave(active, 0)),
            dispatch.send(scales.view(-1, 1)),
            dispatch.counts,
        )
        output: Tensor = self.widen(dispatch.bring_back(results).unflatten(0, (-1, active)).sum(1))
        if self.shared:
            output = output + self.shared(tokens, self.shared_gate and self.shared_gate(tokens).sigmoid())
        return output.view_as(x)
