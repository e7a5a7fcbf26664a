"""What the public functions need from a cluster."""

import getpass
import os
import socket
from dataclasses import dataclass
from typing import Any, ClassVar

from hf_runtime import _environment
from hf_runtime._backends.activity import Task
from hf_runtime._errors import UnsupportedError

SUSPENDED_STATUS = 75  # EX_TEMPFAIL


@dataclass(frozen=True)
class Identity:
    job_name: str = "NO_CLUSTER"
    job_id: int = -1
    node_rank: int = 0
    node_name: str = "NAN_NODE"
    user: str = ""


class Backend:
    """The protocol, and itself the backend for no cluster at all: a subclass overrides what it can do.

    Making one has no side effect. A method that fails raises `ClusterError`.
    """

    name: ClassVar[str] = "none"
    takes_signals: ClassVar[bool] = False
    """Whether SIGTERM and SIGUSR2 are suspend notices."""
    stops_whole_job: ClassVar[bool] = False
    """Whether `announce_suspend` stops the other ranks too, so that they must have saved first."""
    exit_status: ClassVar[int | None] = SUSPENDED_STATUS
    """How a suspended process ends. None: it waits to be stopped."""

    @classmethod
    def detected(cls) -> bool:
        return True

    def identity(self) -> Identity:
        return Identity()

    def can_suspend(self) -> bool:
        return False

    def flag(self) -> memoryview | None:
        """Memory whose first byte is odd while the cluster asks for a suspend."""
        return None

    def time_is_up(self, needed_s: float) -> bool:
        """Whether a job that takes `needed_s` to stop and save must begin now. Polled from a thread."""
        return False

    def acknowledge(self, timeout_s: float) -> None:
        """Says that the notice has arrived."""

    def announce_suspend(self, timeout_s: float, signal_number: int | None) -> None:
        """Says that the job is saved and wants to run again. `signal_number` is the notice, if it was one."""

    def report(self, event: dict[str, Any]) -> None:
        """Tells of progress or a failure, for a status page. Never raises."""

    def show_life(self) -> None:
        """Tells a watchdog of a step. Never raises or waits."""

    def show_task(self, task: Task, is_running: bool) -> None:
        """Tells a watchdog of work that may be long and silent. Never raises or waits."""

    def time_left_s(self) -> float | None:
        return None

    def life_state(self) -> int | None:
        """What the previous attempt left."""
        return None

    def store_life_state(self, state: int, timeout_s: float) -> None:
        raise self._lacks("life state")

    def send(self, data: dict[str, Any], timeout_s: float) -> None:
        raise self._lacks("manager to send data to")

    def set_watchdog(self, seconds: int) -> None:
        raise self._lacks("watchdog; start the job under `hf-runtime run` for one")

    def set_priority(self, priority: int, timeout_s: float) -> None:
        raise self._lacks("priorities")

    def disable_warnings(self, mask: int, timeout_s: float) -> None:
        raise self._lacks("warnings to disable")

    def _lacks(self, feature: str) -> UnsupportedError:
        subject = "Off a cluster there is" if self.name == "none" else f"The {self.name} backend has"
        return UnsupportedError(f"{subject} no {feature}.")


def local_identity(job_name: str, job_id: int) -> Identity:
    """For clusters that leave the node and the user to the launcher and the system."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user often has no name
        user = str(os.getuid())
    node_rank = _environment.integer("GROUP_RANK", "SLURM_NODEID", "NODE_RANK", "JOB_COMPLETION_INDEX")
    node_name = _environment.text("SLURMD_NODENAME", "NODE_NAME") or socket.gethostname()
    return Identity(job_name, job_id, node_rank, node_name, user)
