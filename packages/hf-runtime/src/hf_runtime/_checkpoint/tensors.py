"""One view of plain and sharded tensors: a whole, of which this rank holds some pieces."""

import cmath
import ctypes
import functools
import math
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard

from hf_runtime._errors import CheckpointError

# FSDP1 hands us these, and torch warns at every look at one.
warnings.filterwarnings("ignore", message=".*deprecating ShardedTensor", module=r"hf_runtime\.")
_PLACEMENTS = {"shard": Shard, "replicate": Replicate, "partial": Partial}
_SHARDED, _PLAIN = (DTensor, ShardedTensor), (torch.Tensor, torch.nn.Parameter)
_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)  # it has no NaN or infinity, and no arithmetic
_by_mesh: dict[int, dict[Any, Any]] = {}


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    digest: bytes


class Whole(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]


class Sharding(NamedTuple):
    """A DTensor's mesh and placements as plain values, which any torch can unpickle."""

    mesh_shape: tuple[int, ...]
    ranks: tuple[int, ...]
    placements: tuple[tuple[Any, ...], ...]

    def has_no_replica_among(self, ranks: int) -> bool:
        return len(self.ranks) == ranks and all(each[0] in ("shard", "strided") for each in self.placements)

    @property
    def splits_anew(self) -> bool:
        """False where the pieces are not blocks of the whole: unreduced sums, and interleaved rows."""
        for index, (kind, *details) in enumerate(self.placements):
            later = zip(self.mesh_shape[index + 1 :], self.placements[index + 1 :], strict=True)
            splits = math.prod(size for size, placement in later if placement[1:2] == tuple(details[:1]))
            if kind == "partial" or (kind == "strided" and splits != details[1]):
                return False
        return True


class Stored(NamedTuple):
    """Stands for a tensor in an outline. Outlines are pickled, so this name is part of the format."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Version 1 has none of these.
    device_type: str = "cpu"
    sharding: Sharding | None = None
    digest: bytes = b""
    holders: tuple[int, ...] | None = None
    """The ranks that had this value, if others had another under the same name."""


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: torch.Tensor


class Lazy:
    """Stands for a host tensor that is put together only when it is needed."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.ndim, self.dtype = shape, len(shape), dtype

    def load(self) -> torch.Tensor:
        raise NotImplementedError


def has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def is_parameter(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (
        isinstance(value, torch.nn.Parameter) or (has_shape(value) and value.requires_grad and value.is_leaf)
    )


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, _SHARDED)


def _is_plain(value: Any) -> bool:
    """The commonest case, which a snapshot meets thousands of times in each step."""
    return type(value) in _PLAIN and value.layout is torch.strided and not value.is_nested


def _known(mesh: Any) -> dict[Any, Any]:
    """A mesh never changes, and takes longer to answer than a megabyte takes to copy."""
    if (known := _by_mesh.get(id(mesh))) is None:
        known = _by_mesh[id(mesh)] = {}
        weakref.finalize(mesh, _by_mesh.pop, id(mesh), None)
    return known


class _Split:
    """What all DTensors with one mesh and the same placements have in common."""

    def __init__(self, mesh: Any, placements: tuple[Any, ...]) -> None:
        self.sharding = Sharding(*mesh_layout(mesh), tuple(map(_as_plain, placements)))
        coordinate = mesh.get_coordinate()
        self.has_this_rank = coordinate is not None
        placed = zip(coordinate or [0] * mesh.ndim, placements, strict=True)
        place = tuple(at if each.is_replicate() or each.is_partial() else 0 for at, each in placed)
        self.leader = int(mesh.mesh[place])
        self.by_shape: dict[torch.Size, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        """The shape and the offsets of this rank's piece."""


def _split(tensor: DTensor) -> _Split:
    mesh, placements = tensor._spec.mesh, tensor._spec.placements
    known = _known(mesh)
    key = tuple([each.dim if type(each) is Shard else (type(each), _as_plain(each)) for each in placements])
    if (found := known.get(key)) is None:
        found = known[key] = _Split(mesh, placements)
    return found


def is_dense(value: Any) -> bool:
    """Whether it goes to the tensor files. Sparse, quantised and empty tensors are pickled."""
    if _is_plain(value):
        return bool(value.numel()) and not value.is_quantized
    if not isinstance(value, torch.Tensor):
        return False
    if is_sharded(value):
        return math.prod(value.shape) > 0
    return (
        has_shape(value)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested)
        and value.numel() > 0
        and _unwrapped(value) is not None
    )


def is_composite(value: Any) -> bool:
    """Whether it is a subclass whose value lies in several inner tensors, as an FP8 weight's does."""
    if type(value) in _PLAIN or not has_shape(value) or is_sharded(value):
        return False
    return value.layout is torch.strided and _unwrapped(value) is None


def pieces(tensor: Any) -> list[Piece]:
    """This rank's non-empty pieces. They share the tensor's memory."""
    found: list[tuple[Any, torch.Tensor]]
    if _is_plain(tensor):
        return [Piece((0,) * tensor.ndim, _data(tensor))] if tensor.numel() else []
    if isinstance(tensor, ShardedTensor):
        found = [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]
    elif not isinstance(tensor, DTensor):
        found = [([0] * tensor.ndim, tensor)]
    elif not (split := _split(tensor)).has_this_rank:
        found = []
    elif hasattr(local := tensor._local_tensor, "local_shards"):  # TorchRec's tables
        found = list(zip(local.local_offsets(), local.local_shards(), strict=True))  # type: ignore[attr-defined]
    else:
        if (whole := tensor.shape) not in split.by_shape:
            mesh, placements = tensor.device_mesh, tensor.placements
            split.by_shape[whole] = compute_local_shape_and_global_offset(whole, mesh, placements)
        shape, offsets = split.by_shape[whole]
        if local.shape != shape and (local.numel() or math.prod(shape)):
            raise CheckpointError(
                f"is a DTensor whose piece has shape {tuple(local.shape)}, where its placements give "
                f"{tuple(shape)}. Split it as torch.chunk does, or save its to_local()"
            )
        return [Piece(tuple(offsets), _data(local))] if local.numel() else []
    return [Piece(tuple(offsets), _data(local)) for offsets, local in found if local.numel()]


def pieces_of(name: str, tensor: Any) -> list[Piece]:
    """Like `pieces`, with the tensor's name in a refusal."""
    try:
        return pieces(tensor)
    except CheckpointError as error:
        raise CheckpointError(f"{name} {error}") from None


def _data(local: torch.Tensor) -> torch.Tensor:
    plain = _unwrapped(local)
    if plain is None:
        raise CheckpointError(f"is sharded as {type(local).__name__}, which cannot be stored exactly")
    if plain.is_meta:
        raise CheckpointError("is on the meta device, which holds no values. Call to_empty() first")
    return plain


def _unwrapped(tensor: Any) -> torch.Tensor | None:
    """The plain tensor that holds all of its value; None if there is no such tensor."""
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        plain: torch.Tensor = torch.Tensor.as_subclass(tensor.detach(), torch.Tensor)
        return plain
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    # torchao's float8 weights work that scale out again after each step.
    inner = [getattr(tensor, name) for name in names if name != "_precomputed_scale"]
    if len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype):
        return _unwrapped(tensor.wait() if hasattr(tensor, "wait") else inner[0])
    return None


def identity(tensor: Any) -> tuple[Any, ...]:
    """Equal for views of the same elements, such as a parameter and its entry in a state dict."""
    local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    if _is_plain(local):
        plain = local
    elif is_sharded(local) or not has_shape(local) or local.layout != torch.strided or local.is_nested:
        plain = None
    else:
        plain = _unwrapped(local)
    if plain is None:
        return (id(tensor),)
    storage, offset = plain.untyped_storage()._cdata, plain.storage_offset()
    return storage, offset, plain.stride(), plain.shape, plain.dtype, plain.is_conj(), plain.is_neg()


def sharding(tensor: Any) -> Sharding | None:
    return _split(tensor).sharding if isinstance(tensor, DTensor) else None


def mesh_layout(mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if (layout := _known(mesh).get("layout")) is None:
        layout = _known(mesh)["layout"] = (tuple(mesh.shape), _shared(tuple(mesh.mesh.flatten().tolist())))
    return layout


@functools.lru_cache(maxsize=64)
def _shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """One object for equal meshes, so that a pickle lists thousands of ranks once."""
    return ranks


def _as_plain(placement: Any) -> tuple[Any, ...]:
    if type(placement) is Shard:
        return ("shard", placement.dim)
    if isinstance(placement, _StridedShard):
        return ("strided", placement.dim, placement.split_factor)
    if placement.is_shard():
        return ("shard", placement.dim)
    return ("partial", placement.reduce_op) if placement.is_partial() else ("replicate",)


def spread(tensor: Any, rank: int) -> tuple[Sharding | None, int]:
    """Its sharding, and its leader: one of the ranks whose pieces make a whole with this rank's.

    All of those name the same one. Each replica counts as a whole of its own, since only its bytes can show
    that it equals the others.
    """
    if isinstance(tensor, DTensor):
        split = _split(tensor)
        return split.sharding, split.leader
    if isinstance(tensor, ShardedTensor):
        return None, min(dist.get_process_group_ranks(tensor._process_group))
    return None, rank


def empty_like(tensor: Any, dtype: torch.dtype) -> Any:
    if is_composite(tensor):  # its moments are plain
        return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    if not isinstance(tensor, ShardedTensor):
        return torch.empty_like(tensor, dtype=dtype, requires_grad=False)
    shards = [LocalShard(empty_like(each.tensor, dtype), each.metadata) for each in tensor.local_shards()]
    metadata = type(tensor.metadata())(
        tensor.metadata().shards_metadata, tensor.size(), type(tensor.metadata().tensor_properties)(dtype)
    )
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        shards, metadata, process_group=tensor._process_group
    )


def empty_on(mesh: Any, stored: Stored) -> torch.Tensor:
    """A DTensor with the placements that `stored` had."""
    assert stored.sharding is not None
    placements = [
        _StridedShard(details[0], split_factor=details[1])
        if kind == "strided"
        else _PLACEMENTS[kind](*details)
        for kind, *details in stored.sharding.placements
    ]
    return dist.tensor.empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    # A tensor of one element is contiguous whatever its stride.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def on_host(tensor: torch.Tensor | Lazy, *, copy: bool = False) -> torch.Tensor:
    tensor = tensor.load() if isinstance(tensor, Lazy) else tensor
    host = tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format)
    return host.resolve_conj().resolve_neg().contiguous()


def digest(host: torch.Tensor) -> bytes:
    """128 bits over every byte, so that equal digests mean equal tensors."""
    hashed = xxhash.xxh3_128(repr((tuple(host.shape), host.dtype)).encode())
    hashed.update(memoryview((ctypes.c_char * host.nbytes).from_address(host.data_ptr())))
    return hashed.digest()


def is_finite(host: torch.Tensor, *, may_be_infinite: bool = False) -> bool:
    if not (host.is_floating_point() or host.is_complex()) or host.dtype is _FLOAT4:
        return True
    if host.dtype is torch.complex32:  # it has no sum
        host = torch.view_as_real(host)
    values = host.float() if host.element_size() == 1 else host  # float8 has no arithmetic
    if cmath.isfinite(values.sum().item()):  # one quick pass, which a single NaN or infinity spoils
        return True
    return not values.isnan().any() if may_be_infinite else bool(values.isfinite().all())
