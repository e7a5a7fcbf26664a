"""Runs a check on several ranks: those of the launcher that started us, or else new ones under hf-spawn."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hf_dist_npu._backend.accelerator import Accelerator
from hf_dist_npu._backend.devices import usable_devices
from hf_dist_npu._backend.leases import lease_devices
from hf_dist_npu._backend.world import World, is_launched, join, launch_command, launch_environment
from hf_dist_npu._checks.bench import WrongResult

Report = dict[str, Any]


@dataclass(frozen=True)
class Ranks:
    wanted: int | None  # None: one for each device, or `on_cpus`
    arguments: Sequence[str]  # of this command, which new ranks run again
    say: Callable[[str], None]
    on_cpus: int = 4

    def count(self, accelerator: Accelerator) -> int:
        if is_launched():
            return int(os.environ["WORLD_SIZE"])
        devices = usable_devices(accelerator)
        if devices and (self.wanted or 0) > len(devices):
            raise ValueError(f"--ranks {self.wanted} needs more devices than the usable ones, {devices}.")
        return self.wanted or (len(devices) if devices else self.on_cpus)

    def run(self, accelerator: Accelerator, work: Callable[[World], Report]) -> Report | None:
        """What `work` returns on rank 0; None in any other rank."""
        if is_launched():
            world = join(accelerator)
            try:
                report = work(world)
            except WrongResult:  # which all ranks raise together
                world.leave()
                raise
            world.leave()
            return report if world.rank == 0 else None
        ranks, devices = self.count(accelerator), usable_devices(accelerator)
        leases = lease_devices(accelerator, devices, ranks, self.say) if devices else {}
        with tempfile.NamedTemporaryFile("r", prefix="hf-dist-npu-") as file:
            arguments = ["-m", "hf_dist_npu", *self.arguments, "--raw-report", file.name]
            command = launch_command(accelerator, ranks, *arguments)
            environment = launch_environment(accelerator, list(leases or range(ranks)))
            subprocess.run(command, env=environment, stdout=2, check=True)  # libraries print banners
            return dict(json.load(file))
