"""Gated DeltaNet (arXiv:2412.06464, section 3), the linear attention of Qwen3-Next, as Megatron runs it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from hf_autosettings._model.config import Config
from hf_autosettings._model.norm import RMS_NORM
from hf_autosettings._model.stack import MIXER, Block, Stack
from hf_autosettings._model.work import Shard, Work, all_reduce, linear
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.rule import Rule

_CHUNK = 64  # Tokens that the kernel solves at once.


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int = 4

    slot, module = MIXER, "attn"
    layer_types = ("linear_attention",)

    @classmethod
    def from_config(cls, config: Config) -> Mapping[int, "GatedDeltaNet"]:
        keys, layers = config.keys, config.layers_named(cls.layer_types)
        sizes = [
            f"linear_{name}"
            for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        ]
        if config.layer_types():  # A model that is cut short may have none of these layers left.
            keys.accept(*sizes, "linear_conv_kernel_dim")
        if not layers:
            return {}
        if not keys.has(*sizes):
            raise keys.error(
                f"'linear_attention' layers can be costed only as Gated DeltaNet, which has {sizes[0]!r}."
            )
        key_heads, value_heads, key_dim, value_dim = map(keys.integer, sizes)
        if value_heads % key_heads:
            raise keys.error(f"{sizes[0]!r} ({key_heads}) must divide {sizes[1]!r} ({value_heads}).")
        taps = keys.integer("linear_conv_kernel_dim", default=4)
        return dict.fromkeys(layers, cls(config.hidden, key_heads, value_heads, key_dim, value_dim, taps))

    def rules(self, framework: Framework, seq_len: int) -> Iterator[Rule]:
        heads = self.key_heads
        yield Rule(
            "tp", lambda x: heads % x.tp == 0, f"tp must divide the {heads} linear-attention key heads"
        )
        yield Rule("cp", lambda x: x.cp == 1, "linear attention is not split by cp")

    def work(self, shard: Shard) -> Work:
        tokens, heads = shard.tokens, self.value_heads / shard.tp
        values = heads * self.value_dim
        channels = 2 * self.key_heads / shard.tp * self.key_dim + values  # Queries, keys and values.
        convolved, output = shard.element * tokens * channels, shard.element * tokens * values
        gated = tokens * values * (1 - shard.frozen)
        return (
            # With the output's gate, and for each head a decay and a rate of writing.
            linear(shard, tokens, self.hidden, channels + values + 2 * heads)
            + Work(
                parameters=self.taps * channels + 2 * heads,
                # A transposed copy, the convolution, and norms or copies of its parts; the gate and a transpose.
                streamed_bytes=6 * convolved + 5 * output,
                kernels=14.0,
                # The inputs of the convolution and of the norms; the gate, and what it multiplies.
                saved_bytes=convolved + (convolved - output) + 2 * output,
            )
            + self._delta_rule(shard, heads)
            + RMS_NORM.work(shard, tokens * heads, self.value_dim)
            + linear(shard, tokens, values, self.hidden)
            + all_reduce(shard, tokens, self.hidden)
            + Work(saved_bytes=shard.operand * (gated + shard.input_tokens * self.hidden))
        )

    def _delta_rule(self, shard: Shard, heads: Amount) -> Work:
        """Queries and keys are copied to each value head."""
        rows, key, value = shard.tokens * heads, self.key_dim, self.value_dim
        inputs = shard.element * rows * (2 * key + value + _CHUNK)  # With each chunk's solved triangle.
        solved = shard.element * rows * (key + 2 * value)  # W, U, and the corrected values.
        states = shard.element * rows / _CHUNK * key * value
        return Work(
            # In a chunk: K K', Q K', W, U and the output. The state is read twice and written once.
            scan_flops=2 * rows * (_CHUNK * (3 * key + 2 * value) + 3 * key * value),
            streamed_bytes=3 * inputs + 2 * (solved + states) + shard.element * rows * value,
            kernels=6.0,
            saved_bytes=inputs,
            scratch_bytes=2 * (solved + states),  # Computed again, with their gradients.
        )


def full_attention_period(stack: Stack) -> int | None:
    """N, if every Nth layer has full attention and all others are linear."""
    linear_layers = list(map(bool, stack.in_layers(GatedDeltaNet)))
    period = [*linear_layers, False].index(False) + 1
    is_regular = all(bool((at + 1) % period) == is_linear for at, is_linear in enumerate(linear_layers))
    return period if is_regular and any(linear_layers) else None
