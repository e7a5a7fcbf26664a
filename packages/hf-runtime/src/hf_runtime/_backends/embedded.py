"""`hf-runtime run`: the HAI protocol over a private socket, with a few requests of our own."""

import functools
import logging
import time
from typing import Any

from hf_runtime import _environment
from hf_runtime._backends.activity import Activity, Task
from hf_runtime._backends.base import SUSPENDED_STATUS, Identity, local_identity
from hf_runtime._backends.hai import Hai
from hf_runtime._backends.slurm import Slurm
from hf_runtime._errors import ClusterError
from hf_runtime._hai import client

_log = logging.getLogger("hf_runtime")
_REPORT_TIMEOUT_S = 2.0


class Embedded(Hai):
    name = "embedded"
    takes_signals = True
    stops_whole_job = False
    exit_status = SUSPENDED_STATUS

    @classmethod
    def detected(cls) -> bool:
        return bool(_environment.text("HF_RUNTIME_SOCKET"))

    def __init__(self) -> None:
        if not self.detected():
            raise ClusterError("The embedded backend needs its manager. Start the job with `hf-runtime run`.")
        self._slurm = Slurm() if Slurm.detected() else None

    def identity(self) -> Identity:
        return local_identity(
            _environment.text("HF_RUNTIME_JOB_NAME"), _environment.integer("HF_RUNTIME_JOB_ID")
        )

    def can_suspend(self) -> bool:
        return True

    def time_is_up(self, needed_s: float) -> bool:
        if is_up := bool(self._slurm and self._slurm.time_is_up(needed_s)):
            self.report({"source": "time_is_up"})  # or the manager would start another attempt
        return is_up

    def announce_suspend(self, timeout_s: float, signal_number: int | None) -> None:
        self.send({"source": "go_suspend", "signalled": signal_number is not None}, timeout_s)

    def report(self, event: dict[str, Any]) -> None:
        try:
            self.send(event, _REPORT_TIMEOUT_S)
        except ClusterError as error:
            _log.debug("The status will lack a %s event: %s", event["source"], error)

    def show_life(self) -> None:
        self._activity.touch()

    def show_task(self, task: Task, is_running: bool) -> None:
        self._activity.mark(task, is_running)

    @functools.cached_property
    def _activity(self) -> Activity:
        return Activity(_environment.text("HF_RUNTIME_SOCKET"))

    def time_left_s(self) -> float | None:
        deadline = _environment.seconds("HF_RUNTIME_DEADLINE")
        own_s = None if deadline is None else max(0.0, deadline - time.monotonic())
        limits_s = (own_s, self._slurm.time_left_s() if self._slurm else None)
        return min((each for each in limits_s if each is not None), default=None)

    def life_state(self) -> int:
        return _environment.integer("HF_RUNTIME_LIFE_STATE")

    def _addresses(self) -> list[client.Address]:
        return [_environment.text("HF_RUNTIME_SOCKET")]
