"""What failures cost a run, and how often it should save. docs/reference/run-length.md has the formula."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from hf_autosettings._cost.memory import memory_of
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.fields import Fields
from hf_autosettings._model.model import UNPADDED
from hf_autosettings._model.stack import work_of
from hf_autosettings._model.work import Shard
from hf_autosettings._search.cluster_sizes import Budget
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._search.results import Candidate
from hf_autosettings._spec.columns import Array, Layouts

_MOST_OPTIMIZER_BYTES = 12  # A master copy and two moments. What a framework holds beyond them is not saved.
_HOPELESS_FAILURES = 20  # Expected in one restart and save. Hardly one try in a billion then gets through.


@dataclass(frozen=True)
class Saving:
    """One way of saving, at its best interval."""

    save_s: float  # For which training stands still.
    recovery_s: float  # From a failure to the next step.
    interval_steps: int
    interval_s: float
    lost_share: float  # Of the wall time: saves, recoveries and steps that are done again.


def stretch(work_s: float, save_s: float, recovery_s: float, mtbf_s: float) -> float:
    """The expected wall time of some work and its save, over that work. Daly (2006), equation 20."""
    return mtbf_s * math.exp(recovery_s / mtbf_s) * math.expm1((work_s + save_s) / mtbf_s) / work_s


def best_saving(step_s: float, save_s: float, recovery_s: float, mtbf_s: float) -> Saving:
    if step_s + save_s + recovery_s > _HOPELESS_FAILURES * mtbf_s:
        raise InputError(
            f"the job would fail every {mtbf_s:.3g} s, and needs {step_s + save_s + recovery_s:.3g} s to recover, "
            "take a step and save it, so it would never end. Give the hours between failures of one device."
        )
    # Newton's method, from above, on the derivative of `stretch`: x + log(1 - x) + save / mtbf = 0.
    ratio = save_s / mtbf_s
    x = min(math.sqrt(2 * ratio), -math.expm1(-1 - ratio))
    for _ in range(8):
        x += (x + math.log1p(-x) + ratio) * (1 - x) / x
    below = max(int(x * mtbf_s / step_s), 1)
    least, steps = min((stretch(n * step_s, save_s, recovery_s, mtbf_s), n) for n in (below, below + 1))
    return Saving(save_s, recovery_s, steps, steps * step_s, 1 - 1 / least)


@dataclass(frozen=True)
class Failures:
    """Devices fail independently and at a constant rate, and any failure stops the job."""

    device_mtbf_hours: float
    restart_s: float = (
        300.0  # To notice a failure, replace the node and start again, without reading the state.
    )
    storage_gb_s: float = 10.0  # What the whole job gets from its file system, each way.

    def __post_init__(self) -> None:
        given = Fields(vars(self), "the failures")
        given.number("device_mtbf_hours")
        given.number("restart_s", zero_ok=True)
        given.number("storage_gb_s")

    def figures(self, job: Job, candidate: Candidate, budget: Budget | None = None) -> dict[str, Any]:
        """The checkpoint's size, and the best interval and the loss for `disk` and for `snapshots`."""
        problem = Problem.of(job)
        whole, held = state_bytes(problem, problem.rows(candidate.layout))
        ways = savings(self, job, candidate.step_time_s, float(whole[0]), float(held[0]))
        return {
            **asdict(self),
            "job_mtbf_hours": self.device_mtbf_hours / job.devices,
            "checkpoint_gb": float(whole[0]) / 1e9,
            "snapshot_gb_per_device": float(held[0]) / 1e9,
            **{
                name: asdict(way) | (budget.figures(candidate, way.lost_share) if budget else {})
                for name, way in ways.items()
            },
        }


def assumptions(failures: Failures, job: Job) -> list[str]:
    notes = [
        f"The time lost assumes {failures.restart_s:g} s to notice a failure and restart, and {failures.storage_gb_s:g} GB/s "
        "of storage, with saves that block training. Give yours with --restart-time and --storage-gb-s."
    ]
    if job.devices <= job.devices_per_host:
        notes.append(
            "On one node a snapshot has no replica, so it survives only a failure that spares the node."
        )
    return notes


def savings(
    failures: Failures, job: Job, step_s: float, whole_bytes: float, held_bytes: float
) -> dict[str, Saving]:
    mtbf_s = failures.device_mtbf_hours * 3600 / job.devices
    disk_s = whole_bytes / (failures.storage_gb_s * 1e9)
    copy_s = held_bytes / (job.device.host_link_gb_s * 1e9)
    fetch_s = held_bytes * job.devices_per_node / (job.node_network_gbps * 1e9 / 8)
    fetch_s = copy_s + fetch_s * (job.devices > job.devices_per_host)  # The replica, for a new node.
    return {
        "disk": best_saving(step_s, disk_s, failures.restart_s + disk_s, mtbf_s),
        "snapshots": best_saving(step_s, copy_s, failures.restart_s + fetch_s, mtbf_s),
    }


def state_bytes(problem: Problem, layouts: Layouts) -> tuple[Array, Array]:
    """For each layout: a checkpoint, and the most of it that one device holds."""
    model, load = problem.job.model, problem.cost.workload(layouts)
    state, mtp = load.state, work_of(model.mtp, Shard(UNPADDED))
    parameters = model.parameters + layouts.mtp_layers * (mtp.parameters + mtp.expert_parameters)
    optimizer = np.minimum(state.optimizer + state.on_host, _MOST_OPTIMIZER_BYTES * state.trained)
    whole = np.broadcast_to(parameters * (np.maximum(state.weight, 2) + optimizer), len(layouts))
    by_kind = memory_of(load, problem.cost.constants).by_kind
    held = (by_kind["weights"] + by_kind["optimizer"]).max(axis=0)
    return whole, np.maximum(held, whole / layouts.devices)
