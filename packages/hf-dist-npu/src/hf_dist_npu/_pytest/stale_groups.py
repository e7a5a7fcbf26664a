"""Destroying a test's process groups so that no library's cache hands them to a later test."""

import gc
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh
from torch.distributed.distributed_c10d import _world as torch_world


def destroy(groups: Sequence[Any]) -> None:
    _reset_megatron(groups)
    for group in groups:
        if group in torch_world.pg_map:
            dist.destroy_process_group(group)
    _retire_meshes()


def _reset_megatron(doomed: Sequence[Any]) -> None:
    state = sys.modules.get("megatron.core.parallel_state")
    if state and any(value is group for value in vars(state).values() for group in doomed):
        state.destroy_model_parallel()


def _retire_meshes() -> None:
    """Meshes of one shape are equal whatever their groups, so a cache answers a new one with an old one."""
    kinds = (device_mesh.DeviceMesh, *device_mesh.DeviceMesh.__subclasses__())
    meshes: list[Any] = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    living = set(torch_world.pg_names.values())
    stale = {id(mesh): mesh for mesh in meshes if not living.issuperset(_group_names(mesh))}
    if not stale:
        return
    for mesh in stale.values():
        # Equality includes this. It reaches the caches that we cannot clear: each autograd thread has its own.
        mesh._thread_id = -id(mesh)
    # A fixture's mesh remembers what a test flattened from it. Older torch keeps that in one table for all.
    tables: dict[str, Any] = vars(device_mesh._mesh_resources)
    flattened = [getattr(mesh, "_flatten_mapping", {}) for mesh in meshes]
    for by_name in [*flattened, *tables.get("root_to_flatten_mapping", {}).values()]:
        for name in [name for name, mesh in by_name.items() if id(mesh) in stale]:
            del by_name[name]
    for table in tables.values():
        if isinstance(table, dict):
            for mesh in [mesh for mesh in table if id(mesh) in stale]:
                table.pop(mesh, None)
    _clear_caches()


def _group_names(mesh: Any) -> list[str]:
    names = getattr(mesh, "_dim_group_names", None)
    return names or [name for _, _, name in getattr(mesh, "_dim_group_infos", [])]


def _clear_caches() -> None:
    """Their entries would keep the groups' sockets open, and compiled graphs hold the groups' names."""
    if tensor := sys.modules.get("torch.distributed.tensor"):
        propagator = tensor.DTensor._op_dispatcher.sharding_propagator
        caches = [
            *vars(propagator).values(),
            *vars(type(propagator)).values(),
            tensor._redistribute._gen_transform_infos,
            tensor._collective_utils.MeshTopoInfo.build_from_mesh,
        ]
        for cache in caches:
            if hasattr(cache, "cache_clear"):
                cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()
        tensor._random._rng_tracker = None
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()
