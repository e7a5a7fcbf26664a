"""Slurm, through `scontrol`."""

import contextlib
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from hf_runtime import _environment, _launcher
from hf_runtime._backends import life_file
from hf_runtime._backends.base import Backend, Identity, local_identity
from hf_runtime._errors import ClusterError, UnsupportedError
from hf_runtime._hai.enums import EXP_PRIORITY

_log = logging.getLogger("hf_runtime")
_MARGIN_S = 30.0
_QUERY_TIMEOUT_S = 10.0
_CLOCK_SKEW_S = 10.0
_REFRESH_S = 300.0
_NICE_PER_PRIORITY = 100


class Slurm(Backend):
    name = "slurm"
    takes_signals = True
    stops_whole_job = True

    def __init__(self) -> None:
        self._ends_at = _environment.seconds("SLURM_JOB_END_TIME")  # set from Slurm 23.02
        self._checked_at = time.monotonic() if self._ends_at else -math.inf

    @classmethod
    def detected(cls) -> bool:
        return bool(_environment.text("SLURM_JOB_ID"))

    def identity(self) -> Identity:
        name = _environment.text("SLURM_JOB_NAME", default="slurm")
        return local_identity(name, _environment.integer("SLURM_JOB_ID"))

    def can_suspend(self) -> bool:
        return True

    def time_is_up(self, needed_s: float) -> bool:
        margin_s = _environment.seconds("HF_RUNTIME_MARGIN_S")
        needed_s += _MARGIN_S if margin_s is None else margin_s

        def near(max_age_s: float) -> bool:
            left_s = self._left_s(max_age_s)
            return left_s is not None and left_s < needed_s

        # One rank watches for a shortened limit, to spare the controller. All check for an extended one.
        return near(_REFRESH_S if _environment.is_first_rank() else math.inf) and near(1.0)

    def time_left_s(self) -> float | None:
        return self._left_s(_REFRESH_S)

    def announce_suspend(self, timeout_s: float, signal_number: int | None) -> None:
        deadline = time.monotonic() + timeout_s
        if not shutil.which("scontrol"):
            _log.warning(
                "There is no scontrol here, as in a container, so the batch script must requeue job %s "
                "on exit status 75. The example train.sbatch does.",
                _job(),
            )
            return
        try:
            job = _describe(min(timeout_s, _QUERY_TIMEOUT_S))
        except ClusterError:
            if signal_number == signal.SIGTERM:
                raise  # it may have been scancel, and a cancelled job must stay cancelled
            job = {}
        # Or a crash that repeats would requeue its job for ever.
        by_launcher = signal_number == signal.SIGTERM and _launcher.has_stopped_this_rank()
        if reason := reason_not_to_requeue(job, _attempt(), by_launcher, _grace_time_s):
            _log.info("Job %s is not requeued from here: %s.", _job(), reason)
        else:
            _scontrol(["requeue", _job()], deadline - time.monotonic())

    def life_state(self) -> int:
        # A first attempt ignores the file, which an old job with the same id may have left.
        return life_file.read(_life_path(), _attempt()) if _attempt() else 0

    def store_life_state(self, state: int, timeout_s: float) -> None:
        life_file.write(_life_path(), _attempt(), self.life_state(), state)

    def set_priority(self, priority: int, timeout_s: float) -> None:
        if priority > EXP_PRIORITY.NORMAL:
            raise UnsupportedError("Slurm lets a user lower a job's priority, but not raise it above NORMAL.")
        below = 0 if priority == EXP_PRIORITY.AUTO else EXP_PRIORITY.NORMAL - priority
        _scontrol(["update", f"JobId={_job()}", f"Nice={below * _NICE_PER_PRIORITY}"], timeout_s)

    def _left_s(self, max_age_s: float) -> float | None:
        if time.monotonic() - self._checked_at >= max_age_s:
            try:
                self._ends_at = end_time(_describe(_QUERY_TIMEOUT_S))
            except ClusterError as error:
                _log.log(logging.DEBUG if self._ends_at else logging.WARNING, "No time limit read: %s", error)
            self._checked_at = time.monotonic()
        return None if self._ends_at is None else max(0.0, self._ends_at - time.time())


def reason_not_to_requeue(
    job: Mapping[str, str], attempt: int, by_launcher: bool, grace_time_s: Callable[[str], int]
) -> str | None:
    """A job that is being stopped shows as COMPLETING whatever the cause, so other fields must tell."""
    if job.get("BatchFlag") == "0":
        return "only a batch job can be"
    state = job.get("JobState", "RUNNING")
    if state in ("PENDING", "REQUEUED") or job.get("Restarts", str(attempt)) != str(attempt):
        return "it has been already"
    preempted = job.get("PreemptTime", "None") != "None"
    if by_launcher and state == "RUNNING" and not preempted:
        return "its launcher stopped this rank, as it does when another fails"
    if (
        preempted
        and state == "COMPLETING"
        and _ended_within_grace(job, grace_time_s(job.get("Partition", "")))
    ):
        return "it was cancelled during its preemption's grace time"
    stopped_by_slurm = state == "COMPLETING" and (preempted or job.get("Reason") == "TimeLimit")
    return None if stopped_by_slurm or state in ("RUNNING", "TIMEOUT", "PREEMPTED") else "it was cancelled"


def _ended_within_grace(job: Mapping[str, str], grace_s: int) -> bool:
    """Slurm ends a preempted job at once, or when the grace time is up. Any other end is somebody's scancel."""
    preempted_at, ended_at = (_unix_time(job.get(key, "")) for key in ("PreemptTime", "EndTime"))
    if preempted_at is None or ended_at is None or ended_at > time.time() + _CLOCK_SKEW_S:
        return False
    # A grace time from a QOS is not known here. Then a job is left cancelled rather than revived.
    return ended_at - preempted_at < grace_s if grace_s else ended_at - preempted_at > 1


def _grace_time_s(partition: str) -> int:
    with contextlib.suppress(ClusterError, KeyError, ValueError):
        return int(parse_job(_scontrol(["show", "partition", partition], _QUERY_TIMEOUT_S))["GraceTime"])
    return 0


def end_time(job: Mapping[str, str]) -> float | None:
    return None if job.get("TimeLimit") == "UNLIMITED" else _unix_time(job.get("EndTime", ""))


def _unix_time(text: str) -> float | None:
    try:
        return time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S"))
    except ValueError:
        return None


def parse_job(listing: str) -> dict[str, str]:
    # The job's name ends the first line, and its comment and paths come last. All are free text.
    fields: dict[str, str] = {}
    for key, value in re.findall(
        r"(?<!\S)(\w+)=(\S*)", re.sub(r"JobName=.*\n(?=\s+\w+=)", "", listing, count=1)
    ):
        fields.setdefault(key, value)
    return fields


def _describe(timeout_s: float) -> dict[str, str]:
    return parse_job(_scontrol(["show", "job", _job()], timeout_s))


def _job() -> str:
    # One task of an array has the array's own id, under which scontrol would act on them all.
    array, task = _environment.text("SLURM_ARRAY_JOB_ID"), _environment.text("SLURM_ARRAY_TASK_ID")
    return f"{array}_{task}" if array and task else _environment.text("SLURM_JOB_ID")


def _attempt() -> int:
    return _environment.integer("SLURM_RESTART_COUNT")


def _life_path() -> Path:
    folder = _environment.text("HF_RUNTIME_STATE_DIR") or Path(
        _environment.text("SLURM_SUBMIT_DIR"), ".hf-runtime"
    )
    return Path(folder, f"slurm-{_job()}.json")


def _scontrol(arguments: list[str], timeout_s: float) -> str:
    command = ["scontrol", *arguments]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_s,
            env={**os.environ, "SLURM_TIME_FORMAT": "standard"},
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"`{' '.join(command)}` failed: {error}") from error
    # A requeue signals every process of the job, the scontrol that asked for it included.
    if done.returncode != 0 and not (arguments[0] == "requeue" and done.returncode == -signal.SIGTERM):
        raise ClusterError(f"`{' '.join(command)}` failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout
