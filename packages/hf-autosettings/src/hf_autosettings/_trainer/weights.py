"""Gives a decoder on the meta device the memory and values of this rank's shard, the same under every layout."""

import zlib

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hf_autosettings._trainer.data_parallel import local
from hf_autosettings._trainer.network import Decoder

_BLOCK_ELEMENTS = 2**18  # Drawn at once, in whole rows, from a seed of their own.
_DEVIATION = 0.02


def materialise(decoder: Decoder, device: torch.device) -> None:
    decoder.to_empty(device=device)
    decoder.tie()  # `to_empty` gave each module a weight of its own.
    decoder.fill_rotation()
    for name, weight in decoder.named_parameters():
        if weight.dim() > 1 or name.endswith("bias"):
            _draw(weight, name.replace("._checkpoint_wrapped_module", ""))
        else:
            local(weight).fill_(1)


def _draw(weight: Tensor, name: str) -> None:
    rows, *columns = _own_ranges(weight)
    own, height = local(weight), max(_BLOCK_ELEMENTS // weight.shape[1:].numel(), 1)
    generator = torch.Generator(own.device)
    for start in range(rows.start - rows.start % height, rows.stop, height):
        generator.manual_seed(zlib.crc32(f"{name} {start}".encode()))
        shape = (min(height, len(weight) - start), *weight.shape[1:])
        block = torch.empty(shape, device=own.device).normal_(std=_DEVIATION, generator=generator)
        first, stop = max(start, rows.start), min(start + height, rows.stop)
        wanted = (slice(first - start, stop - start), *(slice(each.start, each.stop) for each in columns))
        own[first - rows.start : stop - rows.start] = block[wanted]


def _own_ranges(weight: Tensor) -> list[range]:
    ranges = [range(size) for size in weight.shape]
    if isinstance(weight, DTensor):
        mesh = weight.device_mesh
        # FSDP's dimension comes first in the mesh, but it splits what tensor parallelism left.
        for axis, placement in reversed(list(enumerate(weight.placements))):
            if (dim := getattr(placement, "dim", None)) is not None:
                size, rank = -(-len(ranges[dim]) // mesh.size(axis)), mesh.get_local_rank(axis)
                ranges[dim] = ranges[dim][rank * size : (rank + 1) * size]
    return ranges
