"""The two terms in which every block speaks: the share of the job it gets, and the work that causes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import GRAPHED, OFFLOADED, RECOMPUTED, UNFUSED


@dataclass(frozen=True)
class Shard:
    """One device's share of one micro-batch."""

    framework: Framework
    sequences: Amount = 1.0
    seq_len: Amount = 1.0
    tp: Amount = 1.0
    cp: Amount = 1.0
    ep: Amount = 1.0
    expert_tp: Amount = 1.0
    sequence_parallel: Amount = False
    all_to_all: Amount = False
    flash: Amount = True
    fused_norm: Amount = True
    element: Amount = 2.0  # Bytes of an activation.
    operand: Amount = 2.0  # Bytes of a matmul's input: 1 under fp8, and a half under fp4.
    cast_bytes: Amount = 4.0  # Traffic to quantise one element: it is read, and written in two orders.
    frozen: Amount = False  # Only adapters are trained.
    compiled: Amount = False
    document_len: Amount = 0.0  # 0 where attention spans the sequence.
    expert_load: Amount = 1.0  # The busiest device's routed tokens over an even share.
    dispatcher: Amount = 0
    loss: Amount = 0
    # Sets of words, as the layout's columns hold them.
    recomputed: Amount = 0
    offloaded: Amount = 0
    graphed: Amount = 0
    unfused: Amount = 0

    def lacks(self, kernel: str) -> Amount:
        """Whether this word of `kernels_off` is given."""
        return np.bool_(UNFUSED.among(self.unfused, kernel))

    @cached_property
    def tokens(self) -> Amount:
        return self.sequences * self.seq_len / self.cp

    @cached_property
    def resident_tokens(self) -> Amount:
        """Tokens held between the tensor-parallel regions."""
        return self.tokens / np.where(self.sequence_parallel, self.tp, 1)

    @property
    def input_tokens(self) -> Amount:
        """Tokens that a column-parallel matmul saves of its input."""
        return self.tokens if self.framework.keeps_gathered_input else self.resident_tokens


@dataclass(frozen=True)
class Work:
    """The forward pass of some blocks on one device. The backward pass follows from it."""

    parameters: Amount = 0.0
    expert_parameters: Amount = 0.0  # Apart, because fewer devices hold copies of them.
    adapter_parameters: Amount = 0.0  # What LoRA would add, for each unit of rank.
    matmul_flops: Amount = 0.0
    padding_flops: Amount = 0.0  # Of one more token through each expert of the device.
    ragged_flops: Amount = 0.0  # The part of `matmul_flops` in experts whose widths are not whole tiles.
    matmul_bytes: Amount = 0.0
    attention_flops: Amount = 0.0  # As executed, with the masked work that the kernel does not skip.
    useful_attention_flops: Amount = 0.0
    scan_flops: Amount = (
        0.0  # Of the chunked recurrences of Mamba and linear attention, which are small matmuls.
    )
    score_bytes: Amount = 0.0  # Traffic of attention scores, which only unfused attention has.
    streamed_bytes: Amount = 0.0  # Traffic of all other memory-bound kernels.
    kernels: Amount = 0.0
    graphed_kernels: Amount = 0.0  # The part of those that a CUDA graph replays.
    routings: Amount = 0.0  # Each needs its token counts on the host, unless the shapes are fixed.
    saved_bytes: Amount = 0.0
    saved_score_bytes: Amount = 0.0  # Apart, because selective recompute drops them.
    saved_logit_bytes: Amount = 0.0
    offloaded_bytes: Amount = 0.0  # Saved on the host instead.
    scratch_bytes: Amount = 0.0  # Freed before the next block runs, so blocks do not add up.
    placeholder_bytes: Amount = 0.0  # One weight-shaped tensor for each distinct shape.
    tp_bytes: Amount = 0.0  # Payload of all-reduces, or of the gather and scatter pairs that replace them.
    tp_calls: Amount = 0.0
    etp_bytes: Amount = 0.0  # The same, among the devices that split an expert.
    cp_bytes: Amount = 0.0  # Held by one device, and exchanged in the context-parallel group.
    ep_bytes: Amount = 0.0
    redone: Amount = 0.0  # A `Work`, if the backward pass runs some modules again.

    def __add__(self, other: "Work") -> "Work":
        total = object.__new__(Work)  # A search adds thousands, and a frozen class's __init__ is slow.
        amounts = vars(total)
        amounts.update(vars(self))
        for name, amount in vars(other).items():
            if type(amount) is not float or amount:  # Most are absent, and adding 0 to an array copies it.
                if type(mine := amounts[name]) is float and not mine:
                    amounts[name] = amount
                else:
                    amounts[name] = np.maximum(mine, amount) if name == "scratch_bytes" else mine + amount
        return total

    def __radd__(self, nothing: float) -> "Work":
        return self

    def times(self, count: Amount) -> "Work":
        def scaled(name: str, amount: Amount) -> Amount:
            if name in ("scratch_bytes", "placeholder_bytes") or (type(amount) is float and not amount):
                return amount
            return amount.times(count) if isinstance(amount, Work) else amount * count

        return Work(**{name: scaled(name, amount) for name, amount in vars(self).items()})


def linear(shard: Shard, tokens: Amount, inputs: Amount, outputs: Amount, bias: bool = False) -> Work:
    """A matmul with its weight. The caller counts the saved input, which several may share."""
    quantised = shard.operand < shard.element
    return Work(
        parameters=(inputs + bias) * outputs,
        adapter_parameters=inputs + outputs,
        matmul_flops=2 * tokens * inputs * outputs,
        matmul_bytes=shard.operand * inputs * (tokens + outputs) + shard.element * tokens * outputs,
        streamed_bytes=quantised * shard.cast_bytes * tokens * inputs,
        kernels=1 + 2 * quantised,
        placeholder_bytes=shard.element * inputs * outputs,
    )


def all_reduce(shard: Shard, tokens: Amount, width: int) -> Work:
    return Work(tp_bytes=shard.element * tokens * width, tp_calls=1.0)


def recomputable(shard: Shard, module: str, work: Work, drops: Amount) -> Work:
    """`work`, which a layout may run again as this module, to save `drops` bytes less."""
    redoes = RECOMPUTED.among(shard.recomputed, module)
    if not np.count_nonzero(redoes):
        return work
    return replace(
        work,
        saved_bytes=work.saved_bytes - redoes * drops,
        scratch_bytes=work.scratch_bytes + redoes * drops,
        redone=work.redone + replace(work, redone=0.0).times(redoes),
    )


def offloadable(shard: Shard, module: str, size: Amount) -> Work:
    """To add to work that saves `size` bytes, which a layout may send to the host as this module."""
    leaves = OFFLOADED.modules.among(shard.offloaded, module)
    return (
        Work(saved_bytes=leaves * -size, offloaded_bytes=leaves * size)
        if np.count_nonzero(leaves)
        else Work()
    )


def graphable(shard: Shard, kernels: Amount, *modules: str) -> Amount:
    """Those of the kernels that are replayed, if a graph of any of these modules would capture them."""
    captured = GRAPHED.among(shard.graphed, *modules)
    return captured * kernels if np.count_nonzero(captured) else 0.0
