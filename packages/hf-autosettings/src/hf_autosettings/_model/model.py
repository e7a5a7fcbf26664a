"""A model, whichever file it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from hf_autosettings._input.errors import InputError
from hf_autosettings._model.blocks.attention import Attention
from hf_autosettings._model.blocks.embedding import Embedding
from hf_autosettings._model.blocks.experts import Experts
from hf_autosettings._model.blocks.mlp import Mlp
from hf_autosettings._model.blocks.vision import Vision
from hf_autosettings._model.stack import Blocks, Kind, Stack
from hf_autosettings._model.work import Shard
from hf_autosettings._spec.columns import Amount
from hf_autosettings._spec.framework import Framework

UNPADDED = Framework("none", sources=(), dimensions=(), zero=(), recompute=())


@dataclass(frozen=True)
class Model:
    """What `load_model` returns. Only `name`, `layers`, `parameters` and `assumptions` are public."""

    name: str = field(compare=False)
    hidden: int
    stack: Stack
    assumptions: tuple[str, ...] = field(default=(), compare=False)
    config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # Loads it again.
    mtp: Blocks = ()  # One layer of multi-token prediction, without the head. `parameters` leaves it out.
    # What it computes follows from the language model's keys, or for a script's model, from these of its flags.
    keys: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    flags: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def layers(self) -> int:
        return len(self.stack.kind_of_layer)

    @cached_property
    def parameters(self) -> int:
        shard = Shard(UNPADDED)
        work = self.stack.work(shard)
        return round(float(work.parameters + work.expert_parameters - self.tied_parameters(shard)))

    def tied_parameters(self, shard: Shard) -> Amount:
        """Those of one device that both ends of the stack count."""
        embedding = self.stack.find(Embedding)
        return embedding.table(shard) if embedding and embedding.tied else 0.0

    def needs(self, kind: type[Kind]) -> Kind:
        """Its first block of this kind, for code that cannot do without one."""
        if block := self.stack.find(kind):
            return block
        raise InputError(
            f"{self.name} has no {kind.__name__} block, which this framework needs. Choose another."
        )

    @property
    def attention(self) -> Attention:
        return self.needs(Attention)

    @property
    def mlp(self) -> Mlp:
        return self.experts.dense if self.experts else self.needs(Mlp)

    @cached_property
    def experts(self) -> Experts | None:
        return self.stack.find(Experts)

    @property
    def vision(self) -> Vision | None:
        return self.stack.find(Vision)

    @property
    def is_clamped(self) -> bool:
        """Whether it has gpt-oss's activation, which Megatron treats apart."""
        return "swiglu_alpha" in self.keys or "quick_geglu" in (self.flags or ())

    def with_vision(self, vision: Vision | None) -> "Model":
        text = tuple(block for block in self.stack.front if not isinstance(block, Vision))
        return replace(self, stack=replace(self.stack, front=(vision, *text) if vision else text))


def encoder_alone(vision: Vision) -> Model:
    """To plan it on devices of its own."""
    return Model("vision encoder", vision.hidden, vision.encoder)


@lru_cache(maxsize=256)
def flops_per_sequence(model: Model, seq_len: int, document_len: int = 0) -> float:
    """Forward and backward, without recompute or masked scores: the numerator of MFU."""
    work = model.stack.work(Shard(UNPADDED, seq_len=float(seq_len), document_len=float(document_len)))
    return 3 * float(work.matmul_flops + work.useful_attention_flops)
