"""Each device's speed once it is hot, under a load of matrix products."""

import time
from collections.abc import Sequence

import torch

from hf_dist_npu._backend.world import World
from hf_dist_npu._checks.links import Judge, Member, noise_of
from hf_dist_npu._checks.pairing import RETESTS, ranks_by_node

_WINDOWS = 12  # in each third of the load
_LEAST_BATCH = 1 / 8  # of a window


def shape(world: World) -> tuple[int, torch.dtype]:
    return (256, torch.float32) if world.device.type == "cpu" else (4096, torch.float16)


def run(
    world: World, members: Sequence[Member], judge: Judge, load_s: float
) -> tuple[list[float], list[float]]:
    """Every rank's GFLOPS, and their noise. The first two thirds of the load only heat the devices."""
    nodes = ranks_by_node(members)
    # Accelerators work all at once, as in a job, for they share power and cooling. CPU ranks share cores.
    takes_turns = world.device.type == "cpu"
    turns = max(map(len, nodes.values())) if takes_turns else 1
    own_turn = nodes[members[world.rank].node].index(world.rank) if takes_turns else 0
    products = _Products(world, load_s / (3 * _WINDOWS * turns))

    def third() -> list[list[float]]:
        speeds = []
        for step in range(_WINDOWS * turns):
            if step % turns == own_turn:
                speeds.append(products.window())
            if takes_turns:
                world.table([0.0])
        return world.table(speeds)

    third()
    third()
    samples: list[list[float]] = [[] for _ in members]
    for _ in range(1 + RETESTS):  # all go on while one is suspect, so that none cools or is measured less
        samples = [old + new for old, new in zip(samples, third(), strict=True)]
        gflops = list(map(max, samples))
        if not judge.slow_ranks(gflops):
            break
    return gflops, list(map(noise_of, samples))


class _Products:
    def __init__(self, world: World, window_s: float) -> None:
        side, dtype = shape(world)
        # Equal numbers flip few bits, and draw too little power to throttle anything.
        self._matrix = torch.randn(side, side).to(world.device, dtype)
        self._gflop = 2 * side**3 / 1e9
        self._world, self._window_s = world, window_s
        self._batch = 1

    def window(self) -> float:
        """The GFLOPS of the fastest batch. A batch grows until the device hardly ever waits for its host."""
        best, end = 0.0, time.perf_counter() + self._window_s
        while (start := time.perf_counter()) < end or not best:
            for _ in range(self._batch):
                torch.mm(self._matrix, self._matrix)
            self._world.accelerator.synchronize()
            took_s = time.perf_counter() - start
            best = max(best, self._batch * self._gflop / took_s)
            if self._world.device.type != "cpu" and took_s < self._window_s * _LEAST_BATCH:
                self._batch *= 2
        return best
