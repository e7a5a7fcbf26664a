"""The measurements of `doctor`, in a rank."""

import hashlib
import os
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from hf_dist_npu._backend.world import World
from hf_dist_npu._checks import findings, load
from hf_dist_npu._checks.findings import Product
from hf_dist_npu._checks.links import Judge, Link, Member, Pair, noise_of
from hf_dist_npu._checks.pairing import Survey

_TIMINGS = 20
_TIMING_BUDGET_S = 0.5
_REPEATED_PRODUCTS = 3
_LOAD_S = 30.0  # a power limit acts within seconds, and poor cooling within tens of them
_CPU_LOAD_S = 1.5
_QUICK_SHARE = 1 / 3


def examine(world: World, judge: Judge, *, quick: bool, load_s: float | None = None) -> dict[str, Any]:
    torch.set_num_threads(1)  # on a busy host, one delayed thread would pass for a slow CPU
    node = int(os.environ.get("GROUP_RANK", 0))
    members = [
        Member(*each) for each in world.gather([world.rank, node, socket.gethostname(), str(world.device)])
    ]
    products = [
        Product(platform, tuple(digests), is_exact)
        for platform, digests, is_exact in world.gather(astuple(_multiply(world)))
    ]
    if load_s is None:
        load_s = (_CPU_LOAD_S if world.device.type == "cpu" else _LOAD_S) * (_QUICK_SHARE if quick else 1)
    gflops, noises = load.run(world, members, judge, load_s)
    survey = Survey(members, judge, partial(_links, world, members))
    survey.within_nodes(quick=quick)
    survey.between_nodes()
    links = sorted(survey.links.values(), key=lambda link: link.ranks)
    return {
        "devices": [
            {**asdict(member), "gflops": speed, "noise": noise, "product_digest": product.digests[0]}
            for member, speed, noise, product in zip(members, gflops, noises, products, strict=True)
        ],
        "links": [link.to_json() for link in links],
        "rounds": survey.rounds,
        "findings": findings.corruption(members, products)
        + findings.slowness(members, links, gflops, judge, noises),
    }


def _links(world: World, members: Sequence[Member], pairs: list[Pair]) -> list[Link]:
    size_bytes = (2 if world.device.type == "cpu" else 64) << 20
    row = [0.0, 0.0, 0.0]
    if own := next((pair for pair in pairs if world.rank in pair), None):
        _one_way_s(world, own, 4, 1)  # NCCL and HCCL connect a pair when it first sends
        latencies_s = _one_way_s(world, own, 4, _TIMINGS)
        if speeds := [size_bytes / each / 1e9 for each in _one_way_s(world, own, size_bytes, _TIMINGS)]:
            row = [min(latencies_s), max(speeds), noise_of(speeds)]
    rows = world.table(row)
    return [Link((a, b), (members[a].node, members[b].node), *rows[a]) for a, b in pairs]


def _one_way_s(world: World, pair: Pair, size_bytes: int, timings: int) -> list[float]:
    """Half of each round trip. Only the first of the pair keeps the time, and it says when to stop."""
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
    return [each / 2 for each in times]


def _multiply(world: World) -> Product:
    side, dtype = load.shape(world)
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
