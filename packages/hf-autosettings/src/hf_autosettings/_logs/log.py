"""A training log, as a job, a layout and its measured steps."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hf_autosettings._frameworks.megatron.script import DUMP_MARKS
from hf_autosettings._frameworks.reading import MAX_LOG_BYTES, framework_of
from hf_autosettings._frameworks.registry import adapters
from hf_autosettings._frameworks.setup import Given, Setup
from hf_autosettings._frameworks.torchtitan.read_log import STARTS
from hf_autosettings._frameworks.trainer.read_log import LOSS_LINE, START
from hf_autosettings._input.errors import InputError
from hf_autosettings._input.files import PathLike, read_text
from hf_autosettings._logs.attempts import attempts_in
from hf_autosettings._logs.hardware import Hardware, hardware_in
from hf_autosettings._logs.readings import COLOUR
from hf_autosettings._logs.shape import Finding
from hf_autosettings._model.load import ModelSource, load_model
from hf_autosettings._search.explain import breakdown
from hf_autosettings._search.job import Job
from hf_autosettings._search.problem import Problem
from hf_autosettings._spec.columns import Array
from hf_autosettings._spec.device import Device, load_device

_MARKS = (*DUMP_MARKS, "elapsed time per iteration", *STARTS, " tps: ", START, LOSS_LINE)


@dataclass(frozen=True)
class Log:
    path: PathLike
    setup: Setup
    steps: Array  # The numbers of the logged steps after the warm-up.
    times_s: Array
    paused: frozenset[int]  # Those that follow an evaluation or a save.
    allocated_gib: float | None  # The most that any rank reported.
    reserved_gib: float | None
    is_past_first_step: bool  # Else the memory is from before the optimiser had its moments.
    out_of_memory: bool
    troubles: tuple[Finding, ...]  # That the log itself reports.
    hardware: Hardware

    @property
    def memory_gib(self) -> float | None:
        return self.allocated_gib or self.reserved_gib

    @property
    def is_memory_reserved(self) -> bool:
        return bool(self.reserved_gib and not self.allocated_gib)

    @property
    def is_memory_steady(self) -> bool:
        """Under a pipeline, the fullest stage's may be missing."""
        return self.is_past_first_step and self.setup.layout.pp == 1

    @property
    def step_time_s(self) -> float | None:
        return float(np.median(self.times_s)) if len(self.times_s) else None

    def job(self, device: Device | PathLike | None, **given: Any) -> Job:
        if not (device := device or self.hardware.device):
            named = self.hardware.device_name
            raise InputError(
                f"{self.path} ran on {named}, which matches no one built-in device. Give --device."
                if named
                else f"{self.path} is a log, which does not say what it ran on. Give --device."
            )
        setup, device = self.setup, load_device(device)
        stated = {
            name: getattr(setup, name) for name in ("devices", "global_batch", "seq_len", "devices_per_node")
        }
        # A job on one node may use only a part of it.
        if (per_node := self.hardware.devices_per_node) and (
            per_node < setup.devices or per_node > device.devices_per_node
        ):
            stated["devices_per_node"] = per_node
        stated["framework"] = framework_of(setup, device)
        return Job(setup.model, device=device, **stated | {k: v for k, v in given.items() if v is not None})

    def refill_factor(self, problem: Problem) -> float:
        """The cost model fills a pipeline once a step. With more fills, a step takes this many times as long."""
        if self.setup.pipeline_fills == 1:
            return 1.0
        time_s, _ = breakdown(problem, self.setup.layout)
        return 1 + (self.setup.pipeline_fills - 1) * time_s["bubble"] / sum(time_s.values())


def is_log(path: PathLike) -> bool:
    if str(path).lower().endswith((".csv", ".tsv")):
        return False
    text = read_text(path, "runs table or log", 4 * MAX_LOG_BYTES)
    return any(mark in text for mark in _MARKS)


def read_log(
    path: PathLike,
    *,
    values: Mapping[str, str] | None = None,
    devices: int | None = None,
    model: ModelSource | None = None,
    seq_len: int | None = None,
) -> Log:
    """Of a job that was restarted into the same file, only the last attempt that got under way counts."""
    text = COLOUR.sub("", read_text(path, "log", MAX_LOG_BYTES)).replace(
        "\xa0", " "
    )  # As a browser copies spaces.
    given = Given(values or {}, devices, None if model is None else load_model(model), seq_len)
    setup = next(filter(None, (each.read_log(text, path, given) for each in adapters())), None)
    if not setup:
        raise InputError(
            f"{path} does not say what ran: it lacks Megatron's arguments, and torchtitan's or the Trainer's first "
            "lines. Pass the first rank's log from its start, joined with the last rank's if that has the steps."
        )
    attempts = attempts_in(text, setup)
    under_way = [each for each in attempts if len(each.readings.steps) > 1 or each.readings.out_of_memory]
    attempt = (under_way or [each for each in attempts if each.readings.steps] or attempts)[-1]
    readings, notes = attempt.readings, list(setup.notes)
    if len(attempts) > 1:
        notes.append(
            f"The log has {len(attempts)} attempts, and the steps are those of number {attempts.index(attempt) + 1}."
        )
        notes += ["The arguments are those of the last attempt."] * (attempt is not attempts[-1])
    if attempt.other_batches:
        notes.append(
            f"{attempt.other_batches} logged steps are left out: their batch is not yet the full {setup.global_batch}."
        )
    if not (len(readings.steps) > 1 or readings.out_of_memory):
        if setup.layout.stack:
            raise InputError(
                f"{path} has the times of fewer than two steps. The Trainer's are in its progress bar: keep that on, "
                "and log it with `2>&1 | tee train.log`."
            )
        if readings.steps:
            raise InputError(
                f"{path} has only the first step's time, which includes start-up. Wait for more steps."
            )
        raise InputError(
            f"{path} has no step time{' at the full batch' * bool(attempt.other_batches)}. Megatron prints them from its "
            "last rank: add that node's log to this one."
        )
    setup = replace(setup, notes=tuple(notes))
    steps, times_s = np.array(sorted(readings.steps)).reshape(-1, 2).T
    warm_up = _warm_up(times_s)
    # A restart may be on other nodes, so only what was printed since the attempt before counts.
    start = max((each.end for each in attempts[: attempts.index(attempt)]), default=0)
    hardware = hardware_in(
        text[start : None if attempt is attempts[-1] else attempt.end or None], setup.devices
    )
    return Log(
        path,
        setup,
        steps[warm_up:].astype(int),
        times_s[warm_up:],
        frozenset(attempt.paused),
        readings.allocated_gib or None,
        readings.reserved_gib or None,
        attempt.is_past_first_step,
        readings.out_of_memory,
        tuple(attempt.troubles(float(np.median(times_s)) if len(times_s) else 0)),
        hardware,
    )


def _warm_up(times_s: Array) -> int:
    """The first line counts compilation and start-up, and so may the next few."""
    count = min(len(times_s), 1)
    while count < min(5, len(times_s) // 3) and times_s[count] > 1.2 * np.median(times_s[count:][:20]):
        count += 1
    return count
