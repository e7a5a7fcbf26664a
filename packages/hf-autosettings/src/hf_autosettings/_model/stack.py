"""What a block is, and a network as a stack of blocks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np

from hf_autosettings._model.config import Config
from hf_autosettings._model.work import Shard, Work, graphable, offloadable
from hf_autosettings._spec.framework import Framework
from hf_autosettings._spec.rule import Rule

# The places in a layer. The mixer is the block that passes information between tokens.
SLOTS = RESIDUALS, MIXER, FEED_FORWARD = ("residuals", "mixer", "feed-forward")


class Block(ABC):
    """A frozen dataclass of its own sizes. Any class in `blocks/` that names a `slot` is offered each config."""

    slot: ClassVar[str] = ""
    is_usual: ClassVar[bool] = False  # It fills its slot in the layers that no other kind takes.
    layer_types: ClassVar[tuple[str, ...]] = ()  # The words of a config's `layer_types` that it answers to.
    module: ClassVar[str] = ""  # Its name in `cuda_graphs` and `offload_layers`: attn, mamba, mlp or moe.
    costs: ClassVar[str] = ""  # The entry of `families.UNCOSTED` that it makes plannable.

    @classmethod
    def from_config(cls, config: Config) -> Mapping[int, "Block"]:
        """The block of each layer that has one of this kind, by the layer's index."""
        return {}

    @abstractmethod
    def work(self, shard: Shard) -> Work: ...

    def rules(self, framework: Framework, seq_len: int) -> Iterator[Rule]:
        """What a layout must meet to split this block."""
        yield from ()


Blocks = tuple[Block, ...]
Kind = TypeVar("Kind", bound=Block)


def work_of(blocks: Blocks, shard: Shard) -> Work:
    return sum((module_work(block, shard) for block in blocks), Work())


def module_work(block: Block, shard: Shard) -> Work:
    work = block.work(shard)
    if np.count_nonzero(shard.graphed):
        whole = graphable(shard, work.kernels, block.module, "on", "full_iteration")
        work = replace(work, graphed_kernels=np.maximum(work.graphed_kernels, whole))
    return (
        work + offloadable(shard, block.module, work.saved_bytes)
        if np.count_nonzero(shard.offloaded)
        else work
    )


@dataclass(frozen=True)
class Stack:
    """The blocks before the layers, in them and after them. Equal layers are kept, and costed, once."""

    front: Blocks
    kinds: tuple[Blocks, ...]
    kind_of_layer: tuple[int, ...]
    back: Blocks

    @classmethod
    def of(cls, front: Blocks, layers: Sequence[Blocks], back: Blocks) -> "Stack":
        numbers: dict[Blocks, int] = {}
        kind_of_layer = tuple(numbers.setdefault(layer, len(numbers)) for layer in layers)
        return cls(front, tuple(numbers), kind_of_layer, back)

    def blocks(self) -> Iterator[Block]:
        yield from self.front
        for blocks in self.kinds:
            yield from blocks
        yield from self.back

    def find(self, kind: type[Kind]) -> Kind | None:
        return _first(self.blocks(), kind)

    def in_layers(self, kind: type[Kind]) -> list[Kind | None]:
        """Each layer's block of this kind."""
        found = [_first(blocks, kind) for blocks in self.kinds]
        return [found[number] for number in self.kind_of_layer]

    def work(self, shard: Shard) -> Work:
        work = work_of(self.front + self.back, shard)
        for number, blocks in enumerate(self.kinds):
            work += work_of(blocks, shard).times(self.kind_of_layer.count(number))
        return work


def _first(blocks: Iterable[Block], kind: type[Kind]) -> Kind | None:
    return next((block for block in blocks if isinstance(block, kind)), None)
