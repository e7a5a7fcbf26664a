"""How often doctor names a rank that is a quarter slower, and how often it names anything in a healthy run.

On the CPU, all of doctor's measurements run with their defaults, and the slow rank spins after each product.
On the test device a product is a kernel that sleeps, and only the load runs, since it has no collectives.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from hf_dist_npu._backend.accelerator import ACCELERATORS, Accelerator
from hf_dist_npu._backend.world import World, is_launched, join, launch_command
from hf_dist_npu._checks import findings, load, measure
from hf_dist_npu._checks.links import TOLERANCE, Expected, Judge, Member

JUDGE = Judge(TOLERANCE, Expected(), by_noise=True)
KERNEL_S = 0.004
TEST_DEVICE_LOAD_S = 1.0


def on_the_cpu(world: World, slowdown: float, draw: random.Random) -> list[findings.Finding]:
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        start = time.perf_counter()
        result = a @ b
        end = start + (time.perf_counter() - start) * slowdown
        while time.perf_counter() < end:
            pass
        return result

    torch.mm = product
    return measure.examine(world, JUDGE, quick=False)["findings"]


class OverGloo(World):
    def table(self, row):
        return World.table(replace(self, device=torch.device("cpu")), row)


def on_the_test_device(world: World, slowdown: float, draw: random.Random) -> list[findings.Finding]:
    own_s = KERNEL_S * slowdown * draw.uniform(0.98, 1.02)  # sound devices differ too
    torch.mm = lambda a, b: torch.ops.simdev.sleep(own_s * draw.uniform(1, 1.05))
    members = [Member(rank, 0, "host", str(world.device)) for rank in range(world.size)]
    gflops, noises = load.run(world, members, JUDGE, TEST_DEVICE_LOAD_S)
    return findings.slowness(members, [], gflops, JUDGE, noises)


def campaign(options: argparse.Namespace) -> None:
    host = world = join(ACCELERATORS["gloo"])
    examine = on_the_cpu
    if options.device == "test":
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        import simdev

        device = simdev.load("simdev")
        world = OverGloo(Accelerator("gloo", device.type), device, host.rank, host.size)
        examine, load.shape = on_the_test_device, lambda world: (256, torch.float32)
    counts: Counter[str] = Counter()
    draw = random.Random(world.rank)
    for run in range(2 * options.runs):
        slow = run // 2 % world.size if run % 2 else None
        found = examine(world, options.slowdown if world.rank == slow else 1.0, draw)
        named = [each["ranks"] for each in found]
        verdict = "nobody named" if not named else "right" if named == [[slow]] else "wrong"
        counts[f"{'healthy' if slow is None else 'one slow'}, {verdict}"] += 1
        if world.rank == 0:
            print(f"run {run}, slow rank {slow}: {verdict}", *(each["message"] for each in found), flush=True)
    if world.rank == 0:
        for outcome, count in sorted(counts.items()):
            print(f"{outcome}: {count} of {options.runs}")
    host.leave()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["test", "cpu"], default="test")
    parser.add_argument("--runs", type=int, default=50, help="of each kind")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--slowdown", type=float, default=1.25, help="the slow rank's time for a product")
    options = parser.parse_args()
    if is_launched():
        campaign(options)
        return 0
    command = launch_command(ACCELERATORS["gloo"], options.ranks, __file__, *sys.argv[1:])
    return subprocess.run(command, env={**os.environ, "OMP_NUM_THREADS": "1"}).returncode


if __name__ == "__main__":
    sys.exit(main())
