"""A plain decoder, or one pipeline stage of it. Build it on the meta device, and `materialise` it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hf_autosettings._model.blocks import attention, experts, mlp
from hf_autosettings._model.blocks.embedding import Embedding, Head
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.model import Model
from hf_autosettings._model.norm import Norm
from hf_autosettings._trainer.feed_forward import Mixture, Mlp


class RmsNorm(nn.Module):
    def __init__(self, width: int, fused: bool) -> None:
        super().__init__()
        self.weight, self.fused = nn.Parameter(torch.ones(width)), fused

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            return F.rms_norm(x, self.weight.shape, self.weight, 1e-6)
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).type_as(x) * self.weight


def _norm(norm: Norm, width: int, fused: bool) -> nn.Module:
    return nn.LayerNorm(width, bias=norm.bias) if norm.layer_norm else RmsNorm(width, fused)


class Attention(nn.Module):
    def __init__(self, block: attention.Attention, fused_norm: bool) -> None:
        super().__init__()
        self.block, self.window = block, block.window
        queries, keys = block.heads * block.head_dim, block.kv_heads * block.head_dim
        self.query = nn.Linear(block.hidden, queries, block.qkv_bias)
        self.key = nn.Linear(block.hidden, keys, block.qkv_bias)
        self.value = nn.Linear(block.hidden, keys, block.qkv_bias)
        self.output = nn.Linear(queries, block.hidden, block.out_bias)
        widths = {"head": (block.head_dim, block.head_dim), "all": (queries, keys)}.get(block.qk_norm, ())
        self.norms = nn.ModuleList(_norm(block.norm, width, fused_norm) for width in widths)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        query, key, value = self.query(x), self.key(x), self.value(x)
        if self.block.qk_norm == "all":
            query, key = self.norms[0](query), self.norms[1](key)
        query, key, value = (part.unflatten(-1, (-1, self.block.head_dim)) for part in (query, key, value))
        if self.block.qk_norm == "head":
            query, key = self.norms[0](query), self.norms[1](key)
        if self.block.rotary:
            query, key = _rotate(query, rotation), _rotate(key, rotation)
        length, mask = x.shape[1], None
        if 0 < self.window < length:
            mask = torch.ones(length, length, dtype=torch.bool, device=x.device).tril().triu(1 - self.window)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, enable_gqa=True
        )
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * rotation[0] + torch.cat([-x[..., half:], x[..., :half]], dim=-1) * rotation[1]


class Layer(nn.Module):
    def __init__(self, model: Model, index: int, fused_norm: bool, expert_mesh: DeviceMesh | None) -> None:
        super().__init__()
        mixer, residuals = model.stack.in_layers(attention.Attention)[index], model.needs(Residuals)
        self.attention = Attention(mixer or model.attention, fused_norm)
        sparse, dense = (model.stack.in_layers(experts.Experts)[index], model.stack.in_layers(mlp.Mlp)[index])
        self.mlp = Mixture(sparse, expert_mesh) if sparse else Mlp(dense or model.mlp)
        self.before = nn.ModuleList(_norm(residuals.norm, model.hidden, fused_norm) for _ in range(2))
        self.after = nn.ModuleList(
            _norm(residuals.norm, model.hidden, fused_norm) if residuals.sandwich else nn.Identity()
            for _ in range(2)
        )

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        x = x + self.after[0](self.attention(self.before[0](x), rotation))
        output: Tensor = x + self.after[1](self.mlp(self.before[1](x)))
        return output


class Decoder(nn.Module):
    """Takes tokens if it holds the first layer, and gives logits if it holds the last."""

    rotation: Tensor

    def __init__(
        self,
        model: Model,
        layers: range,
        vocab: int,
        seq_len: int,
        fused_norm: bool,
        expert_mesh: DeviceMesh | None = None,
    ) -> None:
        super().__init__()
        first, last = layers.start == 0, layers.stop == model.layers
        positions, head_dim = model.needs(Embedding).positions, model.attention.head_dim
        self.embedding = nn.Embedding(vocab, model.hidden) if first else None
        self.positions = nn.Embedding(max(positions, seq_len), model.hidden) if first and positions else None
        self.layers = nn.ModuleDict(
            {str(index): Layer(model, index, fused_norm, expert_mesh) for index in layers}
        )
        self.norm = _norm(model.needs(Head).norm, model.hidden, fused_norm) if last else None
        self.head = nn.Linear(model.hidden, vocab, bias=False) if last else None
        self.is_tied = model.needs(Embedding).tied
        self.register_buffer("rotation", torch.empty(2, seq_len, 1, head_dim), persistent=False)

    def tie(self) -> None:
        if self.is_tied and self.head and self.embedding:
            self.head.weight = self.embedding.weight

    def fill_rotation(self) -> None:
        _, seq_len, _, head_dim = self.rotation.shape
        angles = torch.outer(
            torch.arange(seq_len), 1e4 ** -(torch.arange(head_dim) * 2 % head_dim / head_dim)
        )
        self.rotation.copy_(torch.stack([angles.cos(), angles.sin()])[:, :, None])

    def mixtures(self) -> list[Mixture]:
        return [module for module in self.modules() if isinstance(module, Mixture)]

    def forward(self, x: Tensor) -> Tensor:
        if self.embedding:
            x = self.embedding(x)
        if self.positions:
            x = x + self.positions.weight[: x.shape[1]]
        for layer in self.layers.values():
            x = layer(x, self.rotation)
        if self.norm and self.head:
            x = self.head(self.norm(x))
        return x
