"""The time that fine-tuning adds to a block: its adapters, and unpacking its quantised weights."""

import numpy as np

from hf_autosettings._model.blocks.embedding import Head
from hf_autosettings._model.eager_family import EagerFamily
from hf_autosettings._model.matmuls import matmuls_of
from hf_autosettings._model.stack import Block
from hf_autosettings._model.work import Shard, Work
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.layout import QUANTISED_BYTES, is_any
from hf_autosettings._spec.stacks import has_option

# The least that an adapter moves: its input is cast or dropped out, and its output added to the weight's.
_INPUT_PASSES, _OUTPUT_PASSES, _ADAPTER_KERNELS = 2, 3, 6
_CAST_PASSES = 3  # For an fp32 adapter, the input is also written and read in that dtype.
_UPCAST_LOGIT_BYTES = 14  # An unfused loss reads the logits, and writes and reads two fp32 copies.


def tuning_work(block: Block, family: EagerFamily, shard: Shard, cases: Layouts, eager: Amount) -> Work:
    """The frameworks with layers of their own are fitted without their adapters' time."""
    work, is_fused = Work(), shard.compiled | has_option(cases, "fused-lora")
    is_cast = shard.framework.fully_sharded & (
        ~has_option(cases, "pure-bf16") | has_option(cases, "fp32-adapters")
    )
    is_packed = (cases.quantization > 0) & (not isinstance(block, Head))
    packed_bytes = np.array(list(QUANTISED_BYTES.values()))[cases.quantization]
    for each in matmuls_of(block, family):
        adapted, tokens = eager & shard.frozen & each.is_among(cases.lora_targets), shard.tokens * each.uses
        passes = np.where(
            is_fused,
            each.inputs + each.outputs,
            (_INPUT_PASSES + is_cast * _CAST_PASSES) * each.inputs + _OUTPUT_PASSES * each.outputs,
        )
        unpacked = is_packed * each.copies * each.inputs * each.outputs / (shard.tp * shard.ep)
        work += Work(
            matmul_flops=adapted * 2 * tokens * cases.lora_rank * (each.inputs + each.outputs),
            streamed_bytes=adapted * shard.element * tokens * passes
            + unpacked * (packed_bytes + shard.element),
            kernels=adapted * np.where(is_fused, 2, _ADAPTER_KERNELS) + is_packed * 2 * each.copies,
        )
        if isinstance(block, Head):
            is_unfused = eager & ~shard.compiled & is_any("fused_loss", cases.fused_loss, None, "none")
            work += Work(streamed_bytes=is_unfused * _UPCAST_LOGIT_BYTES * tokens * each.outputs)
    return work
