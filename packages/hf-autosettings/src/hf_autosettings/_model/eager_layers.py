"""What autograd saves in transformers' own layers, with or without PEFT's adapters.

Each term is a tensor that `torch.autograd.graph.saved_tensors_hooks` shows. Sizes are bytes for one token.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Head
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.eager_family import EagerFamily
from hf_autosettings._model.matmuls import Matmul, matmuls_of
from hf_autosettings._model.model import UNPADDED
from hf_autosettings._model.norm import Norm
from hf_autosettings._model.stack import Block, Blocks
from hf_autosettings._model.work import Shard
from hf_autosettings._spec.columns import Amount


class Bytes(NamedTuple):
    saved: Amount
    scratch: Amount = 0.0  # The gradients that are alive at the worst moment of the backward pass.


@dataclass(frozen=True)
class EagerLayers:
    family: EagerFamily
    tokens: Amount
    seq_len: Amount
    element: Amount  # Of a matmul's input.
    stream: Amount  # Of the residual stream, which is wider where autocast runs fp32 weights.
    rank: Amount  # 0 where the weights themselves are trained.
    targets: Amount
    adapter_element: Amount
    adapter_copy: Amount  # Of the input, where a cast or a dropout gives each adapter its own. Else 0.
    quantised: Amount
    flash: Amount
    padded: Amount
    fused_norm: Amount
    fused_glu: Amount
    own_layers: Amount  # LitGPT's.

    def layer(self, blocks: Blocks) -> Bytes:
        parts = [self._block(block) for block in blocks]
        scratch = np.max(np.broadcast_arrays(*(each.scratch for each in parts)), axis=0)
        return Bytes(sum(each.saved for each in parts), scratch)

    def norm(self, norm: Norm, width: float, rows: int = 1, element: Amount = None) -> Amount:
        """RMSNorm keeps its input in fp32, and for its weight's gradient the normed tensor."""
        element = self.stream if element is None else element
        normed = (self.rank == 0) * norm.weight * (4 if self.family.scales_in_fp32 else element)
        return rows * (width * np.where(self.fused_norm | norm.layer_norm, element, 4 + normed) + 4)

    def _block(self, block: Block) -> Bytes:
        matmuls = matmuls_of(block, self.family)
        if isinstance(block, Residuals):
            return self._residuals(block)
        if isinstance(block, Attention):
            return self._attention(block, matmuls)
        if isinstance(block, Mlp):
            return self._feed_forward(block, block.ffn, matmuls)
        if isinstance(block, Experts):
            return self._experts(block, matmuls)
        if isinstance(block, Head):
            return Bytes(self.norm(block.norm, block.hidden) + self._inputs(matmuls))
        # A recurrent mixer is taken to run the same kernels as under Megatron.
        work = block.work(Shard(UNPADDED, element=self.element, operand=self.element, frozen=self.rank > 0))
        return Bytes(work.saved_bytes, work.scratch_bytes)

    def _inputs(self, matmuls: list[Matmul], is_saved: Amount = False, is_stream: bool = True) -> Amount:
        """Of matmuls that read one tensor. Only a trained weight needs it."""
        width, unsaved = matmuls[0].inputs, 1 - np.asarray(is_saved, dtype=int)
        casts = np.where(is_stream & (self.stream > self.element), len(matmuls), unsaved)
        adapters = sum(each.is_among(self.targets).astype(int) for each in matmuls)
        copies = np.where(self.own_layers & (matmuls[0].parts == "q"), adapters > 0, adapters)
        adapted = np.where(
            self.adapter_copy, copies * self.adapter_copy, (adapters > 0) * casts * self.element
        )
        adapted = adapted * width + adapters * self.rank * self.adapter_element
        # The bitsandbytes that LitGPT pins holds on to the input, though it has no use for it.
        adapted = adapted + (self.own_layers & self.quantised) * unsaved * self.element * width
        return np.where(self.rank > 0, adapted, casts * self.element * width)

    def _residuals(self, block: Residuals) -> Bytes:
        blocks = len(block.around)
        norms = (1 if block.shared_norm or self.family.parallel_norms else blocks) + block.sandwich * blocks
        masks = block.dropout * blocks
        # Both blocks count their input, though it is one tensor.
        is_counted_twice = block.shared_norm & (
            (self.rank == 0) | ((self.targets == 0) & (self.adapter_copy == 0))
        )
        rest = masks - is_counted_twice * self.element
        return Bytes(norms * self.norm(block.norm, block.hidden) + rest * block.hidden)

    def _attention(self, block: Attention, matmuls: list[Matmul]) -> Bytes:
        element, family, heads = self.element, self.family, block.heads
        output = heads * block.value_dim
        # With a mask, SDPA takes no grouped heads, and each layer makes its own additive copy of the mask.
        masked = (
            self.flash & ~self.own_layers & (self.padded | (block.window > 0) & (block.window < self.seq_len))
        )
        repeated = masked | ~self.flash | self.own_layers
        kv_heads = np.where(repeated, heads, block.kv_heads)
        core = element * (
            (heads + kv_heads) * block.head_dim + kv_heads * block.value_dim + masked * self.seq_len
        )
        capped = family.caps_scores * element
        scores = ~self.flash * heads * self.seq_len
        core += scores * (4 + element * (element < 4) + capped + block.dropout * (element + 1))
        core += self.flash * (element * output + 4 * heads)
        if isinstance(block, LatentAttention):
            around = self._latent(block)
        else:
            *projections, last = matmuls
            is_saved = self.flash & (not (family.copies_output or block.gate))
            around = self._inputs(projections) + self._inputs([last], is_saved, is_stream=False)
            around += element * heads * block.gate
            # Values are a view, which keeps the queries and keys from before their rotation alive.
            is_view = (family.joins_qkv | self.own_layers) & (kv_heads == block.kv_heads) & block.rotary
            around += is_view * element * (heads + block.kv_heads) * block.head_dim
        for count in (heads, block.kv_heads) if block.qk_norm != "none" else ():
            rows = count if block.qk_norm == "head" else 1
            around += self.norm(block.norm, count * block.head_dim / rows, rows, element)
        return Bytes(core + around, 8 * scores + 4 * element * output)

    def _latent(self, block: LatentAttention) -> Amount:
        def inputs(width: float, count: int = 1) -> Amount:
            return self._inputs([Matmul("q k v o", width, 0)] * count, is_stream=False)

        ranks = [rank for rank in (block.kv_rank, block.query_rank) if rank]
        compressed = sum(self.norm(block.norm, rank, 1, self.element) + inputs(rank) for rank in ranks)
        beside_values = self.element * block.heads * (block.head_dim - block.rope_dim)
        return inputs(block.hidden, 2) + compressed + beside_values + inputs(block.heads * block.value_dim)

    def _feed_forward(self, mlp: Mlp, ffn: int, matmuls: list[Matmul], has_input: bool = False) -> Bytes:
        *first, last = matmuls
        tensors = np.where(self.own_layers, 1, self.family.activation_tensors) + 2 * mlp.gated
        tensors = np.where(self.fused_glu, 1 + mlp.gated, tensors)
        inputs = self._inputs(first, has_input) + self._inputs([last], is_stream=False)
        scratch = self.element * ffn * (2 + mlp.gated) + 2 * self.stream * mlp.hidden
        return Bytes(inputs + tensors * self.element * ffn, scratch)

    def _experts(self, block: Experts, matmuls: list[Matmul]) -> Bytes:
        router, up, down, *shared = matmuls
        element, hidden = self.element, block.latent or block.dense.hidden
        tensors = 1 + 2 * block.dense.gated
        saved = block.active * element * (2 * hidden + tensors * block.ffn) + 4 * block.count
        saved += np.where(self.rank > 0, router.is_among(self.targets), 1) * element * block.dense.hidden
        if self.family.routes_in_fp32:
            saved += 4 * block.dense.hidden * (1 + block.count / self.tokens)
        for each in (up, down):
            is_adapted = (self.rank > 0) & each.is_among(self.targets)
            saved += ((self.rank == 0) | is_adapted) * block.active * element * each.inputs
            # PEFT adds the adapters to a copy of the experts' joined weights.
            saved += is_adapted * element * each.copies * each.inputs * each.outputs / self.tokens
        if shared:
            saved += self._feed_forward(block.dense, block.shared_ffn, shared, has_input=True).saved
            saved += block.shared_gate * element * block.dense.hidden
        return Bytes(saved, block.active * element * (2 * hidden + block.ffn) + 2 * self.stream * hidden)
