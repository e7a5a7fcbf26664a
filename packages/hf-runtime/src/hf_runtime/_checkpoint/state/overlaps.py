"""Tensors in `state` that share memory, such as a flat buffer and its views."""

import bisect
from collections import defaultdict
from typing import Any

import torch

from hf_runtime._checkpoint import tensors


class Memory:
    """The ranges of addresses that some tensors span."""

    def __init__(self) -> None:
        self._bounds: dict[torch.device, list[int]] = defaultdict(list)
        """Sorted, so that starts and ends take turns."""

    def add(self, tensor: Any) -> None:
        for bounds, start, end in self._ranges(tensor):
            low, high = bisect.bisect_left(bounds, start), bisect.bisect_right(bounds, end)
            bounds[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)

    def meets(self, tensor: Any) -> bool:
        for bounds, start, end in self._ranges(tensor):
            if (low := bisect.bisect_right(bounds, start)) % 2 or low < bisect.bisect_left(bounds, end):
                return True
        return False

    def holds(self, tensor: Any) -> bool:
        for bounds, start, end in self._ranges(tensor):
            if (low := bisect.bisect_right(bounds, start)) % 2 == 0 or bounds[low] < end:
                return False
        return True

    def _ranges(self, tensor: Any) -> list[tuple[list[int], int, int]]:
        return [
            (self._bounds[piece.device], piece.data_ptr(), piece.data_ptr() + span_bytes(piece))
            for _, piece in tensors.pieces(tensor)
        ]


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.element_size()


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """As what `expand` or `unfold` returns does."""
    reached = 0
    for stride, size in (
        () if tensor.is_contiguous() else sorted(zip(tensor.stride(), tensor.shape, strict=True))
    ):
        if size > 1 and stride <= reached:
            return True
        reached += (size - 1) * stride
    return False


def copy(source: Any, target: Any) -> None:
    for (_, theirs), (_, ours) in zip(tensors.pieces(source), tensors.pieces(target), strict=True):
        ours.copy_(theirs)


def digests(tensor: Any, dtype: torch.dtype) -> list[bytes]:
    return [tensors.digest(tensors.on_host(piece).to(dtype)) for _, piece in tensors.pieces(tensor)]
