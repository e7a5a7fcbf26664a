"""Keeping one test's groups, environment and seeds from the next, in a rank that runs them all."""

import contextlib
import os
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world as torch_world

from hf_dist_npu._backend.world import World, freeing_groups
from hf_dist_npu._pytest import stale_groups


class Isolation:
    def __init__(self, world: World) -> None:
        self._world = world
        self._default_group = dist.group.WORLD
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        self._group_count = torch_world.group_count
        self._raw_environment: dict[bytes, bytes] | None = None  # as last restored
        # What each living class, module or session fixture has made: its groups, and its variables.
        self._kept: dict[object, tuple[set[Any], dict[str, str | None]]] = {}

    @contextlib.contextmanager
    def keeping(self, fixture: object) -> Iterator[None]:
        self._raw_environment = None
        groups, before = set(torch_world.pg_map), dict(os.environ)
        try:
            yield
        finally:
            after = dict(os.environ)
            changed = {
                name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)
            }
            self._kept[fixture] = (set(torch_world.pg_map) - groups, changed)

    def release(self, fixture: object) -> None:
        if self._kept.pop(fixture, None):
            self._raw_environment = None

    def seed(self, test_name: str) -> None:
        """The same for a test whatever ran before it, and different on each rank."""
        seed = zlib.crc32(f"{test_name}/{self._world.rank}".encode())
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._world.accelerator.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)

    def restore(self) -> int | None:
        """Returns a number that ranks share if they are still in step; None if the world is gone."""
        self._restore_environment()
        os.chdir(self._folder)
        if dist.group.WORLD is not self._default_group:
            return None
        kept = {self._default_group}.union(*(groups for groups, _ in self._kept.values()))
        doomed = [group for group in torch_world.pg_map if group not in kept]
        if doomed or torch_world.group_count != self._group_count:  # a test may destroy its own, too
            with freeing_groups():
                stale_groups.destroy(doomed)
                doomed.clear()
        self._group_count = torch_world.group_count
        return int(self._group_count)

    def _restore_environment(self) -> None:
        raw = vars(os.environ)["_data"]  # decoding it all would cost as much as a small test
        if raw == self._raw_environment:
            return
        wanted: dict[str, str | None] = {**dict.fromkeys(os.environ), **self._environment}
        for _, variables in self._kept.values():
            wanted |= variables
        for name, value in wanted.items():
            if value is None:
                os.environ.pop(name, None)
            elif os.environ.get(name) != value:
                os.environ[name] = value
        self._raw_environment = dict(raw)
