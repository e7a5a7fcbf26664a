"""All that we know of the streams of Hugging Face's `datasets`."""

import sys
from typing import Any

from torch.utils import data

from hf_runtime._checkpoint.state import attributes
from hf_runtime._checkpoint.state.parts.base import is_a

_DRAWN_SEED = 1 << 96  # NumPy draws 128 bits where it is given no seed


def inside(source: Any) -> list[Any]:
    """The streams that a loader or a data set reads."""
    if "datasets" not in sys.modules:
        return []
    if _is_stream(source):
        return [source]

    def reads(value: Any) -> bool:
        is_map = isinstance(value, data.Dataset) and not isinstance(value, data.IterableDataset)
        return not is_map and (isinstance(value, data.DataLoader | data.IterableDataset) or _is_stream(value))

    found = attributes.reach(source, reads, lambda each: not _is_stream(each))
    return [each for _, each in found if _is_stream(each)]


def shuffles(streams: list[Any]) -> list[Any]:
    """Their shuffle buffers, whose samples no state dict holds."""
    stages = attributes.reach(
        streams, lambda each: _is_stream(each) or is_a(each, "datasets.", "_BaseExamplesIterable")
    )
    return [each for _, each in stages if is_a(each, "datasets.", "BufferShuffledExamplesIterable")]


def is_seeded(shuffle: Any) -> bool:
    entropy = getattr(getattr(shuffle.generator.bit_generator, "seed_seq", None), "entropy", None)
    return not isinstance(entropy, int) or entropy < _DRAWN_SEED


def share(stream: Any) -> tuple[int, int] | None:
    """What `split_dataset_by_node` was given."""
    split = stream._distributed
    return (split.rank, split.world_size) if split else None


def rewind(stream: Any) -> None:
    """It would begin each later epoch where it was resumed, too."""
    stream._starting_state_dict = None


def _is_stream(value: Any) -> bool:
    return is_a(value, "datasets.", "IterableDataset")
