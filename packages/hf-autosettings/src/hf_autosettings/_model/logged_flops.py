"""A model's FLOPs as Megatron-LM counts them for its log, which is not quite what the model does."""

from dataclasses import replace
from functools import lru_cache

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Head
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.linear_attention import GatedDeltaNet, full_attention_period
from hf_autosettings._model.blocks.mamba import Mamba
from hf_autosettings._model.blocks.sparse_attention import SparseAttention
from hf_autosettings._model.model import UNPADDED, Model
from hf_autosettings._model.stack import Block, Blocks
from hf_autosettings._model.work import Shard

_ONE_TOKEN = Shard(UNPADDED)


@lru_cache(maxsize=256)
def logged_flops_per_token(model: Model, seq_len: int, padded_to: int, mtp_layers: int) -> float:
    """Three forward passes, whatever is frozen or recomputed. A vision encoder is left out."""

    def of(blocks: Blocks) -> float:
        return sum(_forward(_ungated(block) if model.is_clamped else block, seq_len) for block in blocks)

    stack, head = model.stack, model.stack.find(Head)
    layers = sum(of(blocks) * stack.kind_of_layer.count(at) for at, blocks in enumerate(stack.kinds))
    if period := full_attention_period(stack):  # The pattern is taken to go on through the MTP layers.
        kinds = [of(stack.kinds[at]) for at in stack.kind_of_layer]
        layers += sum(kinds[(len(kinds) + at) % period % len(kinds)] - kinds[-1] for at in range(mtp_layers))
    logits = 2 * head.hidden * -(-head.vocab // padded_to) * padded_to if head else 0
    mtp = model.mtp[1:] if stack.find(Mamba) else model.mtp  # A hybrid's count leaves out the projection.
    return 3 * (layers + mtp_layers * of(mtp) + (1 + mtp_layers) * logits)


def _ungated(block: Block) -> Block:
    """Megatron counts a gate only under --swiglu."""
    return replace(block, dense=replace(block.dense, gated=False)) if isinstance(block, Experts) else block


def _forward(block: Block, seq_len: int) -> float:
    is_sparse = isinstance(block, SparseAttention)  # Its indexer is left out.
    work = LatentAttention.work(block, _ONE_TOKEN) if is_sparse else block.work(_ONE_TOKEN)  # type: ignore[arg-type]
    flops = float(work.matmul_flops)
    if isinstance(block, Attention):  # Half of all scores, under any mask or window.
        return flops + block.heads * (block.head_dim + block.value_dim) * seq_len
    if isinstance(block, Experts):  # The router is left out.
        return flops - 2 * block.dense.hidden * (block.count + block.shared_gate)
    if isinstance(block, Mamba):  # Its inner width is taken to be twice the model's.
        inner = 2 * block.hidden
        projected = 3 * inner + 2 * block.groups * block.state + block.heads
        return 2 * block.hidden * projected + 7 * inner * block.state
    if isinstance(block, GatedDeltaNet):
        channels = 2 * block.key_heads * block.key_dim + block.value_heads * block.value_dim
        return flops + 2 * block.taps * channels + 8 * block.value_heads * block.value_dim**2
    return flops
