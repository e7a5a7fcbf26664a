"""Which of a model's parameters are trained, and which are quantised."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hf_autosettings._model.blocks.embedding import Embedding, Head
from hf_autosettings._model.eager_family import EagerFamily
from hf_autosettings._model.matmuls import adapter_parameters
from hf_autosettings._model.model import UNPADDED, Model
from hf_autosettings._model.stack import work_of
from hf_autosettings._model.work import Shard
from hf_autosettings._spec.columns import Amount, Layouts
from hf_autosettings._spec.stacks import has_option


@dataclass(frozen=True)
class Shares:
    """Each for one of the model's parameters."""

    trained: Amount = 1.0
    frozen: Amount = 0.0  # The two add up to more than 1 where adapters are added.
    quantised: Amount = 0.0  # A part of the frozen.


def adapters_of(model: Model, family: EagerFamily, targets: Amount) -> Amount:
    """For each unit of rank."""
    stack = model.stack
    return adapter_parameters(stack.back, family, targets) + sum(
        stack.kind_of_layer.count(at) * adapter_parameters(blocks, family, targets)
        for at, blocks in enumerate(stack.kinds)
    )


def shares_of(model: Model, family: EagerFamily, layouts: Layouts) -> Shares:
    dense, experts, tables, vision = _sizes(model)
    is_lora, total = layouts.lora_rank > 0, model.parameters
    # PEFT trains copies of the embedding and the head, even where the model ties them.
    added = layouts.lora_rank * adapters_of(model, family, layouts.lora_targets)
    added = added + has_option(layouts, "train-embeddings") * tables
    frozen = np.where(is_lora, total, has_option(layouts, "frozen-vision") * vision)
    packed = (layouts.quantization > 0) * (dense + experts * ~has_option(layouts, "16-bit-experts"))
    return Shares(np.where(is_lora, added, total - frozen) / total, frozen / total, is_lora * packed / total)


@lru_cache(maxsize=64)
def _sizes(model: Model) -> tuple[float, float, float, float]:
    """The parameters of the layers, of their routed experts, of the two tables and of the vision encoder."""
    stack, whole = model.stack, Shard(UNPADDED)
    layers = [
        (stack.kind_of_layer.count(at), work_of(blocks, whole)) for at, blocks in enumerate(stack.kinds)
    ]
    ends = (block for block in stack.blocks() if isinstance(block, Embedding | Head))
    return (
        sum(count * work.parameters for count, work in layers),
        sum(count * work.expert_parameters for count, work in layers),
        sum(block.vocab * block.hidden for block in ends),
        model.vision.work(whole).parameters if model.vision else 0.0,
    )
