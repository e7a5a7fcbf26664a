"""The measurements of `doctor`, in a rank."""

import hashlib
import os
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, astuple
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hf_dist_npu._backend.world import World
from hf_dist_npu._checks import findings
from hf_dist_npu._checks.findings import Product
from hf_dist_npu._checks.links import Judge, Link, Member, Pair
from hf_dist_npu._checks.pairing import RETESTS, Survey, ranks_by_node

_TIMINGS = 5
_LATENCY_TIMINGS = 20
_TIMING_BUDGET_S = 0.5
_REPEATED_PRODUCTS = 3


def examine(world: World, judge: Judge, *, quick: bool) -> dict[str, Any]:
    torch.set_num_threads(1)  # on a busy host, one delayed thread would pass for a slow CPU
    node = int(os.environ.get("GROUP_RANK", 0))
    members = [
        Member(*each) for each in world.gather([world.rank, node, socket.gethostname(), str(world.device)])
    ]
    products = [
        Product(platform, tuple(digests), is_exact)
        for platform, digests, is_exact in world.gather(astuple(_multiply(world)))
    ]
    gflops, todo = [0.0] * world.size, members
    for _ in range(1 + RETESTS):
        nodes = ranks_by_node(todo).values()
        for turn in range(max(map(len, nodes), default=0)):  # one rank of each node at a time
            speeds = _gflops(world, {ranks[turn] for ranks in nodes if turn < len(ranks)})
            gflops = [max(each) for each in zip(gflops, speeds, strict=True)]
        todo = [members[rank] for rank in judge.slow_ranks(gflops)]
    survey = Survey(members, judge, partial(_links, world, members))
    survey.within_nodes(quick=quick)
    survey.between_nodes()
    links = sorted(survey.links.values(), key=lambda link: link.ranks)
    return {
        "devices": [
            {**asdict(member), "gflops": speed, "product_digest": product.digests[0]}
            for member, speed, product in zip(members, gflops, products, strict=True)
        ],
        "links": [link.to_json() for link in links],
        "rounds": survey.rounds,
        "findings": findings.corruption(members, products) + findings.slowness(members, links, gflops, judge),
    }


def _links(world: World, members: Sequence[Member], pairs: list[Pair]) -> list[Link]:
    size_bytes = (2 if world.device.type == "cpu" else 64) << 20
    row = [0.0, 0.0]
    if own := next((pair for pair in pairs if world.rank in pair), None):
        _one_way_s(world, own, 4, 1)  # NCCL and HCCL connect a pair when it first sends
        row = [_one_way_s(world, own, 4, _LATENCY_TIMINGS), _one_way_s(world, own, size_bytes, _TIMINGS)]
    rows = world.table(row)
    return [
        Link((a, b), (members[a].node, members[b].node), rows[a][0], size_bytes / rows[a][1] / 1e9)
        for a, b in pairs
    ]


def _one_way_s(world: World, pair: Pair, size_bytes: int, timings: int) -> float:
    """Half of the fastest round trip. The first of the pair keeps the time, and says when to stop."""
    first, second = pair
    buffer = torch.zeros(size_bytes // 4, device=world.device)
    go_on = torch.ones(1, device=world.device)
    times: list[float] = []
    while world.rank == second and go_on.item():
        dist.recv(buffer, first)
        dist.send(buffer, first)
        dist.recv(go_on, first)
    while world.rank == first and go_on.item():
        start = time.perf_counter()
        dist.send(buffer, second)
        dist.recv(buffer, second)
        world.accelerator.synchronize()
        times.append(time.perf_counter() - start)
        dist.send(go_on.fill_(len(times) < timings and sum(times) < _TIMING_BUDGET_S), second)
    return min(times, default=0.0) / 2


def _shape(world: World) -> tuple[int, torch.dtype]:
    return (256, torch.float32) if world.device.type == "cpu" else (4096, torch.float16)


def _gflops(world: World, ranks: Collection[int]) -> list[float]:
    """Of every rank; 0 for those that wait."""
    side, dtype = _shape(world)
    best = 0.0
    if world.rank in ranks:
        matrix = torch.ones(side, side, dtype=dtype, device=world.device)
        for _ in range(_TIMINGS):
            start = time.perf_counter()
            torch.mm(matrix, matrix)
            world.accelerator.synchronize()
            best = max(best, 2 * side**3 / (time.perf_counter() - start) / 1e9)
    return [speed for (speed,) in world.table([best])]


def _multiply(world: World) -> Product:
    side, dtype = _shape(world)
    # Whole numbers are drawn alike on every processor, which normal ones are not.
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    def product(matrix: torch.Tensor) -> torch.Tensor:
        there = matrix.to(world.device, dtype)
        return torch.mm(there, there).cpu()

    fractions = draw(-(2**23), 2**23, (side, side)) / 2**23
    digests = [hashlib.sha256(product(fractions).numpy().data).hexdigest() for _ in range(_REPEATED_PRODUCTS)]
    # Freivalds' check. Every sum is small enough to be exact, in whatever order it is added.
    whole, vector = draw(-1, 2, (side, side)), draw(1, 1024, (side,)).double()
    is_exact = torch.equal(product(whole).double() @ vector, whole.double() @ (whole.double() @ vector))
    platform = f"{world.accelerator.model(world.device)}, torch {torch.__version__}"
    return Product(platform, tuple(digest[:16] for digest in digests), is_exact)
