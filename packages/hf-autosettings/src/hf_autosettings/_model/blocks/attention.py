"""Multi-head and grouped-query attention, with or without a sliding window."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from hf_autosettings._model.config import Config
from hf_autosettings._model.norm import Norm
from hf_autosettings._model.stack import MIXER, Block
from hf_autosettings._model.work import Shard, Work, all_reduce, linear, offloadable
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import ALL_TO_ALL
from hf_autosettings._spec.rule import Rule

# A flash kernel computes whole tiles on the mask's edge and has a prologue for each row of tiles.
_WASTED_KEYS = 192
# The softmax of one score takes as long as this many multiply-adds, which makes small heads slow.
_SOFTMAX_WIDTH = 48
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
_HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")


@dataclass(frozen=True)
class Attention(Block):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # Of queries and keys.
    value_dim: int
    norm: Norm
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: str = "none"
    rotary: bool = True
    dropout: bool = False
    causal: bool = True
    window: int = 0
    sinks: bool = False  # Each head learns a score that joins its softmax.
    gate: int = 0  # How many gates each head has on its output: none, one, or one for each channel.
    values_are_keys: bool = False  # One projection gives both.
    qk_norm_weight: bool = True

    slot, is_usual, module = MIXER, True, "attn"
    layer_types: ClassVar[tuple[str, ...]] = ("sliding_attention", "full_attention", "attention")

    @classmethod
    def from_config(cls, config: Config) -> Mapping[int, "Attention"]:
        keys = config.keys
        heads = keys.integer(*_HEADS)
        if (
            not keys.has(*_HEAD_DIM)
            and config.hidden % heads
            and not keys.flag("rounds_head_dim", default=False)
        ):
            raise keys.error(
                f"'num_attention_heads' ({heads}) must divide 'hidden_size' ({config.hidden}), or give 'head_dim'."
            )
        keys.accept("rounds_head_dim")
        return cls.with_head_dim(config, keys.integer(*_HEAD_DIM, default=config.hidden // heads))

    @staticmethod
    def with_head_dim(config: Config, head_dim: int) -> dict[int, "Attention"]:
        keys = config.keys
        heads = keys.integer(*_HEADS)
        kv_heads = 1 if keys.flag("multi_query", default=False) else heads
        kv_heads = keys.section("attn_config").integer("kv_n_heads", default=kv_heads)
        kv_heads = keys.integer("num_key_value_heads", "num_kv_heads", "n_kv_heads", default=kv_heads)
        if heads % kv_heads:
            raise keys.error(
                f"'num_key_value_heads' ({kv_heads}) must divide 'num_attention_heads' ({heads})."
            )
        bias, value_dim = (
            keys.flag("attention_bias", default=False),
            keys.integer("v_head_dim", default=head_dim),
        )
        qk_norm = "all" if keys.flag("qk_norm_across_heads", default=False) else "head"
        head_gate = keys.flag("head_gate", default=False)
        block = Attention(
            config.hidden,
            heads,
            kv_heads,
            head_dim,
            value_dim,
            norm=config.norm,
            qkv_bias=keys.flag("qkv_bias", "use_qkv_bias", default=bias),
            out_bias=keys.flag("attention_out_bias", default=bias),
            qk_norm=qk_norm if keys.flag("qk_norm", "use_qk_norm", "qk_layernorm", default=False) else "none",
            rotary=keys.flag("rotary", default=not config.positions),
            dropout=config.dropout,
            causal=keys.flag("is_causal", default=keys.values.get("use_bidirectional_attention") is not True),
            sinks=keys.flag("attention_sinks", default=False),
            gate=value_dim if keys.flag("attn_output_gate", default=False) else int(head_gate),
            values_are_keys=keys.flag("values_are_keys", default=False),
            qk_norm_weight=keys.flag("qk_norm_weight", default=True),
        )
        keys.accept("use_bidirectional_attention")
        windows = _windows(config)
        variants = {window: replace(block, window=window) for window in set(windows)}
        return {layer: variants[window] for layer, window in enumerate(windows)}

    def rules(self, framework: Framework, seq_len: int) -> Iterator[Rule]:
        heads, kv_heads = self.heads, self.kv_heads
        yield Rule("tp", lambda x: heads % x.tp == 0, f"tp must divide the {heads} attention heads")
        yield Rule("tp", lambda x: kv_heads % x.tp == 0, f"tp must divide the {kv_heads} key-value heads")
        if 0 < self.window < seq_len:
            yield Rule(
                "cp cp_mode",
                lambda x: (x.cp == 1) | (x.cp_mode == ALL_TO_ALL),
                "ring attention has no sliding window",
            )
        # A fine-tuning stack repeats the keys and values where there are too few.
        shared, kind = (heads, "attention") if framework.usual_stack else (kv_heads, "key-value")
        yield Rule(
            "tp cp cp_mode",
            lambda x: (x.cp_mode != ALL_TO_ALL) | (shared % (x.tp * x.cp) == 0),
            f"with all-to-all, tp * cp must divide the {shared} {kind} heads",
        )
        if framework.plain_only and self.qk_norm != "none":
            yield Rule("tp", lambda x: x.tp == 1, f"{framework.name} cannot split normed heads")

    def work(self, shard: Shard) -> Work:
        heads = self.heads / shard.tp
        kv_heads = np.maximum(self.kv_heads / shard.tp, 1)  # Replicated once there are too few to split.
        inputs = shard.operand * shard.input_tokens * self.hidden
        return (
            self.projections(shard, heads, kv_heads)
            + self._core(shard, heads, kv_heads)
            + (self._gate(shard, heads) if self.gate else Work())
            + linear(shard, shard.tokens, heads * self.value_dim, self.hidden, self.out_bias)
            + all_reduce(shard, shard.tokens, self.hidden)
            + Work(parameters=self.sinks * heads, saved_bytes=inputs)
            + offloadable(shard, "qkv_linear", inputs)
        )

    def projections(self, shard: Shard, heads: Amount, kv_heads: Amount) -> Work:
        """From the layer's input to this device's queries, keys and values."""
        outputs = (heads + kv_heads) * self.head_dim + (not self.values_are_keys) * kv_heads * self.value_dim
        work = linear(shard, shard.tokens, self.hidden, outputs, self.qkv_bias)
        norm = self.norm if self.qk_norm_weight else replace(self.norm, weight=False, bias=False)
        for count in (heads, kv_heads):
            if self.qk_norm == "head":
                work += norm.work(shard, shard.tokens * count, self.head_dim)
            elif self.qk_norm == "all":
                work += norm.work(shard, shard.tokens, count * self.head_dim)
        if self.rotary:
            rotated = shard.element * shard.tokens * (heads + kv_heads) * self.head_dim
            steps = 1 + 4 * shard.lacks("rope")  # Negate, join, two products and their sum.
            work += Work(streamed_bytes=2 * rotated * steps, kernels=2.0 + 2 * steps)
        return work

    def _gate(self, shard: Shard, heads: Amount) -> Work:
        output = shard.element * shard.tokens * heads * self.value_dim
        gates = shard.element * shard.tokens * heads * self.gate
        product = Work(streamed_bytes=gates + 2 * output, kernels=1.0, saved_bytes=gates + output)
        return linear(shard, shard.tokens, self.hidden, heads * self.gate) + product

    def span(self, shard: Shard) -> Amount:
        """The tokens of a document, from whose start a query has no keys."""
        return np.where(shard.document_len > 0, np.minimum(shard.document_len, shard.seq_len), shard.seq_len)

    def visible_keys(self, shard: Shard) -> Amount:
        """For the average query."""
        span = self.span(shard) if self.causal else shard.seq_len
        reach = np.minimum(self.window, span) if self.window else span
        return reach * (1 - reach / (2 * span)) if self.causal else reach

    def kernel_flops(self, shard: Shard, keys: Amount, width: int) -> Amount:
        """What a flash kernel takes for one query."""
        pieces = np.where(
            shard.all_to_all, 1, shard.cp
        )  # Each step of a ring is a kernel on a shorter piece.
        flops = 2 * (keys + _WASTED_KEYS * pieces) * (width + _SOFTMAX_WIDTH)
        return flops * 256 / (256 + _SOFTMAX_WIDTH)  # Efficiency is quoted for heads of 128.

    def _core(self, shard: Shard, heads: Amount, kv_heads: Amount) -> Work:
        seq_len, keys = shard.seq_len, self.visible_keys(shard)
        queries, width = shard.tokens * heads, self.head_dim + self.value_dim
        ring_steps = np.where(shard.all_to_all, 1, shard.cp)
        flash_flops = queries * self.kernel_flops(shard, keys, width)
        scores = np.where(shard.flash, 0, queries * seq_len)

        query = shard.element * queries * self.head_dim
        key_value = shard.element * shard.tokens * kv_heads * width
        output = shard.element * queries * self.value_dim
        merging = 3 + 9 * shard.lacks("ring_update")  # Passes over the output, to add one step's to the rest.
        # Scale, mask, cast, softmax and cast back, one by one.
        in_fp32 = shard.lacks("softmax") | (not shard.framework.fused_softmax)
        exchanged = (shard.cp > 1) & shard.all_to_all  # The output is then kept in both arrangements.
        offloaded = offloadable(shard, "core_attn", query + key_value) + offloadable(
            shard, "attn_proj", output
        )
        return offloaded + Work(
            attention_flops=np.where(shard.flash, flash_flops, 2 * scores * width),
            useful_attention_flops=2 * queries * keys * width,
            # Written, normalised and read; dropout rewrites them and keeps a one-byte mask.
            score_bytes=scores * (4 * shard.element + 20 * in_fp32 + self.dropout * (2 * shard.element + 1)),
            saved_score_bytes=scores * (shard.element + 4 * in_fp32 + self.dropout * (shard.element + 1)),
            scratch_bytes=2 * np.where(in_fp32, 4, shard.element) * scores,
            streamed_bytes=merging * output * (ring_steps - 1) + 2 * exchanged * (query + key_value + output),
            kernels=np.where(shard.flash, 2, 6) + 6 * (ring_steps - 1) + 8 * exchanged,
            saved_bytes=query + key_value + output * (1 + exchanged) + 4 * queries * shard.flash,
            cp_bytes=key_value + shard.all_to_all * (query + output),
        )


def _windows(config: Config) -> list[int]:
    """Each layer's window, or 0 where it sees the whole sequence."""
    keys, layers = config.keys, range(config.layers)
    window = keys.integer("sliding_window", default=0, least=0, most=2**31)
    if not keys.flag("use_sliding_window", default=True) or not window:
        return [0] * config.layers
    if types := config.layer_types():
        return [window * (name == "sliding_attention") for name in types]
    pattern = keys.values.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern:  # Such as LLLG, for local and global.
        return [window * (pattern[layer % len(pattern)] == "L") for layer in layers]
    if pattern is not None:
        period = keys.integer("sliding_window_pattern")
        return [window * ((layer + 1) % period != 0) for layer in layers]
    first = keys.integer("max_window_layers", default=0, least=0)
    return [window * (layer >= first) for layer in layers]
