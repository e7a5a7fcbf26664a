"""A block's matmuls as LoRA sees them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding, Head
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.latent_attention import LatentAttention
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.residuals import Residuals
from hf_autosettings._model.eager_family import EagerFamily
from hf_autosettings._model.model import UNPADDED
from hf_autosettings._model.stack import Block
from hf_autosettings._model.work import Shard
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.layout import TARGETS

QKV, GATE_UP = "q k v", "gate up"


class Matmul(NamedTuple):
    parts: str  # The words of `lora_targets`, any of which gives it an adapter.
    inputs: float
    outputs: float
    copies: int = 1  # One for each expert.
    uses: int = 1  # By each token.
    ranks: int = 1  # PEFT gives the experts' joined matmul the rank of both its parts.

    def is_among(self, targets: Amount) -> Amount:
        """No targets mean every matmul of the layers."""
        return np.where(targets == 0, self.parts != "head", TARGETS.among(targets, *self.parts.split()))


def matmuls_of(block: Block, family: EagerFamily) -> list[Matmul]:
    if isinstance(block, Attention) and not isinstance(block, LatentAttention):
        widths = {
            "q": block.heads * (block.head_dim + block.gate),
            "k": block.kv_heads * block.head_dim,
            "v": block.kv_heads * block.value_dim * (not block.values_are_keys),
        }
        output = Matmul("o", block.heads * block.value_dim, block.hidden)
        return [*_side_by_side(block.hidden, widths, family.joins_qkv), output]
    if isinstance(block, Mlp):
        return _feed_forward(block, block.ffn, family.joins_gate_up)
    if isinstance(block, Experts):
        routed = _feed_forward(block.dense, block.ffn, joined=True)
        return [
            Matmul("gate", block.dense.hidden, block.count),  # The router has that name too.
            *(
                each._replace(copies=block.count, uses=block.active, ranks=len(each.parts.split()))
                for each in routed
            ),
            *(_feed_forward(block.dense, block.shared_ffn, family.joins_gate_up) if block.shared_ffn else ()),
        ]
    if isinstance(block, Head):
        return [Matmul("head", block.hidden, block.vocab)]
    if isinstance(block, Residuals | Embedding):
        return []
    ends = float(block.work(Shard(UNPADDED)).adapter_parameters)  # Any other mixer is adapted as a whole.
    return [Matmul(f"{QKV} o", ends / 2, ends / 2)]


def _side_by_side(inputs: int, widths: dict[str, int], joined: bool) -> list[Matmul]:
    if joined:
        return [Matmul(" ".join(widths), inputs, sum(widths.values()))]
    return [Matmul(name, inputs, width) for name, width in widths.items() if width]


def _feed_forward(mlp: Mlp, ffn: int, joined: bool) -> list[Matmul]:
    widths = dict.fromkeys(GATE_UP.split() if mlp.gated else ["up"], ffn)
    return [*_side_by_side(mlp.hidden, widths, joined), Matmul("down", ffn, mlp.hidden)]


def adapter_parameters(blocks: Iterable[Block], family: EagerFamily, targets: Amount) -> Amount:
    """For each unit of rank."""
    matmuls = (each for block in blocks for each in matmuls_of(block, family))
    return sum(
        each.is_among(targets) * each.copies * each.ranks * (each.inputs + each.outputs) for each in matmuls
    )
