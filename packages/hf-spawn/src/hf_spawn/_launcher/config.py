"""Everything that a launch asks for, already checked."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hf_spawn._launcher.policy import RestartLimits
from hf_spawn._monitor.supervisor import Grace
from hf_spawn._monitor.watchdog import Limits
from hf_spawn._output.log_files import LogOptions
from hf_spawn._protocol.script import Script
from hf_spawn._rendezvous.base import RendezvousConfig


@dataclass(frozen=True)
class LaunchConfig:
    command: Script | tuple[str, ...]  # a tuple is a program that is run as it is
    ranks: int
    rendezvous: RendezvousConfig
    logs: LogOptions
    role: str
    restarts: RestartLimits
    restarts_at_divergence: bool
    on_incident: str | None
    limits: Limits
    history_folder: Path | None  # a manager's, beside the log folder
    grace: Grace
    signals: frozenset[int]
    signals_flag: str
    bind: bool
    drives_own_device: bool  # the flags say that rank i drives device i
    exclusive_cores: bool
    preload: tuple[str, ...] | None  # None: do not fork
    standby: bool  # whether the next attempt's ranks are kept ready
    own_devices: tuple[Mapping[str, str], ...] | None  # for each rank, variables that hide other devices

    @property
    def program(self) -> str:
        """Without its arguments, which may hold secrets, but for a script that a module runs."""
        if not isinstance(self.command, Script):
            return self.command[0]
        scripts = (each for each in self.command.args if each.endswith(".py") and os.path.isfile(each))
        return next(scripts, self.command.target) if self.command.is_module else self.command.target


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
