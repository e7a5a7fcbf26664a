"""The two ends of a language model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hf_autosettings._model.config import Config
from hf_autosettings._model.norm import Norm
from hf_autosettings._model.stack import Block
from hf_autosettings._model.work import Shard, Work, all_reduce, linear
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.layout import LOSSES
from hf_autosettings._spec.rule import Rule


@dataclass(frozen=True)
class Embedding(Block):
    hidden: int
    vocab: int
    positions: int = 0
    tied: bool = False  # The output layer uses its table.
    token_types: int = 0
    norm: Norm | None = None

    def work(self, shard: Shard) -> Work:
        normed = self.norm.work(shard, shard.resident_tokens, self.hidden) if self.norm else Work()
        return (
            normed
            + all_reduce(shard, shard.tokens, self.hidden)
            + Work(
                parameters=self.table(shard) + (self.positions + self.token_types) * self.hidden,
                streamed_bytes=2 * shard.element * shard.tokens * self.hidden,
                kernels=4.0,
                saved_bytes=8 * shard.tokens,  # The token ids.
            )
        )

    def table(self, shard: Shard) -> Amount:
        """One device's parameters for the vocabulary."""
        return _padded_rows(self.vocab, shard) * self.hidden

    def rules(self, framework: Framework, seq_len: int) -> Iterator[Rule]:
        if self.tied and not framework.ties_across_stages:
            yield Rule(
                "pp", lambda x: x.pp == 1, f"{framework.name} cannot tie embeddings across pipeline stages"
            )


@dataclass(frozen=True)
class Head(Block):
    """The last norm, the output layer and the loss. It stays in 16 bits under fp8."""

    hidden: int
    vocab: int
    norm: Norm
    bias: bool = False
    transform: bool = False  # BERT's square matmul and activation, before the norm.

    def work(self, shard: Shard) -> Work:
        framework, rows = shard.framework, _padded_rows(self.vocab, shard)
        gathered = framework.gathers_logits * (shard.tp > 1)
        logits = shard.tokens * rows * np.where(gathered, shard.tp, 1)
        output = linear(replace(shard, operand=shard.element), shard.tokens, self.hidden, rows, self.bias)
        saved, scratch = _logit_bytes(shard)
        loss = Work(
            # Each tensor that the loss makes is written and read once, half of them in the backward pass.
            streamed_bytes=logits * np.maximum(saved + scratch, 2),
            kernels=12.0,
            # One gather, forward only: a quarter of the usual.
            tp_bytes=gathered * shard.element * logits / 4,
            saved_bytes=shard.element * shard.input_tokens * self.hidden,
            saved_logit_bytes=logits * np.maximum(saved, shard.element) * (saved > 0),
            scratch_bytes=logits * (scratch + gathered * 3 * shard.element)
            + 4 * shard.element * shard.tokens * self.hidden
            + output.placeholder_bytes,
        )
        return (
            self.norm.work(shard, shard.resident_tokens, self.hidden)
            + replace(output, placeholder_bytes=0.0)
            + all_reduce(shard, shard.tokens, self.hidden)
            + loss
            + (self._transform(shard) if self.transform else Work())
        )

    def _transform(self, shard: Shard) -> Work:
        size = shard.element * shard.resident_tokens * self.hidden
        work = linear(
            replace(shard, operand=shard.element), shard.resident_tokens, self.hidden, self.hidden, True
        )
        return work + Work(streamed_bytes=2 * size, kernels=1.0, saved_bytes=2 * size)


def read_ends(config: Config) -> tuple[Embedding, Head]:
    keys, hidden = config.keys, config.hidden
    vocab, tied = (
        keys.integer("vocab_size", "padded_vocab_size"),
        keys.flag("tie_word_embeddings", default=False),
    )
    types = keys.integer("type_vocab_size", default=0, least=0)
    norm = config.norm if keys.flag("embedding_norm", default=False) else None
    bias, transform = keys.flag("lm_head_bias", default=False), keys.flag("head_transform", default=False)
    outputs = keys.integer("output_vocab_size", default=vocab)
    if tied and outputs != vocab:
        raise keys.error("'output_vocab_size' must equal 'vocab_size' where the embeddings are tied.")
    return Embedding(hidden, vocab, config.positions, tied, types, norm), Head(
        hidden, outputs, config.norm, bias, transform
    )


def _logit_bytes(shard: Shard) -> tuple[Amount, Amount]:
    unfused = (shard.framework.saved_logit_bytes, shard.framework.scratch_logit_bytes)
    saved, scratch = np.array([unfused, *(each or unfused for each in LOSSES.values())]).T
    return saved[shard.loss], scratch[shard.loss]


def _padded_rows(vocab: int, shard: Shard) -> Amount:
    multiple = shard.framework.vocab_multiple
    return np.ceil(vocab / (multiple * shard.tp)) * multiple
